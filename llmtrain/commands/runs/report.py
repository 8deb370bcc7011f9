from pathlib import Path

from llmtrain.commands.arguments import Parser
from llmtrain.errors import InputError, first_line
from llmtrain.monitor.events import run_folders
from llmtrain.monitor.ranking import Ranking
from llmtrain.monitor.report import is_report, render
from llmtrain.system.console import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "report",
        "Write one self-contained HTML page of curves. Several runs are overlaid, and ranked by their final loss.",
        "llmtrain report runs/llama2_tiny runs/rwkv7_tiny --output both.html",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, or a sweep's")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default report.html in the first RUN")
    parser.add_argument("--overwrite", action="store_true", help="replace FILE even if it is not an earlier report")
    options = parser.parse_intermixed_args(arguments)
    found = [run_folders(name) for name in options.runs]
    folders, first = (
        list(dict.fromkeys(folder for inside in found for folder in inside)),
        Path(options.runs[0]).expanduser(),
    )
    home = first if found[0][0].parent == first else found[0][0]
    output, page = (options.output or home / "report.html").expanduser(), render(folders)
    try:
        if output.is_file() and not (options.overwrite or is_report(output)):
            raise InputError(f"{output} exists, and is not a report. Choose another --output, or add --overwrite.")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(page.encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write {output}: {first_line(error)}. Choose another file with --output.") from None
    if len(folders) > 1:
        logger.info(Ranking(folders).as_text())
    logger.info(f"Wrote {output}")
    return 0
