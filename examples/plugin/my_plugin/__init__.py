"""A model family and a data format for llmtrain. This module imports no torch, so config errors stay quick."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import BinaryIO

from llmtrain import ModelConfig


@dataclass
class ConvConfig(ModelConfig):
    MODEL = "my_plugin.model:ConvModel"

    family: str = "conv"
    window: int = 4
    """Tokens that each block sees."""


def read_fasta(file: BinaryIO) -> Iterator[str]:
    """One document for each sequence. A `ValueError` becomes a message that names the file."""
    for is_title, lines in groupby(file, key=lambda line: line.startswith(b">")):
        if not is_title:
            yield "".join(line.decode().strip() for line in lines)
