import gzip
import json
import random
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from backports import zstd

import llmtrain
from llmtrain import InputError, open_binidx
from llmtrain.cli import main
from llmtrain.data.prepare import partial, preparation
from llmtrain.data.prepare.encoders import TextEncoder
from llmtrain.data.readers import decoding, lines
from llmtrain.data.sources import embedded
from llmtrain.tokenizers import base, load_folder_tokenizer, load_tokenizer
from tests.helpers import (
    LLMTRAIN,
    assert_identical_runs,
    descendants,
    is_alive,
    outside_data,
    patching,
    run_cli,
    started,
    train,
    wait_for,
    write_binidx,
)

pytestmark = pytest.mark.slow

TEXTS = [f"Document {number}: 清晨的菜市场 " + "and so on " * (number % 17) for number in range(600)]
REAL = ["rwkv_world", "neox_20b", "llama2", "telechat_12b"]


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def prepare(*arguments, output="out", tokenizer="bytes", status=0):
    assert main(["prepare", *arguments, "--tokenizer", str(tokenizer), "--output", output]) == status


def texts_in(prefix):
    return [bytes(document[:-1].tolist()).decode() for document in open_binidx(prefix)]


def contents(prefix):
    return [Path(f"{prefix}{ending}").read_bytes() for ending in (".bin", ".idx", ".meta.json")]


