"""What goes in, what comes out, and what a second run does."""

import datetime
import gzip
import io
import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

import llmtrain
from llmtrain.cleaning.job import Options
from llmtrain.cleaning.reading import FileReader
from llmtrain.cli import main
from tests.cleaning.corpora import PROSE, chinese, clean, english, kept, removed, texts, write, written
from tests.helpers import snapshot, train

pytestmark = pytest.mark.usefixtures("in_process")


def prepared(*inputs):
    assert main(["prepare", *inputs, "--tokenizer=bytes", "--output=tokens", "--overwrite"]) == 0
    return [bytes(ids[:-1].tolist()).decode() for ids in llmtrain.open_binidx("tokens")]


def origin(file, **place):
    return {"llmtrain_origin": {"file": str(Path(file).absolute())} | place}


def write_warc(path, pages, kind="response"):
    with Path(path).open("wb") as file:
        writer = WARCWriter(file, gzip=path.endswith(".gz"))
        writer.write_record(writer.create_warcinfo_record(path, {"software": "test"}))
        for number, (status, content_type, body) in enumerate(pages):
            http = StatusAndHeaders(status, [("Content-Type", content_type)], "HTTP/1.1") if status else None
            url, own_type = f"http://site.test/{number}", "" if status else content_type
            record = writer.create_warc_record(url, kind, io.BytesIO(body), len(body), own_type, http_headers=http)
            writer.write_record(record)


def html(text, head=""):
    menu = "".join(f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "News", "Login"))
    return f"<html><head>{head}</head><body><nav><ul>{menu}</ul></nav><article><p>{text}</p></article></body></html>"


def test_every_format_keeps_its_fields_and_its_place_and_the_input_is_unchanged():
    own = {"id": 7, "metadata": {"id": None, "tags": ["x", 1.5]}, "media": [], "big": 2**70, "odd": "\udc80"}
    Path("in").mkdir()
    Path("in/a.jsonl").write_text(f"\n{json.dumps({'content': english(0)} | own)}\n")
    Path("in/b.csv").write_text(f'url;Text\nu;"{chinese(1)}\n二"\n', "utf-16")
    columns = {"text": [english(2)], "day": [datetime.date(2024, 5, 6)], "raw": [b"\xff"]}
    parquet.write_table(pa.table(columns), "in/c.parquet")
    Path("in/d.txt.gz").write_bytes(gzip.compress(f"{english(3)}\r\n\r\n{english(4)}".encode()))
    before = snapshot("in")
    assert clean("in", "--text-split", "paragraphs") == 0
    assert kept() == [
        {"text": english(0)} | own | origin("in/a.jsonl", line=2),
        {"text": f"{chinese(1)}\n二", "url": "u"} | origin("in/b.csv", line=2),
        {"text": english(2), "day": "2024-05-06", "raw": "_w=="} | origin("in/c.parquet", row=1),
        {"text": english(3)} | origin("in/d.txt.gz", line=1),
        {"text": english(4)} | origin("in/d.txt.gz", line=3),
    ]
    assert prepared("out") == texts()
    assert snapshot("in") == before
    assert clean("out", output="twice") == 0
    assert kept("twice") == kept()


def test_a_text_field_of_another_name_needs_no_option_afterwards(capsys):
    write("in.jsonl", [{"body": english(0), "text": "title", "content": 1, "input_ids": [1]}])
    assert clean("in.jsonl", "--text-field", "bdy") == 2
    assert "--text-field NAME" in capsys.readouterr().err and not Path("out").exists()
    assert clean("in.jsonl", "--text-field", "body") == 0
    assert "Renamed the field text to original_text" in capsys.readouterr().out
    assert [kept()[0][f"original_{name}"] for name in ("text", "content", "input_ids")] == ["title", 1, [1]]
    assert prepared("out") == [english(0)]


