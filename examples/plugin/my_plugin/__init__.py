"""A model family and a data format for llmtrain. This module avoids torch, so config errors are reported quickly."""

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
    """The number of recent tokens that each block sees."""


def read_fasta(file: BinaryIO) -> Iterator[str]:
    """Yield one document per FASTA sequence. llmtrain reports a `ValueError` together with the file's name."""
    for is_title, lines in groupby(file, key=lambda line: line.startswith(b">")):
        if not is_title:
            yield "".join(line.decode().strip() for line in lines)