def real_tokenizer(name):
    folder = outside_data(f"tokenizers/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    return folder / expected["file"], expected


@pytest.fixture
def corpus(monkeypatch):
    """A folder of every kind of file, cut into many chunks."""
    monkeypatch.setattr(lines, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(decoding, "_BLOCK", 1000)
    Path("语料 1").mkdir()
    Path("语料 1/a.jsonl").write_bytes(jsonl(TEXTS[:200]))
    Path("语料 1/b.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS[200:400])))
    Path("语料 1/c.jsonl").touch()
    Path("语料 1/d.json.zst").write_bytes(zstd.compress(json.dumps([{"text": t} for t in TEXTS[400:599]]).encode()))
    Path("语料 1/e.txt").write_text(TEXTS[599], encoding="utf-16")
    return "语料 1"


def test_bytes_do_not_depend_on_the_workers_and_nothing_else_is_left(corpus):
    prepare(corpus)
    prepare(corpus, "--workers", "3", output="three")
    assert texts_in("out") == TEXTS
    assert contents("three") == contents("out")
    sidecar = json.loads(contents("out")[2])
    assert [source["documents"] for source in sidecar["sources"]] == [200, 200, 0, 199, 1]
    assert sidecar["tokens"] == sum(len(text.encode()) + 1 for text in TEXTS)
    assert len(list(Path().glob("*.*"))) == 6


@pytest.mark.parametrize(("tokenizer", "dtype"), [("rwkv_world", np.uint16), ("telechat_12b", np.int32)])
def test_megatrons_own_reader_finds_the_same_documents(corpus, tokenizer, dtype):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    name = tokenizer if tokenizer == "rwkv_world" else real_tokenizer(tokenizer)[0]
    prepare(corpus, tokenizer=name)
    theirs, ours = IndexedDataset("out"), load_tokenizer(str(name))
    assert theirs.index.dtype == dtype
    assert theirs.document_indices.tolist() == list(range(len(TEXTS) + 1))
    assert [theirs[n].tolist() for n in range(len(theirs))] == [[*ours.encode(text), ours.eod_id] for text in TEXTS]


@pytest.mark.parametrize("name", REAL)
def test_real_tokenizer_gives_its_authors_ids_in_a_worker_and_special_tokens_only_on_request(name):
    file, expected = real_tokenizer(name)
    end, cases = expected["eod_id"], expected["cases"]
    printable = f"one {load_tokenizer(str(file)).token_strings()[end]} two"
    Path("a.jsonl").write_bytes(jsonl([*(case["text"] for case in cases), printable]))
    prepare("a.jsonl", "--workers", "1", tokenizer=file)
    prepare("a.jsonl", "--special-tokens", tokenizer=file, output="special")
    plain, special = ([document.tolist() for document in open_binidx(prefix)] for prefix in ("out", "special"))
    for case, as_text, as_special in zip(cases, plain, special, strict=False):
        assert (as_special if end in case["ids"] else as_text) == [*case["ids"], end], case["text"]
    assert all(ids.count(end) == 1 for ids in plain)
    assert special[-1].count(end) == 2


@pytest.mark.parametrize("name", REAL)
def test_long_document_in_pieces_has_the_ids_of_the_whole(name, monkeypatch):
    tokenizer, chance = load_tokenizer(str(real_tokenizer(name)[0])), random.Random(0)
    chinese = outside_data("corpora/song_ci.jsonl").read_text()[:30_000]
    awkward = "".join(
        chance.choice([" ", "\n", "a", "e\u0301", "1", ".", "'s", "词"]) * chance.choice([1, 1, 2, 700])
        for _ in range(200)
    )
    texts = [embedded.documents()[3][:60_000], chinese, awkward, "hello world " * 3000, "a" * 20_000]
    monkeypatch.setattr(base, "_PIECE", 3000)
    real, longest = tokenizer.encode_batch, []
    expected = [tokenizer.encode(text) for text in texts]
    monkeypatch.setattr(tokenizer, "encode_batch", lambda batch: longest.extend(map(len, batch)) or real(batch))
    assert [list(ids) for ids in tokenizer.encode_documents(texts[:2], special_tokens=False)] == expected[:2]
    assert max(longest) < 12_000
    assert [list(ids) for ids in tokenizer.encode_documents(texts[2:], special_tokens=False)] == expected[2:]


@pytest.mark.parametrize("fails_at", [1, 9, 14, 30])
def test_interrupted_work_is_not_redone(corpus, monkeypatch, fails_at):
    with Path(corpus, "a.jsonl").open("a") as file:
        file.write("broken\n")
    real, calls = TextEncoder.__call__, []
    monkeypatch.setattr(partial, "time", SimpleNamespace(monotonic=lambda: 100.0 * len(calls)))

    def counted(encoder, chunk):
        if len(calls) == next(iter(failing), None):
            failing.clear()
            raise KeyboardInterrupt
        return calls.append(chunk) or real(encoder, chunk)

    monkeypatch.setattr(TextEncoder, "__call__", counted)
    failing = []
    prepare(corpus, "--skip-bad", output="whole")
    whole, calls[:], failing[:] = len(calls), [], [fails_at]
    prepare(corpus, "--skip-bad", status=130)
    assert not Path("out.bin").exists()
    with Path(".out.bin.tmp").open("ab") as torn:
        torn.write(b"torn")
    prepare(corpus, "--skip-bad")
    assert len(calls) == whole
    assert contents("out") == contents("whole")
    assert Path("out.skipped.log").read_text().startswith(f"{corpus}/a.jsonl, line 201: not valid JSON")
    assert Path("out.skipped.log").read_text() == Path("whole.skipped.log").read_text()


@pytest.mark.parametrize("remedy", ["skip", "mend"])
def test_a_bad_record_late_in_the_corpus_costs_no_finished_file(corpus, monkeypatch, capsys, remedy):
    real = partial.PartialOutput.append
    Path(corpus, "z.jsonl").write_bytes(jsonl(TEXTS[:50]) + b"broken\n")
    monkeypatch.setattr(partial.PartialOutput, "append", lambda self, *a: (real(self, *a), self.save_progress()))
    prepare(corpus, status=2)
    if remedy == "mend":
        Path(corpus, "z.jsonl").write_bytes(jsonl(TEXTS[50:100]))
    options = ["--skip-bad"] * (remedy == "skip")
    prepare(corpus, *options)
    assert int(re.search(r"Resuming after the (\d+)", capsys.readouterr().err)[1]) >= 600
    prepare(corpus, *options, output="whole")
    assert contents("out") == contents("whole")


def test_folder_with_links_mixed_encodings_and_its_own_output():
    for folder in ("d", "elsewhere"):
        Path(folder).mkdir()
    Path("d/gbk.txt").write_text("你好世界", encoding="gbk")
    Path("elsewhere/utf8.txt").write_text("你好世界", encoding="utf-8-sig")
    Path("d/more").symlink_to("../elsewhere")
    Path("elsewhere/round").symlink_to("../d")
    for task in range(2):
        prepare("d", "--encoding=gb18030", f"--shard={task}/2", output="d/out")
    assert [texts_in(file) for file in sorted(Path("d").glob("*.bin"))] == [["你好世界"]] * 2


def test_the_named_encoding_holds_whatever_the_content_looks_like():
    Path("a.txt").write_text("déjà vu, café, naïve")
    prepare("a.txt", "--encoding=cp1252")
    assert texts_in("out") == ["déjà vu, café, naïve".encode().decode("cp1252")]


def test_data_of_an_earlier_release_keeps_its_ids_until_it_is_overwritten(monkeypatch, capsys):
    Path("a.txt").write_text("one")
    with monkeypatch.context() as earlier:
        earlier.setattr(preparation, "VERSION", 2)
        prepare("a.txt")
    before = contents("out")
    prepare("a.txt")
    assert contents("out") == before and "earlier release" in capsys.readouterr().err
    prepare("a.txt", "--overwrite")
    assert contents("out") != before


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n")]
)
def test_a_small_archive_of_one_huge_record_is_refused_within_3_gb(name, start):
    Path(f"{name}.zst").write_bytes(zstd.compress(start) + zstd.compress(b"a" * 2**26) * 64)
    capped = ["sh", "-c", 'ulimit -d 3000000; exec "$@"', "sh", *LLMTRAIN]
    result = run_cli("prepare", f"{name}.zst", "--tokenizer=bytes", "--output=out", command=capped)
    assert result.returncode == 2 and "limit of 134,217,728 bytes" in result.stderr


def test_killed_command_leaves_no_worker_and_resumes(capsys):
    Path("a.jsonl").write_bytes(jsonl(TEXTS) * 300)
    command = [*LLMTRAIN, "prepare", "a.jsonl", "--tokenizer=rwkv_world", "--output=out", "--workers=2"]
    patched = patching(  # However slow the test is, the command cannot finish first.
        "import signal\n"
        "from llmtrain.data.prepare.partial import PartialOutput\n"
        "PartialOutput.finish = lambda self: self.save_progress() or signal.pause()\n"
    )
    with started(command, env=patched) as process:
        wait_for(Path(".out.progress.tmp").exists, process, pause=0.002)
        workers = descendants(process)
        process.kill()
        wait_for(lambda: not any(map(is_alive, workers)), seconds=20)
    prepare("a.jsonl", tokenizer="rwkv_world")
    assert "Resuming after" in capsys.readouterr().err
    tokenizer = load_tokenizer("rwkv_world")
    assert (
        np.fromfile("out.bin", np.uint16).tolist() == [n for text in TEXTS for n in (*tokenizer.encode(text), 0)] * 300
    )


def test_tasks_of_a_job_array_make_the_whole_and_a_missing_one_is_named(corpus):
    for task in (0, 1, 2, 3, 4, 6):
        prepare(corpus, "--shard", f"{task}/7", output="parts/web")
    for path in ("parts/web", "parts"):
        with pytest.raises(InputError, match="--shard 5/7"):
            train("run", f"data.path={path}")
    prepare(corpus, "--shard", "5/7", output="parts/web")
    assert [text for file in sorted(Path("parts").glob("*.bin")) for text in texts_in(file)] == TEXTS
    prepare(corpus, "--text-split=lines", "--shard=5/7", output="other/web")
    shutil.copytree("parts", "mixed")
    shutil.copytree("other", "mixed", dirs_exist_ok=True)
    with pytest.raises(InputError, match="different lists of files or with different options"):
        train("run", "data.path=mixed/web")
    train("prepared", "data.path=parts/web", "train.steps=2")
    train("text", f"data.path={corpus}", "train.steps=2")
    assert_identical_runs("prepared", "text")


def test_output_is_kept_when_done_rebuilt_when_stale_and_never_lost(corpus, capsys):
    prepare(corpus)
    before = Path("out.bin").stat().st_mtime_ns
    prepare(corpus)
    assert Path("out.bin").stat().st_mtime_ns == before
    Path(corpus, "f.txt").write_text("more")
    prepare(corpus)
    assert texts_in("out") == [*TEXTS, "more"]
    prepare(corpus, "--text-split=lines", status=2)
    write_binidx(Path("theirs"), [[1, 2]], 10)
    for output in ("out", "theirs"):
        prepare(f"{corpus}/f.txt", output=output, status=2)
        assert "--overwrite" in capsys.readouterr().err
        prepare(f"{corpus}/f.txt", "--overwrite", output=output)
        assert texts_in(output) == ["more"]


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        ('{"text": "宋词"}'.encode("gbk"), "--encoding=gb18030", "line 2: .*--encoding gb18030"),
        (b'{"text": "a", "content": "b"}', "--text-field=text", "line 2: .*--text-field NAME"),
        (b'{"text": "cut', "--skip-bad", "line 2: .*add --skip-bad"),
    ],
)
@pytest.mark.parametrize("workers", [[], ["--workers=1"]], ids=["here", "in a worker"])
def test_message_names_the_line_and_the_option_that_fixes_it(content, option, message, workers, capsys):
    Path("a.jsonl").write_bytes(b'{"text": "fine"}\n' + content)
    prepare("a.jsonl", *workers, status=2)
    assert re.search(f"a.jsonl, {message}", capsys.readouterr().err)
    assert not Path("out.bin").exists()
    prepare("a.jsonl", option)
    assert texts_in("out")[0] == "fine"


