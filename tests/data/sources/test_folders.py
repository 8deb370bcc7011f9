import gzip
import json
from pathlib import Path

import pytest

from llmtrain import InputError, open_binidx
from llmtrain.cli import main
from llmtrain.config.data import DataConfig
from llmtrain.data.corpus import CorpusFiles
from tests.helpers import train

LINES = [f"The ferry number {number} leaves at dawn." for number in range(240)]


def jsonl(texts):
    return "".join(json.dumps({"text": text, "url": "x"}) + "\n" for text in texts).encode()


def make(*names):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_bytes(gzip.compress(jsonl(["a"])) if name.endswith(".gz") else jsonl(["a"]))


def training_files(path="d", **options):
    return {str(file.relative_to("d")) for file in CorpusFiles.find(DataConfig(path=path, **options)).training[0].files}


@pytest.fixture
def download():
    make("CHANGELOG.md", "sha256sums.txt")
    Path("d/train.jsonl").write_bytes(jsonl(LINES[:200]))
    Path("d/train.jsonl.gz").write_bytes(gzip.compress(jsonl(LINES[:200])))
    Path("d/val.jsonl").write_bytes(jsonl(LINES[200:]))


@pytest.mark.parametrize("path", ["d", "d/*", "d/**"])
def test_a_download_gives_its_training_documents_once(download, path, capsys):
    assert training_files(path, val_path="d/val.jsonl") == {"train.jsonl"}
    assert main(["prepare", path, "--tokenizer=bytes", "--output=out"]) == 0
    assert [bytes(ids[:-1].tolist()).decode() for ids in open_binidx("out")] == LINES[:200]
    said = capsys.readouterr()
    assert all(name in said.err for name in ("CHANGELOG.md", "sha256sums.txt", "train.jsonl.gz", "val.jsonl"))
    assert "Ignored: url" in said.out


@pytest.mark.parametrize(
    ("data", "others"),
    [
        ("readme_corpus.jsonl license.jsonl history.txt license_plates.txt", "README_zh.md LICENSE-MIT.txt HISTORY.md"),
        ("a.jsonl", "dataset_info.json MD5SUMS a.jsonl.sha256 checksums.txt CITATION.cff Changelog.txt.gz readme.txt"),
        ("corpus.jsonl", "val.jsonl corpus_test.jsonl dev/a.jsonl held-out.txt"),
        ("wiki.train.txt the_acid_test.txt", "wiki.valid.txt wiki.test.txt"),
        ("en/train/0.jsonl", "en/validation/0.jsonl c4-validation.00000-of-00008.json.gz"),
        ("training_data/a.jsonl training_data/unit_test.jsonl", "training_data/val.jsonl training_data/dev/a.jsonl"),
        ("train.txt", "valid_small.txt dev_clean.txt Changelog_v2.md changes.txt checksum.md DATASET.md"),
        ("corpus.jsonl", "my_validation.jsonl"),
        ("test-0.jsonl test-1.jsonl", ""),
        ("a.jsonl", "a.jsonl.gz"),
    ],
)
def test_only_data_is_data(data, others):
    make(*data.split(), *others.split())
    assert training_files() == training_files("d/**/*") == set(data.split())
    for name in others.split():
        assert training_files(f"d/{name}") == {name}


@pytest.mark.parametrize(
    "spelling", ["d/b.jsonl", "d/b.jsonl.gz", "d/../d/b*", "link.jsonl", "hard.jsonl", "linked/b.jsonl"]
)
def test_a_validation_file_never_trains_however_it_is_spelt(spelling):
    make("a.jsonl", "b.jsonl", "b.jsonl.gz")
    Path("link.jsonl").symlink_to("d/b.jsonl")
    Path("hard.jsonl").hardlink_to("d/b.jsonl")
    Path("linked").symlink_to("d")
    assert training_files(val_path=spelling) == {"a.jsonl"}
    with pytest.raises(InputError, match="only files of data.val_path"):
        training_files("d/b.jsonl", val_path=spelling)


def test_prepared_data_that_holds_the_validation_file_is_refused():
    make("a.jsonl", "b.jsonl")
    assert main(["prepare", "d", "--tokenizer=bytes", "--output=out"]) == 0
    with pytest.raises(InputError, match="prepared from .*b.jsonl too"):
        training_files("out", val_path="d/b.jsonl")


def test_a_compressed_copy_that_differs_is_refused():
    make("a.jsonl", "a.jsonl.gz")
    Path("d/a.jsonl").write_bytes(jsonl(["b"]))
    with pytest.raises(InputError, match="a.jsonl.gz looks like a compressed copy"):
        training_files()


@pytest.mark.slow
def test_a_run_lists_ignored_fields_from_the_cache_too_and_is_traced_without_its_validation_file(download, capsys):
    Path("d/val.jsonl").rename("d/other.jsonl")
    for run in ("first", "second"):
        train(run, "data.path=d", "data.val_path=d/other.jsonl", "train.steps=1")
        assert "Ignored    url" in capsys.readouterr().out
    Path("d").rename("moved")
    assert main(["trace", "first", "--step=1", "--json", "--data=moved"]) == 0
    places = [place for sample in json.loads(capsys.readouterr().out) for place in sample["sources"]]
    assert {Path(place["file"]).name for place in places} == {"train.jsonl"}
