import argparse
from importlib.util import find_spec
from pathlib import Path

from llmtrain.commands.arguments import Parser, open_model, real
from llmtrain.errors import missing_extra
from llmtrain.system.console import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "export",
        "Write a model as a Hugging Face folder, as RWKV's .pth, or as a GGUF file for llama.cpp.",
        "llmtrain export runs/llama2_tiny my-model --dtype bf16",
    )
    parser.add_model_arguments(runs=False)
    add = parser.add_argument
    add("out", metavar="OUT", type=Path, help="the new folder, .pth or .gguf")
    add("--format", metavar="F", help="gguf; llama: a decoder without remote code; adapter: a peft LoRA")
    add("--dtype", help="fp32, bf16, fp16, or for GGUF also q8_0; by default the stored dtype")
    add("--device", help="unused: an export runs on the CPU")
    add("--shard-gb", type=real, metavar="N", help="the maximum size of a folder's shards in GB; 5 by default")
    options = parser.parse_args(arguments)
    out = options.out.expanduser()
    is_gguf = (options.format or out.suffix).lower() == ("gguf" if options.format else ".gguf")
    if not is_gguf and (options.dtype or "").lower() == "q8_0":
        parser.error("--dtype q8_0 needs --format gguf")
    if is_gguf and options.shard_gb is not None:
        parser.error("--shard-gb does not apply to GGUF, which is one file. llama-gguf-split splits it")
    if is_gguf and not find_spec("gguf"):
        raise missing_extra("--format gguf", "gguf", "gguf")
    logger.info(f"Wrote {(_as_gguf if is_gguf else _as_published)(options, out)}")
    return 0


def _as_gguf(options: argparse.Namespace, out: Path) -> Path:
    from llmtrain.export.gguf.writer import export_gguf

    pretrained, tokenizer = open_model(options.model, options, needs_tokenizer=True)
    assert tokenizer is not None
    return export_gguf(pretrained, out, tokenizer, options.dtype)


def _as_published(options: argparse.Namespace, out: Path) -> Path:
    from llmtrain.export.writer import SHARD_BYTES, export
    from llmtrain.inference.pretrained import parse_dtype

    dtype = parse_dtype(options.dtype) if options.dtype else None
    pretrained, tokenizer = open_model(options.model, options, needs_tokenizer=False)
    # Pad only for --tokenizer. A model's own tokenizer may be larger too, but published weights keep their shapes.
    vocab_size = tokenizer.vocab_size if tokenizer and options.tokenizer else 0
    shard_bytes = SHARD_BYTES if options.shard_gb is None else int(options.shard_gb * 1e9)
    return export(pretrained, out, tokenizer, options.format, dtype, shard_bytes, vocab_size)