def test_warc_and_wet_files():
    Path("crawl").mkdir()
    article = PROSE["chinese"] + PROSE["mixed"]
    pages = [
        ("200 OK", "text/html; charset=utf-8", html(english(0)).encode()),
        ("200 OK", "text/html", html(article, '<meta charset="gb2312">').encode("gbk")),
        ("404 Not Found", "text/html", html(english(1)).encode()),
        ("200 OK", "image/png", b"\x89PNG"),
        ("200 OK", "text/html", b"<html><body></body></html>"),
    ]
    write_warc("crawl/a.warc.gz", pages)
    write_warc(
        "crawl/b.warc.wet", [(None, "text/plain", text.encode()) for text in (chinese(2), article)], "conversion"
    )
    assert clean("crawl") == 0
    assert texts() == [english(0), article, chinese(2)]
    assert kept()[1].items() >= ({"url": "http://site.test/1"} | origin("crawl/a.warc.gz", record=3)).items()
    verdicts = [tuple(record["llmtrain_removed"].values())[1:] for record in removed("extraction")]
    assert verdicts == [("not a text page", "HTTP status 404"), ("not a text page", "image/png"), ("no main text", "")]


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_warc_file_that_is_cut_anywhere_is_named_and_gives_no_partial_page(name):
    write_warc(name, [("200 OK", "text/plain", english(seed, 20).encode()) for seed in range(2)])
    whole = Path(name).read_bytes()
    last = whole.rindex(b"\x1f\x8b\x08" if name.endswith(".gz") else b"WARC/1.0")
    for end in range(last + 2, len(whole) - 4, 3):
        Path(name).write_bytes(whole[:end])
        reader = FileReader(Path(name), 0, Options().reading)
        found = [record.text for chunk in reader.chunks() for record in chunk]
        assert name in (reader.failure or ""), whole[last:end]
        assert found == [english(0, 20), english(1, 20)][: len(found)] and (found or name.endswith(".gz"))


def test_broken_input_is_named_and_loses_nothing_else(capsys):
    Path("in").mkdir()
    Path("in/a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": english(9)}).encode())[:-30])
    lines = [json.dumps({"text": english(0)}), "{oops", '{"text": null}', json.dumps({"text": english(1)})]
    Path("in/b.jsonl").write_bytes("\n".join(lines).encode() + b'\n{"text": "\xff"}')
    Path("in/c.parquet").write_bytes(b"PAR1 nonsense")
    Path("in/d.warc").write_bytes(b"nonsense\n")
    write("in/e.jsonl", [english(2)])
    for flags in ([], ["--skip-bad"]):
        assert clean("in", *flags) == 2
        error = capsys.readouterr().err
        assert all(name in error for name in ("a.jsonl.gz", "b.jsonl, line 2", "3 records", "c.parquet", "d.warc"))
        assert texts() == [english(0), english(1), english(2)]
    assert len(Path("out/.removed/broken.log").read_text().splitlines()) == 6
    assert "c.parquet" in Path("out/report.html").read_text()

    for name in ("a.jsonl.gz", "c.parquet", "d.warc"):
        Path("in", name).unlink()
    assert (clean("in"), clean("in", "--skip-bad")) == (2, 0)


def test_only_the_shards_are_read_as_training_data(capsys):
    write("in.jsonl", [english(0), english(0), "#$%& " * 50, chinese(1)])
    assert clean("in.jsonl") == 0
    capsys.readouterr()
    for name in ("out", "out/*", "out/**", "out/**/*.jsonl.gz"):
        assert prepared(name) == [english(0), chinese(1)]
    assert "Warning" not in capsys.readouterr().err
    assert main(["prepare", *map(str, Path("out").glob("[!.]*")), "--tokenizer=bytes", "--output=other"]) == 2
    Path("out/.llmtrain-clean/summary.json").unlink()
    assert main(["prepare", "out", "--tokenizer=bytes", "--output=other"]) == 2
    assert "has not finished out" in capsys.readouterr().err


