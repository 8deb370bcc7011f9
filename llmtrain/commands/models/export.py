from pathlib import Path

from llmtrain.commands.arguments import Parser, open_model, real
from llmtrain.system.console import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "export",
        "Write a model in the format that its family's own tools read: a Hugging Face folder, or RWKV's .pth.",
        "llmtrain export runs/llama2_tiny my-model --dtype bf16",
    )
    parser.add_model_arguments()
    add = parser.add_argument
    add("out", metavar="OUT", type=Path, help="the new folder; for RWKV, the new .pth")
    add("--format", metavar="F", help="llama: a decoder as a LLaMA, without remote code; adapter: a peft LoRA")
    add("--shard-gb", type=real, default=5.0, metavar="N", help="the maximum shard size in GB; 5 by default")
    options = parser.parse_args(arguments)

    from llmtrain.export.writer import export
    from llmtrain.inference.pretrained import parse_dtype

    dtype = parse_dtype(options.dtype) if options.dtype else None
    pretrained, tokenizer = open_model(options.model, options, needs_tokenizer=False)
    # Pad only for --tokenizer. A model's own tokenizer may be larger too, but published weights keep their shapes.
    vocab_size = tokenizer.vocab_size if tokenizer and options.tokenizer else 0
    out, shard_bytes = options.out.expanduser(), int(options.shard_gb * 1e9)
    written = export(pretrained, out, tokenizer, options.format, dtype, shard_bytes, vocab_size)
    logger.info(f"Wrote {written}")
    return 0
