"""`PREFIX.meta.json`: what a binidx pair was made from, and with which tokenizer. docs/data.md has the format."""

import json
from collections import ChainMap, Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.readers.documents import IGNORED
from llmtrain.errors import InputError
from llmtrain.storage.files import checksum, json_bytes, read_json_object
from llmtrain.system.console import format_count, logger
from llmtrain.tokenizers import Tokenizer

FORMAT_VERSION = 2
TOKEN_IDS = "token_ids"
"""The key in a sidecar's options that marks data that came as token ids rather than as text."""
ENDING, SKIPPED_ENDING = ".meta.json", ".skipped.log"


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    """The name in the form that `data.tokenizer` takes."""
    vocab_size: int
    eod_id: int
    eod_token: str
    tokens_checksum: str
    """A checksum of the token strings, so that one tokenizer in two file formats counts as the same."""
    split_pattern: str | None = None

    @staticmethod
    def of(tokenizer: Tokenizer, name: str, split_pattern: str | None = None) -> "TokenizerRecord":
        tokens = tokenizer.token_strings()
        end = tokenizer.eod_id
        return TokenizerRecord(name, len(tokens), end, tokens[end], _checksum_of(tokens), split_pattern)

    def agrees_with(self, tokenizer: Tokenizer) -> bool:
        """Return whether `tokenizer` starts with the recorded tokens. Tokens added after them change no id."""
        return _checksum_of(tokenizer.token_strings()[: self.vocab_size]) == self.tokens_checksum


def _checksum_of(tokens: list[str]) -> str:
    return checksum(json.dumps(tokens).encode())


@dataclass
class SourceRecord:
    file: str
    documents: int = 0
    tokens: int = 0
    left_out: list[int] = field(default_factory=list)
    """The indices of the records that produced no document."""


@dataclass
class Sidecar:
    job: str
    """A checksum of everything that determines the ids."""
    tokenizer: TokenizerRecord | None
    options: dict[str, Any]
    whole: str | None = None
    """For an output of `--shard`, a checksum that is the same for all the tasks."""
    documents: int = 0
    tokens: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)  # This and `counts` sum up the chunks' `Notes`.
    sources: list[SourceRecord] = field(default_factory=list)

    def to_bytes(self, **more: object) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION} | asdict(self) | more)

    @staticmethod
    def from_plain(plain: dict[str, Any], path: Path) -> "Sidecar":
        with suppress(ValidationError):
            if plain.get("format_version") in range(1, FORMAT_VERSION + 1):
                return _SIDECAR.validate_python(plain)
        raise InputError(
            f"{path} is damaged, or newer than format {FORMAT_VERSION}. Upgrade llmtrain, or prepare the data again."
        )

    @staticmethod
    def of(shard: BinIdx) -> "Sidecar | None":
        """Read a shard's sidecar. Return None if it has none, or if another tool has since replaced the pair."""
        path = shard.bin_path.with_suffix(ENDING)
        content = read_json_object(path) if path.is_file() else {}
        if "format_version" not in content:
            return None
        sidecar = Sidecar.from_plain(content, path)
        if (sidecar.documents, sidecar.tokens) != (len(shard), shard.token_count):
            logger.warning(f"{path} describes other data than {shard.bin_path.name} holds, and is ignored.")
            return None
        return sidecar

    @staticmethod
    def if_usable(prefix: Path) -> "Sidecar | None":
        """Read the sidecar of the pair at `prefix`. Return None if either is missing or damaged."""
        with suppress(InputError):
            return Sidecar.of(BinIdx(prefix))
        return None


_SIDECAR = TypeAdapter(Sidecar)


def ignored_fields(sidecars: Sequence[Sidecar]) -> list[str]:
    names = (what for sidecar in sidecars for what in sidecar.counts if what.startswith(IGNORED))
    return sorted({name.removeprefix(IGNORED) for name in names})


def format_field_names(fields: Sequence[str], most: int = 20) -> str:
    """Format field names for a message. They come from a file, so they may be long or hold control characters."""
    names = [name[:60] if name and name.isprintable() else ascii(name[:60]) for name in fields[:most]]
    return ", ".join(names) + " and others" * (len(fields) > most)


def warn_of_changed_records(sidecars: Sequence[Sidecar], logs: Sequence[Path]) -> None:
    """Warn of the records that were skipped or changed. `logs` are the files that list the skipped ones."""
    counts = sum((Counter(sidecar.counts) for sidecar in sidecars), Counter())
    firsts = ChainMap(*(sidecar.firsts for sidecar in sidecars))
    if counts["skipped"]:
        records, listings = format_count(counts["skipped"], "record"), ", ".join(map(str, logs))
        logger.warning(f"Skipped {records}, listed in {listings}. The first: {firsts['skipped']}")
    if counts["surrogates"]:
        records = format_count(counts["surrogates"], "record")
        logger.warning(f"Lone surrogates became U+FFFD in {records}, first in {firsts['surrogates']}.")
