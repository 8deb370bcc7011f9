from pathlib import Path

from llmtrain.commands.arguments import Parser, open_model, positive
from llmtrain.system.console import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "average",
        "Write the mean of several models' weights as a new model.",
        "llmtrain average runs/llama2_tiny --last 3 --output averaged",
    )
    parser.add_model_arguments(several=True, runs=False)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the new folder")
    parser.add_argument("--last", type=positive, metavar="N", help="take the last N checkpoints of each run")
    parser.add_argument("--dtype", default="fp32", help="fp32, bf16 or fp16; fp32 by default")
    options = parser.parse_intermixed_args(arguments)
    if options.output.suffix.lower() in (".gguf", ".pth"):
        parser.error("--output is a folder. For such a file, run `llmtrain export` on that folder")
    if len(options.models) == 1 and not options.last:
        parser.error("Name at least two models, or a run with --last N")

    from llmtrain.export.average import last_checkpoints, write_average
    from llmtrain.inference.pretrained import parse_dtype

    dtype, names = parse_dtype(options.dtype), options.models
    if options.last:
        names = [checkpoint for run in names for checkpoint in last_checkpoints(run, options.last)]
    models = [open_model(name, options, needs_tokenizer=False) for name in names]
    logger.info(f"Wrote the mean of {', '.join(names)} to {write_average(models, options.output.expanduser(), dtype)}")
    return 0
