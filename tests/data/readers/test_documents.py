import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmtrain import InputError
from llmtrain.config.data import DataConfig
from llmtrain.data.prepare.encoders import TextEncoder
from llmtrain.data.readers import chunks, decoding, lines
from llmtrain.data.sources.paths import find_source
from llmtrain.tokenizers import load_tokenizer

TEXTS = ["one\ntwo", "清晨\u2028的菜市场", "", "2024-02-29", 'a "quoted" ], \\ 🙂']
CLEAN = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
RECORDS = [{"text": text, "meta": {"n": [1.5e3, None, True]}} for text in TEXTS]


def read(content, name="data.jsonl", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [text for encoded in encode(name, **options) for text in texts_in(encoded)]


def encode(name, **options):
    config = DataConfig(**options)
    return list(
        map(TextEncoder(config, load_tokenizer("bytes")), chunks.read_chunks(Path(name), config, end_token="</s>"))
    )


def texts_in(encoded):
    documents = np.split(encoded.ids, np.cumsum(encoded.lengths, dtype=int))[:-1]
    assert all(document[-1] == 256 for document in documents)
    return [bytes(document[:-1].tolist()).decode() for document in documents]


@pytest.fixture(params=[5, 1 << 20], ids=["tiny blocks", "one block"], autouse=True)
def block_size(request, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", request.param)
    monkeypatch.setattr(lines, "CHUNK_BYTES", request.param)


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
    "wrapped": json.dumps({"version": 12345, "by": [{"name": "A"}], "data": RECORDS, "count": 5}),
    "wrapped twice and indented": json.dumps({"result": {"rows": RECORDS}}, indent=1),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "trailing commas": CLEAN.replace('"}\n', '",},\n'),
    "trailing commas in an array": json.dumps(RECORDS).replace("true]}", "true,],}"),
    "gzip members": gzip.compress(CLEAN.encode()[:30]) + gzip.compress(CLEAN.encode()[30:]),
    "zstd frames": zstd.compress(CLEAN.encode()[:30]) + zstd.compress(CLEAN.encode()[30:]),
    "pzstd": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstd.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", ["data.jsonl", "data.json.gz", "no_ending"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(variant, name):
    assert read(VARIANTS[variant], name) == TEXTS


@pytest.mark.parametrize("content", [CLEAN, json.dumps({"data": RECORDS}), json.dumps(RECORDS, indent=1)])
def test_comments_and_a_markdown_fence_are_no_records(content):
    assert read(f"// Exported\n```json\n# Ferries\n{content}\n```") == TEXTS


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


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_truncated_archive_is_not_taken_for_a_short_one(compress):
    with pytest.raises(InputError, match="truncated"):
        read(compress(CLEAN.encode())[:-5])


def test_zstd_with_the_largest_window_is_read():
    frame = zstd.compress(b"")[:4] + b"\x00\xa8"  # A frame header that asks for a window of 2 GiB.
    content = CLEAN.encode()
    assert read(frame + (len(content) << 3 | 1).to_bytes(3, "little") + content) == TEXTS


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_progress_adds_up_to_the_size_on_disk(compress):
    size, steps = Path("a.jsonl").write_bytes(compress(CLEAN.encode())), []
    assert "".join(decoding.read_text(Path("a.jsonl"), None, steps.append)) == CLEAN
    assert sum(steps) == size


def test_lone_surrogate_is_replaced_and_reported():
    assert read('{"text": "ok"}\n{"text": "a\\ud83db"}\n') == ["ok", "a\ufffdb"]
    assert [one.notes.firsts for one in encode("data.jsonl") if one.notes.counts] == [
        {"surrogates": "data.jsonl, line 2"}
    ]


@pytest.mark.parametrize(
    ("split", "expected"), [("paragraphs", ["a\n b", "c"]), ("lines", ["a", " b", "c"]), ("none", ["\na\n b\n \n\nc"])]
)
def test_plain_text_is_split_on_request(split, expected):
    assert read("\r\na\r\n b\r\n \r\n\r\nc", "a.txt", text_split=split) == expected


def test_skipping_leaves_out_only_broken_records_and_names_each():
    bad = [b'{"text": "cut', b'{"text": null}', b'{"id": 1}', '{"text": "宋词"}'.encode("gbk"), b"[" * 5000]
    assert read(b"".join(b'{"text": "fine"}\n' + line + b"\n" for line in bad), skip_bad=True) == ["fine"] * 5
    skipped = [line for encoded in encode("data.jsonl", skip_bad=True) for line in encoded.notes.skipped]
    assert [line.partition(":")[0] for line in skipped] == [f"data.jsonl, line {n}" for n in (2, 4, 6, 8, 10)]
    assert read('[{"text": "a"}, {"text": 1}, {"text": "b"}]', skip_bad=True) == ["a", "b"]
    with pytest.raises(InputError, match="data.text_field"):
        read('{"text": "x", "content": "y"}', skip_bad=True)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_given_the_advice_that_fixes_it(encoding):
    with pytest.raises(InputError, match=f"data.encoding={encoding}"):
        read("plain".encode(encoding), "a.txt")
    assert read("plain".encode(encoding), "a.txt", encoding=encoding) == ["plain"]


def test_nesting_has_the_stated_limit():
    def nested(depth):
        return '{"text": "a", "b": ' + "[" * (depth - 1) + "0" + "]" * (depth - 1) + "}"

    assert read(nested(200)) == read(f"[{nested(200)}]") == ["a"]
    for content in (nested(201), f"[{nested(201)}]"):
        with pytest.raises(InputError, match="line 1: .*past 200 levels"):
            read(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.txt", "%s"), ("a.csv", "text\n%s")],
    ids=["jsonl", "array", "text", "csv"],
)
def test_a_record_past_the_limit_is_refused(monkeypatch, name, content):
    monkeypatch.setattr(lines, "MAX_RECORD_BYTES", 5000)
    assert read(content % ("x" * 4000), name) == ["x" * 4000]
    with pytest.raises(InputError, match="line [12]: .*limit of 5,000 bytes"):
        read(content % ("x" * 20000), name)


def test_parquet_and_arrow_give_their_text_column():
    table = pa.table({"id": range(len(TEXTS)), "Content": TEXTS})
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=2)
    for name, new in (("stream.arrow", pa.ipc.new_stream), ("file.arrow", pa.ipc.new_file)):
        with new(name, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    for name in ("a.parquet", "stream.arrow", "file.arrow"):
        assert read(Path(name).read_bytes(), name) == TEXTS
    with pytest.raises(InputError, match="a.parquet, row 1: the field id is a number"):
        encode("a.parquet", text_field="id")
    with pytest.raises(InputError, match="not a whole Parquet"):
        read(Path("a.parquet").read_bytes()[:-9], "a.parquet")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from(sorted(VARIANTS.keys() - {"huge number"})),
    st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=3)), max_size=3),
    st.booleans(),
)
def test_a_mangled_file_is_read_or_refused_cleanly(variant, edits, skip_bad):
    content = bytearray(VARIANTS[variant] if isinstance(VARIANTS[variant], bytes) else VARIANTS[variant].encode())
    for place, replacement in edits:
        content[place % len(content) : place % len(content) + 1] = replacement
    try:
        texts = read(bytes(content), skip_bad=skip_bad)
    except InputError as error:
        assert "data.jsonl" in str(error)
    else:
        assert edits or texts == TEXTS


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


