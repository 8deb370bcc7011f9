"""`llmtrain export`."""

from pathlib import Path

from llmtrain.commands.arguments import Parser, open_model, real
from llmtrain.system.log import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "export",
        "Write a model in the form that its family's own tools read: a Hugging Face folder, or RWKV's .pth.",
        "llmtrain export runs/llama2_tiny my-model --dtype bf16",
    )
    parser.add_model_arguments()
    parser.add_argument("out", metavar="OUT", type=Path, help="the new folder; for RWKV, the new .pth")
    parser.add_argument(
        "--format", metavar="F", help="llama: TeleChat with no remote code; adapter: a LoRA for peft, unmerged"
    )
    parser.add_argument(
        "--shard-gb", type=real, default=5.0, metavar="N", help="the largest file of a folder; 5 by default"
    )
    options = parser.parse_args(arguments)

    from llmtrain.export.writer import export
    from llmtrain.inference.pretrained import checked_dtype

    dtype = checked_dtype(options.dtype) if options.dtype else None
    pretrained, tokenizer = open_model(options.model, options, needs_tokenizer=False)
    # A model's own tokenizer may have a few more tokens too, but published weights keep their shapes.
    vocab_size = tokenizer.vocab_size if tokenizer and options.tokenizer else 0
    out, shard_bytes = options.out.expanduser(), int(options.shard_gb * 1e9)
    written = export(pretrained, out, tokenizer, options.format, dtype, shard_bytes, vocab_size)
    logger.info(f"Wrote {written}")
    return 0
