"""Turns the options that name a corpus into its files, and the config with which to read them."""

import argparse
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmtrain.config.data import DataConfig
from llmtrain.config.validation import check_data
from llmtrain.system.console import logger

if TYPE_CHECKING:
    from llmtrain.data.readers.inputs import InputFile
    from llmtrain.data.sources.paths import SourceFiles


def reading_config(options: argparse.Namespace) -> DataConfig:
    given = {key.name: vars(options)[key.name] for key in fields(DataConfig) if vars(options).get(key.name)}
    config = DataConfig(**given)
    if options.revision:
        config = replace(config, revisions=dict.fromkeys(options.inputs, options.revision))
    check_data(config)
    return config


def find_inputs(
    options: argparse.Namespace, config: DataConfig, more_endings: tuple[str, ...] = ()
) -> tuple[list["SourceFiles"], list["InputFile"]]:
    """Return the source that each INPUT names, and all their files without duplicates."""
    from llmtrain.data.sources.paths import find_source, looks_like_a_dataset
    from llmtrain.data.sources.selection import find_held_out, is_documentation, without_copies

    is_dataset = options.subset or options.split or options.revision
    formats = {name: "hf" if is_dataset or looks_like_a_dataset(name) else "jsonl" for name in options.inputs}
    sources = [
        find_source(name, formats[name], "INPUT", config, config.split, trains=True, more_endings=more_endings)
        for name in options.inputs
    ]
    files = list(dict.fromkeys(file for source in sources for file in source.files))
    if len(sources) > 1:
        files = without_copies(files, config)
        # The shell expands `download/*` into file names, which then count as explicitly named.
        named = [Path(Path(name).name) for name in options.inputs if Path(name).is_file()]
        if suspects := sorted({*filter(is_documentation, named), *find_held_out(named, Path())}):
            logger.warning(
                f"{suspects[0]} is read because you named it, but does not look like training data. "
                "Name its folder instead."
            )
    return sources, files