def records(content, name, **options):
    Path(name).write_text(content)
    found = chunks.read_chunks(Path(name), DataConfig("sft", **options))
    return [record for chunk in found for _, record in chunk.records()]


@pytest.mark.parametrize("token", ["<|endoftext|>", "</s>"])
def test_a_line_with_only_the_end_token_separates_documents(token):
    stories = [f"Story {number}.\n\nIt spells {token} out." for number in range(50)]
    assert read(f"\n{token}\n".join(stories) + "\n", "stories.txt") == stories
    assert read(f"{token}\r\na\r\n\r\n {token} \r\n{token}\r\nb\r\n{token}", "a.txt") == ["a", "b"]
    for split in ("paragraphs", "lines"):
        assert read(f"a\n{token}\nb\n\nc", "a.txt", text_split=split) == ["a", "b", "c"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_single_record_is_no_wrapper_and_keeps_its_numbers(indent):
    example = {"tools": [{"name": "f"}], "messages": [{"role": "user", "content": "Hi", "weight": 1}]}
    for content in (example, [example], {"version": 1, "data": [example]}, {"conversations": [example]}):
        assert records(json.dumps(content, indent=indent), "a.json") == [example]
    assert read(json.dumps({"links": [{"text": "no"}], "text": "yes"}, indent=indent)) == ["yes"]
    with pytest.raises(InputError, match="train or test"):
        records(json.dumps({"train": [example], "test": [example]}, indent=indent), "a.json")
    with pytest.raises(InputError, match="the field system stands outside"):
        records(json.dumps({"system": "Be brief.", "data": [example]}, indent=indent), "a.json")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "\ufeffsep={0}\r\n", "Ferries{0}{0}\r\nMade on 1 May, by A{0}{0}\r\n{0}{0}\r\n"])
def test_a_table_reads_as_the_csv_module_wrote_it(delimiter, above):
    texts, table = [*TEXTS, "a;b|c\td," * 20_000], io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows(
        [["", "Text", "n"], *([1, text, ""] for text in texts), [], [""] * 3]
    )
    assert read(gzip.compress((above.format(delimiter) + table.getvalue()).encode()), "a.csv.gz") == [
        *filter(None, texts)
    ]


def test_a_table_gives_each_example_as_strings():
    expected = [{"instruction": '"When?" she asked', "output": "9"}]
    assert records('instruction,output\n"""When?"" she asked",9\n', "pairs.csv") == expected
    assert records('instruction\toutput\n"When?" she asked\t9\n', "pairs.tsv") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: the header has 2 columns, and this row 3"),
        ("id,text\n1\n", "line 2: the header has 2 columns"),
        ('id,text\n1,"a\n2,b\n', "line 2: the row's quotes"),
        ("text,text\na,b\n", "line 1: two columns are named text"),
        ("kind,body\ntext,a\ntext,b\n", "line 2: there is no field text, only: kind, body"),
    ],
)
def test_a_bad_table_is_refused_by_line(content, message):
    with pytest.raises(InputError, match=f"a.csv, {message}"):
        read(content, "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_comes_before_the_named_encoding(encoding):
    assert read("宋词".encode(encoding), "a.txt", encoding="cp1252") == ["宋词"]
