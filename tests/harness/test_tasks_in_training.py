"""`eval.tasks`: the same scores under every engine, and the same curve as without them."""

import json
from pathlib import Path

import pytest

from llmtrain.cli import main
from tests.harness.local_tasks import LIKELIHOOD, write_tasks
from tests.helpers import FAMILIES, history, metrics, train, train_on_ranks

pytestmark = pytest.mark.slow

RUN = ["train.steps=4", "eval.every=2", "data.seq_len=47", "train.micro_batch_size=2"]
TASKS = [f"eval.tasks=[{LIKELIHOOD}]", "eval.task_dir=tasks", "eval.limit=5"]


def scores(run):
    return metrics(run, "tasks/choice/acc")


def test_scores_are_those_of_the_checkpoint_and_reach_the_report_without_changing_the_curve(capsys):
    write_tasks()
    settings = [*RUN, "model.hidden_dropout=0.1"]
    train("plain", *settings)
    for stop in (3, "null"):
        train("run", *settings, *TASKS, "eval.num_fewshot=1", f"train.stop_at={stop}")
    assert [line for line in history("run") if line not in scores("run")] == history("plain")
    assert [line["step"] for line in scores("run")] == [2, 4]
    capsys.readouterr()
    flags = "--task-dir=tasks --limit=5 --num-fewshot=1 --seq-len=47 --json"
    assert main(["eval", "run", f"--tasks={LIKELIHOOD}", *flags.split()]) == 0
    tasks = json.loads(capsys.readouterr().out)["tasks"]
    expected = {f"tasks/{task}/{name}": value for task in tasks for name, value in tasks[task].items()}
    expected = {key: value for key, value in expected.items() if not key.endswith("_stderr")}
    assert scores("run")[-1] == pytest.approx({"step": 4} | expected, rel=1e-6)
    assert main(["report", "run"]) == 0
    assert "<h2>choice: acc_norm</h2><svg" in Path("run/report.html").read_text()


def test_every_engine_gives_the_scores_and_the_curve_of_one_process():
    write_tasks()
    cases = [
        ("llama", "zero=none"),
        ("llama", "zero=stage1"),
        ("hf", "zero=stage3"),
        ("mixture", "zero=stage3"),
        ("qwen3", "parallel.tensor=2 parallel.context=2"),
        ("llama", "parallel.pipeline=2 parallel.tensor=2"),
        ("mixture", "parallel.shard=4 parallel.expert=2"),
        ("rwkv7", "parallel.pipeline=2 parallel.shard=2 parallel.virtual_stages=2"),
    ]
    deep = [*RUN, "model.num_layers=4"]
    settings = {family: [*FAMILIES[family], *deep, *TASKS] for family, _ in cases}
    settings["qwen3"] += ["model.num_heads=4", "model.num_kv_heads=2"]
    train_on_ranks(4, [(f"run{n}", settings[family] + layout.split()) for n, (family, layout) in enumerate(cases)])
    for family in settings:
        train(family, *settings[family])
    for number, (family, layout) in enumerate(cases):
        assert len(scores(family)) == 2
        for ours, reference in zip(history(f"run{number}"), history(family), strict=True):
            assert ours == pytest.approx(reference, rel=1e-4), layout


def test_a_pipeline_refuses_prompts_whose_scores_its_padding_would_change():
    write_tasks()
    settings = [*FAMILIES["telechat"], *RUN, *TASKS, "model.context_length=16", "parallel.pipeline=2"]
    with pytest.raises(AssertionError, match="prompts of over 16 tokens"):
        train_on_ranks(2, [("run", settings)])
    assert not Path("run/metrics.jsonl").exists()
