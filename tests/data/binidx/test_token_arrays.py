import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from llmtrain import InputError, open_binidx
from llmtrain.cli import main
from llmtrain.config.data import DataConfig
from llmtrain.data.corpus import CorpusFiles, open_stream
from llmtrain.data.samples import every_token
from llmtrain.tokenizers import load_tokenizer
from tests.helpers import assert_identical_runs, train, write_binidx

TEXTS = [f"Ferry {number} leaves." for number in range(200)]
DOCUMENTS = [[*text.encode(), 256] for text in TEXTS]
FLAT = np.concatenate(DOCUMENTS)
FILES = ["ids.jsonl", "ids.json", "padded.parquet", "flat.npy", "rows.npy", "columns.npy", "flat.bin", "llmc.bin"]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def files():
    write_lines("ids.jsonl", [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS])
    Path("ids.json").write_text(json.dumps({"data": [{"input_ids": ids} for ids in DOCUMENTS]}))
    padded = [{"input_ids": [0, *ids], "attention_mask": [0] + [1] * len(ids), "text": "no"} for ids in DOCUMENTS]
    pyarrow.parquet.write_table(pa.Table.from_pylist(padded), "padded.parquet")
    np.save("flat.npy", FLAT.astype(">u2"))
    np.save("rows.npy", FLAT.reshape(10, -1).astype(np.uint64))
    np.save("columns.npy", np.asfortranarray(FLAT.reshape(10, -1)))
    FLAT.astype("<u2").tofile("flat.bin")
    header = np.array([20240520, 1, len(FLAT)] + [0] * 253, "<i4")
    Path("llmc.bin").write_bytes(header.tobytes() + Path("flat.bin").read_bytes())
    write_binidx(Path("theirs"), DOCUMENTS, 257)


def stream_of(path, start_ids=(), **options):
    config, tokenizer = DataConfig(path=path, start_token=bool(start_ids), **options), load_tokenizer("bytes")
    tokenizer.start_ids = lambda: list(start_ids)
    return open_stream(CorpusFiles.find(config).training[0], config, tokenizer)


@pytest.mark.parametrize("name", [*FILES, "theirs"])
def test_ids_are_used_as_given(files, name):
    assert not CorpusFiles.find(DataConfig(path=name, dtype="uint16")).has_text
    stream = stream_of(name, start_ids=[1], dtype="uint16")
    assert stream.read(0, 10**6).tolist() == FLAT.tolist()
    assert stream.highest_id() == 256
    assert stream.documents_of(3, 40).tolist() == [0] * 13 + [1] * 16 + [2] * 11
    with pytest.raises(InputError, match=f"{name}.*token id 256 is outside"):
        stream.check(256)


def test_what_is_no_token_data_is_refused(files):
    np.save("floats.npy", FLAT / 1)
    np.save("objects.npy", np.array([[1], [2, 3]], object))
    FLAT.astype("<u4").tofile("wide.bin")
    write_lines("masked.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}])
    write_lines("mixed.jsonl", [{"input_ids": [1]}, {"text": "a"}])
    write_lines("halves.jsonl", [{"input_ids": [1.5]}])
    for name, dtype, message in [
        ("flat.bin", None, "data.dtype=uint16"),
        ("flat.bin", "float16", "not an integer type"),
        ("wide.bin", "uint16", "wider type"),
        ("floats.npy", None, "array of float64"),
        ("objects.npy", None, "cannot be read"),
        ("masked.jsonl", None, "line 1: .*labels.*data=sft"),
        ("mixed.jsonl", None, "line 2: there is no field input_ids"),
        ("halves.jsonl", None, "line 1: .*not a list of integers"),
    ]:
        with pytest.raises(InputError, match=message):
            stream_of(name, dtype=dtype)


def test_prepare_adds_no_token_to_given_ids(files):
    assert main(["prepare", "ids.jsonl", "--tokenizer=bytes", "--output=out"]) == 0
    assert [ids.tolist() for ids in open_binidx("out")] == DOCUMENTS
    assert len(stream_of("out", start_ids=[1])) == len(FLAT)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ids.jsonl", "flat.bin"])
def test_ids_train_resume_and_trace_like_binidx_without_a_tokenizer(files, name, capsys):
    train("theirs-run", "data.path=theirs", "train.steps=2")
    for stop in (["train.stop_at=1"], []):
        train("run", f"data.path={name}", "data.dtype=uint16", "train.steps=2", *stop)
    assert_identical_runs("run", "theirs-run")
    assert "Tokenizer  none" in capsys.readouterr().out
    assert main(["trace", "run", "--step=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["sources"][0]["file"] == name


@pytest.mark.parametrize("start_ids", [[1], [1, 2, 3]])
@pytest.mark.parametrize("path", ["a.jsonl", "out"])
@pytest.mark.parametrize("special_tokens", [False, True])
def test_each_document_of_text_starts_with_the_start_token(start_ids, path, special_tokens):
    texts = ["", "ab", "\x01own", "", "cdefg", "h"]
    write_lines("a.jsonl", [{"text": text} for text in texts])
    assert (
        main(["prepare", "a.jsonl", "--tokenizer=bytes", "--output=out", *["--special-tokens"] * special_tokens]) == 0
    )
    stored = [[*text.encode(), 256] for text in texts]
    documents = [ids if special_tokens and ids[0] == 1 else start_ids + ids for ids in stored]
    expected, stream = np.concatenate(documents).tolist(), stream_of(path, start_ids, special_tokens=special_tokens)
    for start in range(len(expected)):
        for count in range(1, len(expected) + 1):
            assert stream.read(start, count).tolist() == expected[start : start + count]
    assert stream.document_spans()[:, 1].tolist() == [one.length for one in stream.excerpts(0, 99)]
    assert stream.document_spans()[:, 1].tolist() == list(map(len, documents))
    assert [ids.tolist() for ids in every_token(stream, 4).scored_ids()] == stored
