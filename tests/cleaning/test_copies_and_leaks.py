import json
import random
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from llmtrain.data.sources import embedded
from scripts.cleaning.planting import near_copy
from tests.cleaning.corpora import PROSE, chinese, clean, edited, english, kept, removed, texts, write

pytestmark = pytest.mark.usefixtures("in_process")


def test_planted_copies_and_leaks_go_across_files_and_tasks_and_nothing_else(monkeypatch):
    monkeypatch.setattr("llmtrain.cleaning.run._task_bytes", lambda total: total // 4)
    code = [text[:3000] for text in embedded.documents() if len(text) > 9000][:50]
    distinct = [*map(english, range(80)), *map(chinese, range(80)), *code, english(-1, 20) + chinese(-1, 50)]
    exact, near = distinct[::3], [edited(text) for text in distinct]
    questions = [english(1000, 40), chinese(1000, 60)]
    passages = [" ".join(questions[0].split()[9:22]), questions[1][20:34]]  # 13 words, and 13 characters with a stop.
    leaks = [f"{english(2000 + number)} {passage} {chinese(2000 + number)}" for number, passage in enumerate(passages)]
    misses = [f"{english(3000)} {passages[0].rpartition(' ')[0]} zzz", f"{passages[1][:-1]} zzz {chinese(3000)}"]
    write("in/a.jsonl", distinct + misses)
    write("in/b.jsonl", random.Random(0).sample(exact + near + leaks, len(exact + near + leaks)))
    write("benchmark.jsonl", [{"question": text} for text in questions])

    assert clean("in", "--against", "benchmark.jsonl") == 0
    result = texts()
    assert result[: len(distinct + misses)] == distinct + misses
    assert set(result[len(distinct + misses) :]) <= set(near) and len(result) - len(distinct + misses) <= 0.02 * len(
        near
    )
    assert sorted(record["text"] for record in removed("exact-dedup")) == sorted(exact)
    assert sorted(record["text"] for record in removed("decontamination")) == sorted(leaks)
    for record in removed("near-dedup"):
        line = near.index(record["text"]) + 1
        assert record["llmtrain_removed"]["detail"].endswith(f"{Path('in/a.jsonl').absolute()}, line {line}")


def test_documents_that_only_look_alike_stay():
    choose, licence, book = random.Random(0).choices, english(0, 200), english(1, 2000)
    documents = [
        *(f"Order {number} was shipped to warehouse 7 on Monday, and has been paid for." for number in range(60)),
        *("a + b", "a - b", "第一章", "第二章", "1.5", "15"),
        *("\n".join(f"sensor,{value},ok" for value in choose(range(10**5), k=40)) for _ in range(20)),
        *(",".join(choose("01", k=3000)) for _ in range(10)),
        *(" ".join(choose(["yes", "no", "maybe"], k=3000)) for _ in range(10)),
        *(licence + english(seed, 100) for seed in range(10, 30)),
    ]
    windows = [book[start : start + 2000] for start in range(0, len(book) - 2000, 100)]  # Each is like the one before.
    write("in.jsonl", documents + windows)
    assert clean("in.jsonl", "--filters", "none") == 0
    assert texts()[: len(documents)] == documents
    starts = [book.index(text) for text in texts()[len(documents) :]]
    assert len(starts) < len(windows) / 2 and max(b - a for a, b in pairwise(starts)) <= 1000


@pytest.mark.parametrize(
    ("flags", "left"),
    [([], 2), (["--no-exact-dedup"], 2), (["--no-near-dedup"], 4), (["--no-exact-dedup", "--no-near-dedup"], 6)],
)
def test_each_kind_of_deduplication_can_be_turned_off(flags, left):
    write("in.jsonl", [english(0), "Hi there", english(0), "Hi there", edited(english(0)), "hi  there\n"])
    assert clean("in.jsonl", *flags) == 0
    assert len(texts()) == left and texts()[:2] == [english(0), "Hi there"]


def test_versions_that_come_before_their_source_still_leave_one_copy():
    rng, sources = random.Random(0), [make(seed) for seed in range(25) for make in (english, chinese)]
    versions = [near_copy(text, rng) for text in sources for _ in range(3)]
    write("in.jsonl", versions + sources)
    assert clean("in.jsonl") == 0
    lines = [record["llmtrain_origin"]["line"] for record in kept()]
    assert set(lines) >= set(range(1, len(versions), 3)) and len(lines) - len(sources) <= 0.02 * len(versions)
    assert {int(record["llmtrain_removed"]["detail"].split()[-1]) for record in removed()} <= set(lines)


def test_a_clean_near_copy_of_a_leak_stays():
    write("benchmark.jsonl", [PROSE["english"]])
    write("in.jsonl", [f"{english(0, 2000)} {PROSE['english']}", english(0, 2000)])
    assert clean("in.jsonl", "--against", "benchmark.jsonl") == 0
    assert texts() == [english(0, 2000)]


def test_leaks_are_found_in_any_language_field_format_and_spelling():
    question = "Which of these isn't a well-known way to cross the strait in winter"
    choices = ["by ferry", "on foot", "by air"]
    write("b/languages.jsonl", [{"id": 1, "turns": [{"content": text}]} for text in PROSE.values()])
    Path("b/one.json").write_text(json.dumps({"c": [{"text": one} for one in choices], "id": "x7", "q": question}))
    parquet.write_table(pa.table({"n": [1], "steps": [[english(1, 10), english(2, 10)]]}), "b/test.parquet")
    Path("b/no_header.csv").write_text(f"{english(3, 20)},A\n{english(4, 20)},B\n")
    Path("b/plain.txt").write_text(english(5, 20).replace(" ", "\n"))
    leaks = [
        *PROSE.values(),
        PROSE["english"].upper().replace(" ", "\n").replace(",", " --"),
        PROSE["chinese"][:18].replace("，", ",\n"),
        PROSE["russian"].upper(),
        "".join(chr(ord(letter) + 0xFEE0) if letter.isalpha() else letter for letter in PROSE["english"]),
        *(f"{question}? {choices[0]}".replace("'", mark) for mark in ("’", "", " ")),
        f"{question} {choices[0]}".replace("-", ""),
        f"{english(1, 10)}\n{english(2, 10)}",
        f"{' '.join(question.split()[4:])} {' '.join(choices)}",
        *(english(seed, 20) for seed in (3, 4, 5)),
    ]
    fragments = [PROSE["japanese"][12:30], PROSE["thai"][:24], PROSE["chinese"][:12]]  # Each is only a few words.
    write("in.jsonl", [f"{english(100 + number, 20)} {text} qq" for number, text in enumerate(leaks + fragments)])
    assert clean("in.jsonl", "--against", "b") == 0
    assert [record["llmtrain_origin"]["line"] - len(leaks) for record in kept()] == [1, 2, 3]
    verdict = removed()[1]["llmtrain_removed"]
    assert verdict["reason"] == "shares 13 words with b/languages.jsonl" and "line 2 " in verdict["detail"]


def test_the_encoding_of_the_corpus_is_not_that_of_the_benchmark(capsys):
    write("benchmark.jsonl", [PROSE["chinese"]])
    Path("in.txt").write_text(f"{PROSE['chinese']}\n{PROSE['mixed']}", "gb18030")
    assert clean("in.txt", "--encoding=gb18030", "--text-split=lines", "--against", "benchmark.jsonl") == 0
    assert texts() == [PROSE["mixed"]]
    assert clean("benchmark.jsonl", "--against", "in.txt", output="other") == 2
    assert capsys.readouterr().err.endswith("in.txt, line 1: the bytes are not utf-8. Save it as UTF-8.\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"q": "Too short."}\n', "no record of 13 words"), ('{"q": "a"}\n{"q": oops}\n', "benchmark.jsonl, line 2")],
)
def test_a_benchmark_that_would_check_nothing_is_refused(content, message, capsys):
    write("in.jsonl", [english(0)])
    Path("benchmark.jsonl").write_text(content)
    assert clean("in.jsonl", "--against", "benchmark.jsonl") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