def test_the_report_adds_up_and_shows_text_as_text(capsys):
    markup = f"</pre><script>alert(1)</script><img src=x> \x1b[2J write to a@b.org {english(0, 30)}"
    write("<i>.jsonl", [markup, markup, "", chinese(0)])
    assert clean("<i>.jsonl", "--mask-pii") == 0
    assert "\x1b" not in capsys.readouterr().out
    tags, shown = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda tag, _: tags.add(tag)), shown.append
    parser.feed(Path("out/report.html").read_text())
    masked = markup.replace("a@b.org", "email@example.com")
    assert not tags & {"script", "img", "i"} and masked in shown

    assert clean("<i>.jsonl", "--mask-pii", "--json") == 0
    stages, size = json.loads(capsys.readouterr().out)["stages"], len(chinese(0).encode())
    keys = ("documents_in", "documents_out", "bytes_in", "bytes_out")
    assert {name: [stage[key] for key in keys] for name, stage in stages.items()} == {
        "quality": [4, 3, 2 * len(markup) + size, 2 * len(markup) + size],
        "masking": [3, 3, 2 * len(markup) + size, 2 * len(masked) + size],
        "exact-dedup": [3, 2, 2 * len(masked) + size, len(masked) + size],
        "near-dedup": [2, 2, len(masked) + size, len(masked) + size],
    }


def test_nothing_read_is_an_error_and_nothing_left_a_warning(capsys):
    write("empty.jsonl", [])
    write("junk.jsonl", ["", "#$%& " * 50])
    assert clean("empty.jsonl") == 2
    assert clean("junk.jsonl") == 0
    assert "No document is left" in capsys.readouterr().err
    assert (kept(), len(removed())) == ([], 2)


def test_a_second_run_keeps_updates_or_refuses(capsys):
    write("in/a.jsonl", [english(0), english(0)])
    write("other.jsonl", [english(5)])
    assert clean("in") == 0
    Path("out/notes.docx").write_text("mine")
    before = snapshot("out")
    assert clean("in", "--workers", "3") == 0
    assert (clean("in", "--no-exact-dedup"), clean("other.jsonl")) == (2, 2)
    assert capsys.readouterr().err.count("--overwrite") == 2
    assert all(snapshot("out")[path] == content for path, content in before.items() if path.name != "lock")

    write("in/a.jsonl", [english(1), english(2)])
    assert clean("in") == clean("in", output="fresh") == 0
    assert written("out") == written("fresh") and not removed()
    assert clean("other.jsonl", "--overwrite") == 0
    assert texts() == [english(5)] and Path("out/notes.docx").read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "output"),
    [("in", "in"), ("in", "in/out"), ("i*", "in/out"), ("in/*", "in/out"), ("in/a.jsonl", "in"), ("in", "other")],
)
def test_an_output_among_the_inputs_or_other_files_is_refused(source, output):
    write("in/a.jsonl", [english(0)])
    write("other/b.jsonl", [english(1)])
    before = sorted(Path().rglob("*"))
    assert clean(source, "--overwrite", output=output) == 2
    assert sorted(Path().rglob("*")) == before


def test_without_the_extra_the_command_names_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "datatrove", None)
    assert clean("in.jsonl") == 2
    assert "pip install '.[clean]'" in capsys.readouterr().err


@pytest.mark.slow
def test_trace_follows_a_sample_to_its_original_line(capsys):
    lines = [english(seed // 2, 20) for seed in range(60)]
    write("raw.jsonl", lines)
    assert clean("raw.jsonl") == 0
    prepared("out")
    for path in ("out", "tokens"):
        train(f"runs/{path}", f"data.path={path}", "data.tokenizer=bytes", "train.steps=1", "eval.every=0")
        capsys.readouterr()
        assert main(["trace", f"runs/{path}", "--step=1", "--json"]) == 0
        for sample in json.loads(capsys.readouterr().out):
            source = sample["sources"][0]
            assert source["cleaned_from"]["file"] == str(Path("raw.jsonl").absolute())
            original = [*lines[source["cleaned_from"]["line"] - 1].encode()][source["offset"] :][: source["length"]]
            assert sample["tokens"][: len(original)] == original
    assert main(["trace", "runs/tokens", "--step=1"]) == 0
    assert "raw.jsonl, line " in capsys.readouterr().out

    shutil.rmtree("out")
    write("raw.jsonl", lines[::-1])
    assert clean("raw.jsonl") == main(["trace", "runs/tokens", "--step=1"]) == 0
    shown = capsys.readouterr()
    assert "cleaned from" not in shown.out and "cannot be followed back" in shown.err
