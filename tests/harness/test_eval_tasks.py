"""`llmtrain eval --tasks`, against lm-eval's own model class on the export."""

import json
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain.cli import main
from llmtrain.harness.requests import Request, as_answers, new_totals, request_batches
from llmtrain.inference.generation import Sampling, generate_batch, generate_ids
from tests.chat_tokenizers import chat_tokenizer
from tests.harness.local_tasks import ALL, write_task, write_tasks
from tests.helpers import FAMILIES, GOLDEN, hub_folder, random_binidx, train


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


def scored(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def by_lm_eval(folder, tasks, **options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    model = HFLM(folder, device="cpu", dtype="float32")
    results = simple_evaluate(model, tasks=ALL.split(","), task_manager=manager, **options)["results"]
    return {
        task: {key[:-5]: None if value == "N/A" else value for key, value in metrics.items() if key.endswith(",none")}
        for task, metrics in results.items()
    }


def assert_same_scores(ours, theirs):
    assert ours.keys() == theirs.keys()
    for task, metrics in theirs.items():
        assert ours[task].keys() == metrics.keys()
        for name, value in metrics.items():
            tolerance = 0 if name.startswith(("acc", "checksum")) else 1e-4
            assert ours[task][name] == value or abs(ours[task][name] - value) <= tolerance, (task, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tokenizer", "options"),
    [
        ("qwen3", None, {"num_fewshot": 2, "limit": 7}),
        ("telechat", "byte-level", {}),
        ("mixture", "sentencepiece", {"num_fewshot": 1}),
        ("hf", None, {}),
    ],
)
def test_scores_equal_those_of_lm_eval_on_the_export(family, tokenizer, options, tasks, capsys, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, and takes seconds.
    own = [] if family == "hf" else ["model.context_length=64"]  # Shorter than some prompts and texts.
    if tokenizer:
        Path("text.txt").write_text(Path(tasks, "text.jsonl").read_text() * 9)
        own += [
            f"data.tokenizer={chat_tokenizer('tokenizer', tokenizer)}",
            "data.path=text.txt",
            f"data.start_token={tokenizer == 'sentencepiece'}",
        ]
    train("run", *FAMILIES[family], *own, "train.steps=30", "eval.every=0")
    assert main(["export", "run", "out", *(["--format=llama"] if family == "telechat" else [])]) == 0
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    ours = scored(capsys, "run", "--tasks", ALL, "--task-dir", tasks, "--device=cpu,cpu", *flags)
    assert_same_scores(ours["tasks"], by_lm_eval("out", tasks, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_scores_and_tokens_equal_those_of_each_sequence_alone(family, bases):
    model, generator = llmtrain.load_model(bases[family]), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    prompts = [torch.randint(257, (length,), generator=generator).tolist() for length in (20, 18, 17, 3, 1)]
    alone = [list(generate_ids(model, prompt, 5, 0, 0)) for prompt in prompts]
    steps = list(generate_batch(model, prompts, 5, Sampling(), 0))
    assert [[step[row] for step in steps if row in step] for row in range(len(prompts))] == alone

    requests = [Request((*prompt, *new), 5) for prompt, new in zip(prompts, alone, strict=True)]
    requests += [Request((*tokens[:-1], 256 - tokens[-1] or 1), 2) for tokens, _ in requests]
    totals, batches = new_totals(requests), request_batches(requests, 60)
    assert [len(batch.rows) for batch in batches] == [2, 1, 1, 1]
    with torch.no_grad():
        for batch in batches:
            batch.add_up(model.score(*batch.tensors()), totals)
        for number, ((tokens, count), answer) in enumerate(zip(requests, as_answers(totals), strict=True)):
            log_probs = model(torch.tensor([tokens[:-1]]))[0, -count:].log_softmax(-1)
            expected = log_probs[range(count), tokens[-count:]].sum().item()
            assert answer == (pytest.approx(expected, abs=1e-4), number < len(prompts))


@pytest.mark.slow
def test_a_real_models_log_likelihoods_equal_those_of_lm_eval(capsys):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    folder, pair = hub_folder("HuggingFaceTB/SmolLM2-135M"), ("The ferry leaves", " at nine, and" + " it is late," * 9)
    task = {"output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": "a", "target_delimiter": ""}
    write_task(
        "tasks",
        "one",
        [{"q": pair[0], "a": pair[1]}] * 2,
        **task,
        metric_list=[{"metric": "acc"}, {"metric": "perplexity", "aggregation": "mean"}],
    )
    ours = scored(capsys, folder, "--tasks=one", "--task-dir=tasks")["tasks"]["one"]["perplexity"]
    theirs = HFLM(str(folder), device="cpu", dtype="float32").loglikelihood([Instance("loglikelihood", {}, pair, 0)])
    assert ours == pytest.approx(theirs[0][0], abs=1e-4)


def test_padding_never_changes_a_rope_that_follows_the_length():
    model = llmtrain.load_model(
        train("run", *FAMILIES["telechat"], "model.context_length=16", "train.steps=1").checkpoint
    )
    requests = [Request(tuple(range(length + 1)), 1) for length in (20, 19, 17, 16, 15)]
    assert [batch.rows for batch in request_batches(requests, 99, None, model.padding_limit())] == [
        [[0]],
        [[1]],
        [[2]],
        [[3], [4]],
    ]


def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    for top_k, top_p in ((3, 1.0), (0, 0.7), (6, 0.6)):
        kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits))[0].isfinite()
        chosen = Sampling(1.0, top_k, top_p).choose(logits.repeat(500, 1), torch.Generator().manual_seed(0))
        assert chosen.unique().tolist() == kept.nonzero()[:, 0].tolist()


@pytest.mark.slow
def test_several_models_give_one_table_and_a_lora_scores_like_its_export(bases, tasks, capsys):
    train("lora", f"model.init_from={bases['rwkv7']}", "lora.rank=2")
    assert main(["export", "lora", "merged.pth"]) == 0
    Path(tasks, "both.yaml").write_text("group: both\ntask: [choice, letter]\naggregate_metric_list: [{metric: acc}]")
    arguments = ["lora", "merged.pth", bases["rwkv7"], "--tokenizer=bytes", "--tasks=both,cloze", "--task-dir", tasks]
    lora, merged, base = (model["tasks"] for model in scored(capsys, *arguments)["models"])
    assert lora == merged != base
    assert lora["both"]["acc"] == pytest.approx((lora["choice"]["acc"] + lora["letter"]["acc"]) / 2)
    assert main(["eval", *map(str, arguments), "--data", f"{tasks}/text.jsonl"]) == 0
    on_data, on_tasks = capsys.readouterr().out.split("\n\n")
    assert on_data.startswith("Model")
    assert on_tasks.split()[:4] == ["Task", "Metric", "lora", "merged.pth"]
    assert f"{base['cloze']['likelihood']:.4f} ± {base['cloze']['likelihood_stderr']:.4f}" in on_tasks


@pytest.mark.slow
def test_what_cannot_be_scored_exits_2_with_the_cause(bases, capsys, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    write_tasks()
    asked = {"output_type": "generate_until", "doc_to_text": "a", "doc_to_target": "a"}
    write_task("tasks", "runs_code", [{"a": "b"}], **asked, unsafe_code=True)
    write_task("tasks", "beams", [{"a": "b"}], **asked, generation_kwargs={"num_beams": 4})
    write_task("tasks", "remote", [], **asked, dataset_path="some/dataset", dataset_kwargs=None)
    write_task("tasks", "misfit", [{"a": "b"}], **asked | {"doc_to_text": "{{question}}"})
    Path("tasks/with_code.yaml").write_text("group: with_code\ntask: [choice, {task: runs_code}]")
    Path("tasks/misspelt.yaml").write_text("group: misspelt\ntask: [choice, leter]")
    Path("tasks/changed.yaml").write_text("group: changed\ntask: [{task: choice, num_fewshot: 1}]")
    Path("tasks/._choice.yaml").write_bytes(b"\0\5\x16\7")
    Path("tasks/notes.yaml").write_text("- not a task")
    Path("script").mkdir()
    Path("script/script.py").touch()
    write_task("tasks", "scripted", [], **asked, dataset_path="script", dataset_kwargs=None)
    Path("broken").mkdir()
    Path("broken/a.yaml").write_text("task: [a")
    for flags, cause in {
        "--tasks=helaswag": "notes.yaml",
        "--tasks=changed --tasks=choice": "choice is named twice",
        "--tasks=scripted": "scripts are no longer supported",
        "--tasks=choice --num-fewshot=50": "fewer few-shot examples",
        "--tasks=with_code": "with --allow-code-execution",
        "--tasks=beams": "sets num_beams",
        "--tasks=remote": "Cannot load the task remote: Couldn't reach 'some/dataset'",
        "--tasks=misfit": "'question' is undefined",
        "--tasks=choice --seq-len=4": "Raise --seq-len",
        "--tasks=choice --task-dir=broken": "broken/a.yaml",
        "--tasks=choice --task-dir=absent": "--task-dir absent is not a folder",
        "--tasks=choice --text-field=a": "--text-field has no effect without --data",
        "": "Name benchmarks with --tasks",
    }.items():
        assert main(["eval", str(bases["llama"]), "--task-dir=tasks", *flags.split()]) == 2
        assert cause in capsys.readouterr().err
    Path("tasks/notes.yaml").unlink()
    assert main(["eval", str(bases["llama"]), "--task-dir=tasks", "--tasks=hellaswag,misspelt"]) == 2
    assert "no task leter, and no *.yaml file in tasks defines it. Did you mean letter?" in capsys.readouterr().err
    assert main(["eval", str(GOLDEN / "llama-mha"), "--tasks=choice", "--task-dir=tasks"]) == 2
    assert "has no tokenizer" in capsys.readouterr().err
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    assert scored(capsys, bases["llama"], "--tasks=runs_code", "--task-dir=tasks", "--allow-code-execution")["tasks"]

    random_binidx("data")
    for overrides, cause in {
        "eval.tasks=remote": "Couldn't reach 'some/dataset'",
        "eval.tasks=[choice,writing]": "writing, which generates text",
        "eval.tasks=runs_code": "executes code",
        "eval.tasks=choice data.path=data": "needs a tokenizer",
        "eval.tasks=choice data.seq_len=4": "Raise data.seq_len",
        "eval.tasks=choice eval.every=0": "eval.every=0",
        "": "no effect without eval.tasks",
    }.items():
        with pytest.raises(llmtrain.InputError, match=cause):
            train("run", "eval.task_dir=tasks", *overrides.split())
        assert not Path("run/metrics.jsonl").exists()
