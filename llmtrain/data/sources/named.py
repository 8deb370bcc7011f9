"""The files that a command's INPUT arguments name."""

from collections.abc import Collection, Sequence
from pathlib import Path

from llmtrain.config.data import DataConfig
from llmtrain.data.readers.inputs import InputFile
from llmtrain.data.sources.paths import SourceFiles, find_source, looks_like_a_dataset
from llmtrain.data.sources.selection import find_held_out, is_documentation, without_copies
from llmtrain.system.console import logger


def find_named_sources(
    names: Sequence[str], config: DataConfig, *, is_dataset: bool, more_endings: Collection[str] = ()
) -> tuple[list[SourceFiles], list[InputFile]]:
    """Return each name's source, and the files of all of them, each once."""
    formats = {name: "hf" if is_dataset or looks_like_a_dataset(name) else "jsonl" for name in names}
    sources = [
        find_source(name, formats[name], "INPUT", config, config.split, trains=True, more_endings=more_endings)
        for name in names
    ]
    files = list(dict.fromkeys(file for source in sources for file in source.files))
    if len(sources) > 1:
        files = without_copies(files, config)
        # The shell expands `download/*` into file names, which then count as explicitly named.
        named = [Path(Path(name).name) for name in names if Path(name).is_file()]
        if suspects := sorted({*filter(is_documentation, named), *find_held_out(named, Path())}):
            logger.warning(
                f"{suspects[0]} is read because you named it, but does not look like training data. "
                "Name its folder instead."
            )
    return sources, files
