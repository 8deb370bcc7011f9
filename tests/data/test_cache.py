import os
from pathlib import Path

import pytest

from llmtrain import InputError
from llmtrain.config.schema import DataConfig
from llmtrain.data import cache
from llmtrain.data.encoders import TextEncoder
from llmtrain.data.paths import find_source
from llmtrain.data.tokenizers import load_tokenizer


@pytest.fixture
def work(monkeypatch):
    """The names of the costly steps that were taken."""
    done = []
    for name in ("file_checksum", "write_binidx"):
        real = getattr(cache, name)
        monkeypatch.setattr(cache, name, lambda *a, name=name, real=real: done.append(name) or real(*a))
    Path("a.jsonl").write_text('{"text": "hi", "other": "yo"}\n')
    return done


def tokens(name="a.jsonl", eod=None, cache_dir="cache", **options):
    encoder = TextEncoder(DataConfig(**options), load_tokenizer("bytes", eod))
    (shard,) = cache.TokenCache(cache_dir, encoder).shards(find_source(name, "auto", "data.path"))
    return shard.tokens.tolist()


def test_unchanged_file_is_neither_hashed_nor_tokenised_again(work):
    assert tokens() == tokens() == [*b"hi", 256]
    assert work == ["file_checksum", "write_binidx"]


def test_touched_or_moved_file_is_hashed_but_not_tokenised_again(work):
    tokens()
    os.utime("a.jsonl", (1, 1))
    tokens()
    Path("a.jsonl").rename("b.jsonl")
    tokens("b.jsonl")
    assert work[2:] == ["file_checksum", "file_checksum"]


def test_other_content_option_or_tokenizer_gives_other_tokens(work):
    tokens()
    assert tokens(text_field="other") == [*b"yo", 256]
    assert tokens(eod="\n") == [*b"hi\n"]
    Path("a.jsonl").write_text('{"text": "ho", "other": "yo"}\n')
    os.utime("a.jsonl", (2, 2))
    assert tokens() == [*b"ho", 256]


def test_damaged_cache_is_made_again(work):
    tokens()
    (cached,) = Path("cache").glob("*.bin")
    cached.unlink()
    cached.write_bytes(b"x")
    assert tokens() == [*b"hi", 256]


def test_unwritable_cache_names_its_key(work):
    with pytest.raises(InputError, match="data.cache_dir"):
        tokens(cache_dir="a.jsonl/cache")
