import json
import resource
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llmtrain import InputError, open_binidx
from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.stream import TokenStream
from tests.helpers import BINIDX, write_binidx

NAMES = sorted(path.stem for path in BINIDX.glob("*.idx"))


def copy_of(name):
    for ending in (".bin", ".idx"):
        shutil.copyfile(BINIDX / f"{name}{ending}", f"pile.v1.2{ending}")
    return Path("pile.v1.2.bin"), Path("pile.v1.2.idx")


@pytest.mark.parametrize("name", NAMES)
def test_every_writers_layout_reads_as_its_documents(name):
    expected = json.loads((BINIDX / f"{name}.expected.json").read_text())
    documents = open_binidx(BINIDX / name)
    assert [document.tolist() for document in documents] == expected["documents"]
    assert documents[-1].dtype == expected["dtype"]
    assert not documents[0].flags.writeable
    assert [len(document) for document in documents[1:3]] == [len(ids) for ids in expected["documents"][1:3]]
    owners = [number for number, ids in enumerate(expected["documents"]) for _ in ids]
    assert [documents.document_at(position) for position in range(len(owners))] == owners


@pytest.mark.parametrize("spelling", ["pile.v1.2", "pile.v1.2.bin", "pile.v1.2.idx"])
def test_prefix_may_have_dots_and_either_ending(spelling):
    copy_of("megatron_uint16")
    assert len(open_binidx(spelling)) == 9


@pytest.mark.parametrize(("name", "vocab_size"), [("neox_uint16", 65536), ("megatron_int32", 160256)])
def test_writer_gives_the_bytes_of_upstreams(name, vocab_size):
    write_binidx(Path("ours"), open_binidx(BINIDX / name), vocab_size)
    for ending in (".bin", ".idx"):
        assert Path(f"ours{ending}").read_bytes() == (BINIDX / f"{name}{ending}").read_bytes()


@pytest.mark.parametrize(
    ("which", "change", "message"),
    [
        (0, lambda content: content[:-2], "pile.v1.2.bin is truncated"),
        (0, lambda content: content + b"\0\0", "does not belong"),
        (1, lambda content: content[:-8], "header implies"),
        (1, lambda content: b"", "binidx header"),
        (1, lambda content: content[:17] + b"\x06" + content[18:], "dtype code 6"),
        (1, lambda content: content[:34] + b"\x01" + content[35:], "disagree"),
    ],
)
def test_damage_is_found_on_opening(which, change, message):
    file = copy_of("megatron_uint16")[which]
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_binidx("pile.v1.2")


def test_missing_half_is_named():
    copy_of("megatron_uint16")[1].unlink()
    with pytest.raises(InputError, match="pile.v1.2.idx"):
        open_binidx("pile.v1.2")


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(NAMES), st.lists(st.tuples(st.integers(0, 149), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_mangled_index_is_refused_or_still_covers_every_token(name, edits):
    bin_path, idx_path = copy_of(name)
    content = bytearray(idx_path.read_bytes())
    for position, byte in edits:
        content[position * len(content) // 150] = byte
    idx_path.write_bytes(content)
    with suppress(InputError):
        assert b"".join(document.tobytes() for document in open_binidx("pile.v1.2")) == bin_path.read_bytes()


def test_more_shards_than_file_descriptors():
    for number in range(400):
        write_binidx(Path(str(number)), [[number, number]], 1000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        stream = TokenStream("many", [BinIdx(str(number)) for number in range(400)])
        assert np.array_equal(stream.read(1, 10**6), np.arange(400).repeat(2)[1:])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
