import gzip
import json
from pathlib import Path

import pytest
import zstandard

from llmtrain import InputError
from llmtrain.data import decoding
from llmtrain.data.documents import read_documents
from llmtrain.data.paths import find_source

TEXTS = ["one\ntwo", "清晨\u2028的菜市场", "", "2024-02-29", 'a "quoted" ], \\ 🙂']
CLEAN = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
RECORDS = [{"text": text, "meta": {"n": [1.5e3, None, True]}} for text in TEXTS]


def read(content, name="data.jsonl", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_documents(Path(name), **options))


@pytest.fixture(params=[5, 1 << 20], ids=["tiny blocks", "one block"], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", request.param)


VARIANTS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "bom on every line": "".join("\ufeff" + line + "\n" for line in CLEAN.split("\n")),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\t\n"),
    "no final newline": CLEAN.rstrip("\n"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "content": CLEAN.replace('"text"', '"content"'),
    "capital": CLEAN.replace('"text"', '"Text"'),
    "huge number": CLEAN.replace('"id": 1', '"id": ' + "9" * 5000),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "gzip members": gzip.compress(CLEAN.encode()[:30]) + gzip.compress(CLEAN.encode()[30:]),
    "zstd frames": zstandard.compress(CLEAN.encode()[:30]) + zstandard.compress(CLEAN.encode()[30:]),
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.json.gz", "no_ending"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(variant, name):
    assert read(VARIANTS[variant], name) == TEXTS


def test_plain_text_is_one_document_with_unix_line_endings():
    assert read("\ufeff{a}\r\n\r\nb\r\n", "play.txt") == ["{a}\n\nb\n"]
    assert read("宋词".encode("gb18030"), "ci.txt", encoding="gb18030") == ["宋词"]
    assert read("\n", "empty.txt") == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x"}', "data.text_field"),
        (b'{"text": "x", "content": "y"}', "text or content"),
        (b'{"text": 5}', "is a number"),
        (b'{"text": null}', "is null"),
        (b'"bare"', "JSON object"),
        ('{"text": "宋词"}'.encode("gbk"), "data.encoding"),
        (b'{"a": ' + b"[" * 5000, "nested too deeply"),
    ],
)
def test_bad_record_is_named_by_file_and_line(line, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{message}"):
        read(b'{"text": "fine"}\r\n\r\n' + line + b'\n{"text": "fine"}\n')


@pytest.mark.parametrize(
    "content", ['[\n{"text": "a"},\n{"text": }]', '[\n{"text": "a"}\n{"text": "b"}]', '[\n{"text": "a"},\n']
)
def test_bad_array_is_named_by_line(content):
    with pytest.raises(InputError, match="line [23]: "):
        read(content)


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_truncated_archive_is_not_taken_for_a_short_one(compress):
    with pytest.raises(InputError, match="truncated"):
        read(compress(CLEAN.encode())[:-5])


def test_lone_surrogate_is_replaced_and_reported(capsys):
    assert read('{"text": "ok"}\n{"text": "a\\ud83db"}\n') == ["ok", "a\ufffdb"]
    assert "line 2" in capsys.readouterr().err


def test_folder_glob_and_prefix_find_their_files(capsys):
    Path("d/sub").mkdir(parents=True)
    for name in ("d/b.jsonl", "d/sub/a.txt.gz", "d/README.md", "d/.hidden.txt", "p_text_document.bin"):
        Path(name).touch()
    assert find_source("d", "auto", "key").files == [Path("d/b.jsonl"), Path("d/sub/a.txt.gz")]
    assert "README.md" in capsys.readouterr().err
    assert find_source("d/**/*.gz", "jsonl", "key").files == [Path("d/sub/a.txt.gz")]
    assert find_source("p", "auto", "key").files == [Path("p_text_document.bin")]
    with pytest.raises(InputError, match="data=jsonl"):
        find_source("d/b.jsonl", "binidx", "key")
    with pytest.raises(InputError, match="Did you mean d/b.jsonl"):
        find_source("d/b.json", "auto", "key")