def test_training_takes_the_sidecars_tokenizer_and_refuses_another(corpus, capsys):
    prepare(corpus, tokenizer="rwkv_world")
    prepare(corpus, output="bytes")
    with pytest.raises(InputError, match="out.bin was prepared with the tokenizer rwkv_world, and bytes has other"):
        train("run", "data.path=out", "data.tokenizer=bytes")
    with pytest.raises(
        InputError, match="bytes.bin was prepared with the tokenizer bytes, and out.bin with rwkv_world"
    ):
        train("run", "data.path=[out,bytes]")
    assert load_folder_tokenizer(train("run", "data.path=bytes", "train.steps=1").checkpoint).kind == "bytes"


def test_vocabulary_comes_from_the_sidecar_when_its_tokenizer_is_gone(corpus, capsys):
    Path("vocab.txt").write_text("".join(f"{n + 1} {bytes([n])!r} 1\n" for n in range(256)) + "257 'zz' 2\n")
    prepare(corpus, tokenizer="vocab.txt")
    Path("vocab.txt").unlink()
    assert llmtrain.load_model(train("run", "data.path=out", "train.steps=1").checkpoint).config.vocab_size == 258
    assert "is gone" in capsys.readouterr().err


def test_a_trillion_tokens_need_little_memory_and_few_files_also_at_step_a_million():
    from scripts.trillion_tokens import first_step, make_corpus, move_to_step

    make_corpus(Path("corpus"))
    assert first_step(Path("corpus"), Path("run"), 1)["peak_bytes"] < 1e9
    move_to_step(Path("run"), 999_999)
    resumed = first_step(Path("corpus"), Path("run"), 1_000_000)
    assert resumed["step"] == 1_000_000 and resumed["peak_bytes"] < 1e9
