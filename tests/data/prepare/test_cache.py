import os
from pathlib import Path

import pytest

from llmtrain import InputError
from llmtrain.config.data import DataConfig
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.data.prepare import cache
from llmtrain.data.prepare.encoders import TextEncoder
from llmtrain.data.sources.paths import find_source
from llmtrain.tokenizers import load_tokenizer


@pytest.fixture
def work(monkeypatch):
    """The names of the costly steps that were taken."""
    done = []
    for owner, name in ((cache, "file_checksum"), (cache.Converter, "convert")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, real=real: done.append(name) or real(*a))
    Path("a.jsonl").write_text('{"text": "hi", "other": "yo"}\n')
    return done


def tokens(name="a.jsonl", eod=None, cache_dir="cache", **options):
    encoder = TextEncoder(DataConfig(cache_dir=cache_dir, **options), load_tokenizer("bytes", eod))
    ((shard, _),) = cache.TokenCache(encoder).shards(find_source(name, "auto", "data.path"))
    return shard.tokens.tolist()


def test_unchanged_file_is_neither_hashed_nor_tokenised_again(work):
    assert tokens() == tokens() == [*b"hi", 256]
    assert work == ["file_checksum", "convert"]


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


def test_many_small_files_share_a_shard_and_keep_their_names_and_their_records_numbers(work):
    Path("b.jsonl").write_text("")
    Path("c.jsonl").write_text('bad\n{"text": "x"}\nbad\nbad\n{"text": "y"}\n')
    encoder = TextEncoder(DataConfig(cache_dir="cache", skip_bad=True), load_tokenizer("bytes"))
    ((shard, _),) = cache.TokenCache(encoder).shards(find_source("*.jsonl", "auto", "data.path"))
    assert [shard.origin_of(number) for number in range(3)] == [("a.jsonl", 0), ("c.jsonl", 1), ("c.jsonl", 4)]


def test_what_was_skipped_or_fixed_is_said_at_every_start(work, capsys):
    Path("a.jsonl").write_text('{"text": "a\\ud83d"}\nbroken\n')
    for _ in range(2):
        tokens(skip_bad=True)
        said = capsys.readouterr().err
        assert "Skipped 1 record" in said and "a.jsonl, line 2" in said
        assert "U+FFFD in 1 record, first in a.jsonl, line 1" in said


def test_huge_input_is_refused_before_it_is_read(work, monkeypatch):
    os.truncate("a.jsonl", 1 << 42)
    with pytest.raises(InputError, match="need about 8.0 TiB.*data.cache_dir"):
        tokens()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(
        InputError, match="llmtrain prepare a.jsonl --tokenizer bytes --skip-bad --text-field 'a b' --output"
    ):
        tokens(text_field="a b", skip_bad=True)
    assert work == []


def test_the_limit_for_waiting_devices_is_on_all_sources_together(work, monkeypatch):
    Path("b.jsonl").write_text('{"text": "ho"}\n')
    for name in ("a.jsonl", "b.jsonl"):
        os.truncate(name, 4 * 10**9)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "8")
    config = DataConfig(path=["a.jsonl", "b.jsonl"], cache_dir="cache")
    with pytest.raises(InputError, match="prepare a.jsonl .*\n.*prepare b.jsonl"):
        Corpus(config, CorpusFiles.find(config), load_tokenizer("bytes"))


def test_a_job_that_waited_finds_the_tokens_though_nfs_remembers_that_they_were_missing(monkeypatch):
    Path("a.txt").write_text("the ferry leaves at dawn")
    config = DataConfig(path="a.txt", cache_dir="cache", seq_len=4)
    Corpus(config, CorpusFiles.find(config), load_tokenizer("bytes"))
    (written,) = Path("cache").glob("*.bin")
    is_stale, inode, real_stat, real_scandir = [True], written.stat().st_ino, Path.stat, os.scandir

    def stat(path, **options):
        if is_stale[0] and path == written:
            raise FileNotFoundError(2, "No such file", str(path))
        return real_stat(path, **options)

    def scandir(folder):
        is_stale[0] = False
        return real_scandir(folder)

    # It ran before the other job had ended.
    monkeypatch.setattr(cache.TokenCache, "check_uncached_size", lambda *_: None)
    monkeypatch.setattr(Path, "stat", stat)
    monkeypatch.setattr(os, "scandir", scandir)
    monkeypatch.setattr(cache.Converter, "convert", lambda *_: pytest.fail("the text is tokenised again"))
    Corpus(config, CorpusFiles.find(config), load_tokenizer("bytes"))
    assert written.stat().st_ino == inode
