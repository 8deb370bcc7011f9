"""`llmtrain export`."""

from pathlib import Path

from llmtrain.commands.arguments import Parser, real
from llmtrain.console import say


def main(arguments: list[str]) -> int:
    parser = Parser(
        "export",
        "Write a model in the form that its family's own tools read: a Hugging Face folder, or RWKV's .pth.",
        "llmtrain export runs/llama2_tiny my-model --dtype bf16",
    )
    parser.add_model_arguments()
    parser.add_argument("out", metavar="OUT", type=Path, help="the new folder; for RWKV, the new .pth")
    parser.add_argument("--format", metavar="F", help="llama writes TeleChat so that it needs no remote code")
    parser.add_argument(
        "--shard-gb", type=real, default=5.0, metavar="N", help="the largest file of a folder; 5 by default"
    )
    options = parser.parse_args(arguments)

    from llmtrain.data.tokenizers import load_tokenizer
    from llmtrain.inference.export import export
    from llmtrain.inference.pretrained import checked_dtype, open_pretrained

    dtype = checked_dtype(options.dtype) if options.dtype else None
    pretrained = open_pretrained(options.model)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else pretrained.tokenizer()
    written = export(
        pretrained, options.out.expanduser(), tokenizer, options.format, dtype, int(options.shard_gb * 1e9)
    )
    say(f"Wrote {written}")
    return 0
