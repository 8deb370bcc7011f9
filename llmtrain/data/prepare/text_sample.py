"""Draws a random sample of bounded size from all of a corpus's text, for training a tokenizer."""

import heapq
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from llmtrain.config.data import DataConfig
from llmtrain.data.prepare.encoders import read_texts
from llmtrain.data.readers.chunks import read_chunks
from llmtrain.data.readers.documents import Notes
from llmtrain.data.readers.inputs import InputFile, size_of
from llmtrain.errors import InputError
from llmtrain.system.console import format_count

# A long document is sampled in passages, which end with a word where the script has spaces.
_PASSAGE = re.compile(r".{1,2048}+\Z|.{1024,2047}\S(?=\s)|.{2048}", re.DOTALL)
_SMALLEST_COST = 64  # A very short passage takes more memory than its text.
_ONE_HELD_OUT_IN, _MOST_HELD_OUT = 20, 2000


@dataclass(frozen=True)
class TextSample:
    training: list[str]
    held_out: list[str]
    """Empty if there is too little text to spare any."""
    size: int
    """The bytes of text in both."""
    corpus_size: int
    notes: Notes


def sample_text(files: Sequence[InputFile], config: DataConfig, limit: int, end_token: str) -> TextSample:
    """Read all of `files`, and keep up to `limit` bytes. Every passage has the same chance, and the seed is fixed."""
    draw, notes = random.Random(0).random, Notes()
    kept: list[tuple[float, bytes]] = []
    cost = corpus_size = 0
    threshold = 0.0
    for text in _documents(files, config, end_token, notes):
        for match in _PASSAGE.finditer(text):
            passage = match[0].encode()
            corpus_size += len(passage)
            if (priority := draw()) > threshold:
                heapq.heappush(kept, (priority, passage))
                cost += max(len(passage), _SMALLEST_COST)
            while cost > limit:
                threshold, dropped = heapq.heappop(kept)
                cost -= max(len(dropped), _SMALLEST_COST)
    if not kept:
        reason = notes.firsts.get("skipped", "Check the inputs.")
        raise InputError(f"No text could be read from {format_count(len(files), 'file')}. {reason}")
    size = sum(len(passage) for _, passage in kept)
    passages = [heapq.heappop(kept)[1].decode() for _ in range(len(kept))]
    held_out = min(len(passages) // _ONE_HELD_OUT_IN, _MOST_HELD_OUT)
    return TextSample(passages[held_out:], passages[:held_out], size, corpus_size, notes)


def _documents(files: Sequence[InputFile], config: DataConfig, end_token: str, notes: Notes) -> Iterator[str]:
    total = sum(map(size_of, files))
    with tqdm(desc="Reading", total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for file in files:
            for chunk in read_chunks(file, config, bar.update, end_token):
                notes.ignore(chunk.ignored, chunk.name)
                yield from read_texts(chunk, config, notes)
                del notes.skipped[:], notes.left_out[:]  # Only the counts are reported, and these would grow.
