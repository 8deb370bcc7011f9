import json
import math
from pathlib import Path

import pytest
import torch

import llmtrain
from llmtrain.data.batches import Batches
from llmtrain.data.order import shuffled
from llmtrain.engine import replicated
from llmtrain.engine.replicated import gradient_norm
from llmtrain.errors import Failure
from llmtrain.models.layers.head import Head
from tests.helpers import (
    GOLDEN,
    TIMINGS,
    assert_same_curve,
    curve,
    final_weights,
    metrics,
    random_binidx,
    run_cli,
    train,
)


def reference_loop(case, ids, steps, batch_size, seq_len):
    """transformers' model and schedule under torch's AdamW."""
    from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

    model = AutoModelForCausalLM.from_pretrained(GOLDEN / case, dtype=torch.float32)
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    others = [p for name, p in model.named_parameters() if "norm" not in name]
    groups = [{"params": others, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=1e-8)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 3, steps)
    windows = torch.from_numpy(ids).unfold(0, seq_len + 1, seq_len)
    lines = []
    for step in range(steps):
        places = (divmod(step * batch_size + row, len(windows)) for row in range(batch_size))
        batch = windows[[shuffled(index, len(windows), 0, epoch) for epoch, index in places]]
        loss = model(batch, labels=batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        lines.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": scheduler.get_last_lr()[0]})
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return lines, dict(model.named_parameters())


@pytest.mark.parametrize("case", ["llama-mha", "llama-gqa"])
def test_twenty_steps_equal_a_plain_transformers_loop(case):
    lines, weights = reference_loop(case, random_binidx("data", tokens=3000), steps=20, batch_size=8, seq_len=32)
    settings = ["data.path=data", "data.val_fraction=0", "train.steps=20", "scheduler.warmup_steps=3"]
    train("run", f"model.init_from={GOLDEN / case}", "train.micro_batch_size=3", *settings)
    assert max(line["grad_norm"] for line in lines) > 1, "clipping is part of the comparison"
    for key in ("loss", "grad_norm", "lr"):
        assert curve("run", key) == pytest.approx([line[key] for line in lines], abs=1e-4 if key != "lr" else 1e-12)
    torch.testing.assert_close(final_weights("run"), weights, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("micro_batch", [1, 3, 100])
def test_curve_does_not_depend_on_micro_batch_or_checkpointing(micro_batch, checkpointing):
    train("reference", "train.steps=20")
    train(
        "run",
        "train.steps=20",
        f"train.micro_batch_size={micro_batch}",
        f"train.gradient_checkpointing={checkpointing}",
    )
    assert_same_curve("run", "reference")


def test_gradient_checkpointing_recomputes_with_the_same_dropout():
    calls = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: calls.append(type(module).__name__)
    )
    with hook:
        train("kept", "model.hidden_dropout=0.2", "eval.every=0", "divergence.spike=0")
        blocks = calls.count("Block")
        train(
            "recomputed",
            "model.hidden_dropout=0.2",
            "eval.every=0",
            "divergence.spike=0",
            "train.gradient_checkpointing=true",
        )
    assert calls.count("Block") == 3 * blocks
    assert_same_curve("recomputed", "kept")


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_half_precision_tracks_fp32_from_fp32_masters(precision, tolerance):
    train("reference")
    train("run", f"train.precision={precision}")
    assert curve("run") != curve("reference")
    assert curve("run") == pytest.approx(curve("reference"), abs=tolerance)
    weight = final_weights("run")["lm_head.weight"]
    assert not torch.equal(weight, weight.half().float())


def test_fp16_overflow_repeats_the_step_instead_of_dropping_its_batch():
    settings = [
        f"model.init_from={GOLDEN / 'llama-mha'}",
        "data.path=data",
        "train.global_batch_size=1",
        "data.seq_len=2",
    ]
    random_binidx("data")
    train("reference", *settings)
    train("run", *settings, "train.precision=fp16")
    assert curve("run", "loss_scale")[0] < 2**16
    assert curve("run", "grad_norm") == pytest.approx(curve("reference", "grad_norm"), rel=0.05)

    train("resumed", *settings, "train.precision=fp16", "train.stop_at=5")
    train("resumed", *settings, "train.precision=fp16")
    assert curve("resumed", "loss_scale") == curve("run", "loss_scale")
    # Starting again from the default scale can end at the same one, but not with the same count of good steps.
    states = [json.loads(next(Path(run).glob("*_10/*.data.json")).read_text()) for run in ("resumed", "run")]
    assert states[0]["loss_scale"] == states[1]["loss_scale"]


@pytest.fixture
def poison(monkeypatch):
    """Makes the loss of the given training micro-batches NaN."""

    def install(passes):
        real, count = Head.forward, iter(range(1, 10**6))
        monkeypatch.setattr(
            Head,
            "forward",
            lambda *a: real(*a) * (math.nan if torch.is_grad_enabled() and next(count) in passes else 1),
        )

    return install


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("zero", ["none", "stage0", "stage1", "stage2", "stage3"])
def test_step_without_a_finite_gradient_is_skipped_and_logged_as_null(poison, zero, precision):
    poison({4})
    train("run", f"zero={zero}", f"train.precision={precision}", "train.stop_at=6")
    assert [line["step"] for line in metrics("run") if line["loss"] is None and line["grad_norm"] is None] == [4]
    assert all(weight.isfinite().all() for weight in final_weights("run").values())
    assert torch.load(next(Path("run").glob("*.opt")), weights_only=True)["step"] == 5


@pytest.mark.parametrize("setting", ["log.every=1", "log.every=50 checkpoint.every=12"])
def test_run_that_stays_non_finite_stops_with_advice(poison, setting):
    poison(range(3, 1000))
    with pytest.raises(Failure, match="diverged: steps 3 to 12"):
        train("run", "train.steps=50", "divergence.rollback=false", *setting.split())
    assert not list(Path("run").glob("job_*"))


def test_fp16_that_overflows_at_every_scale_stops_with_the_step_and_advice(monkeypatch):
    monkeypatch.setattr(replicated, "gradient_norm", lambda _: torch.tensor(torch.inf))
    with pytest.raises(Failure, match="steps 1 to 2 had no finite gradient.*in fp16, try bf16"):
        train("run", "train.precision=fp16", "divergence.patience=2", "divergence.max_rollbacks=0")
    assert [(line["grad_norm"], line["loss_scale"]) for line in metrics("run")] == [(None, 65536)] * 2


def test_step_with_nothing_to_predict_is_logged_and_harms_nothing(monkeypatch, capsys):
    real = Batches.training
    masked = lambda self, step: [b._replace(weights=b.weights * (step != 3)) for b in real(self, step)]  # noqa: E731
    monkeypatch.setattr(Batches, "training", masked)
    train("run")
    assert [loss is None for loss in curve("run")] == [step == 3 for step in range(1, 11)]
    assert "Step 3 was skipped" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in final_weights("run").values())


def test_data_with_nothing_to_predict_is_refused():
    Path("empty.jsonl").write_text('{"text": ""}\n' * 500)
    with pytest.raises(llmtrain.InputError, match="no token to predict"):
        train("run", "data.path=empty.jsonl", "data.mask_documents=true")


def test_gradient_norm_of_a_large_tensor_is_accurate():
    gradient = torch.rand(20_000, 500, generator=torch.Generator().manual_seed(0))
    assert gradient_norm([gradient]).item() == pytest.approx(gradient.double().norm().item(), rel=1e-6)


def test_validation_leaves_training_unchanged_and_is_the_loss_of_every_token():
    random_binidx("data")
    held_out = torch.from_numpy(random_binidx("val", tokens=333, seed=1))
    settings = ["data.path=data", "data.val_path=val", "model.hidden_dropout=0.1", "train.micro_batch_size=4"]
    train("without", *settings, "eval.every=0")
    train("with", *settings, "eval.every=4")
    assert curve("with") == curve("without")
    assert [line["step"] for line in metrics("with", "val_loss")] == [4, 8, 10]

    model = llmtrain.load_model("with")
    windows = [held_out[start : start + 33] for start in range(0, 332, 32)]
    total = sum(torch.nn.functional.cross_entropy(model(w[None, :-1])[0], w[1:], reduction="sum") for w in windows)
    assert curve("with", "val_loss")[-1] == pytest.approx(total.item() / 332, abs=1e-5)


@pytest.mark.parametrize(
    ("limits", "steps", "key"),
    [
        ("train.tokens=1025", 5, "train.tokens"),
        ("train.epochs=1.5", 3, "train.epochs"),
        ("train.epochs=9 train.steps=2 train.tokens=1e6", 2, "train.steps"),
    ],
)
def test_first_limit_reached_ends_the_run(limits, steps, key, capsys):
    random_binidx("data", tokens=16 * 32 + 1)
    result = train("run", "data.path=data", *limits.split())
    assert (result.step, result.finished, curve("run", "tokens")[-1]) == (steps, True, steps * 256)
    assert f"set by {key}" in capsys.readouterr().out


def test_log_has_the_documented_keys_and_always_the_last_step(capsys):
    result = train("run", "log.every=4")
    assert [line["step"] for line in metrics("run")] == [4, 8, 10]
    assert set(metrics("run")[0]) == {"step", "loss", "lr", "grad_norm", "tokens", *TIMINGS}
    assert result.loss == curve("run")[-1]
    output = capsys.readouterr().out
    assert "\r" not in output
    assert all(part in output for part in ("parameters", "epochs", "tokens/s", str(result.checkpoint)))


def test_initial_weights_follow_the_seed_and_the_name_and_leave_the_callers_generator_alone():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    for name, extra in (("a", "run.seed=0"), ("deeper", "model.intermediate_size=48"), ("b", "run.seed=1")):
        train(name, "optimizer.lr=0", "train.steps=1", extra)
    first, deeper, other = (final_weights(name)["lm_head.weight"] for name in ("a", "deeper", "b"))
    assert torch.equal(first, deeper)
    assert not torch.equal(first, other)
    assert first.std().item() == pytest.approx(0.02, rel=0.05)
    assert torch.equal(torch.get_rng_state(), before)


def test_vocabulary_comes_from_a_full_scan_of_the_data():
    from tests.helpers import write_binidx

    write_binidx(Path("data"), [[1] * 3000, [4321], [2] * 3000], 5000)
    checkpoint = train("run", "data.path=data", "train.steps=1").checkpoint
    assert json.loads((checkpoint / "config.json").read_text())["vocab_size"] == 4322
    assert (checkpoint / "vocabs.txt").read_text().splitlines()[-1] == '"4321"'
    assert not (checkpoint / "tokenizer").exists()


@pytest.mark.slow
def test_compiled_run_gives_the_same_curve_resumes_exactly_and_never_recompiles():
    settings = ["train.compile=true", "train.micro_batch_size=3", "eval.every=3"]
    train("eager", *settings, "train.compile=false")
    torch._dynamo.utils.counters.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        train("whole", *settings)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # The compiler's trial, and all the blocks.
        train("parts", *settings, "train.stop_at=4")
        train("parts", *settings, "train.compile=auto")
    assert_same_curve("whole", "eager")
    assert curve("parts") == curve("whole")


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on_uncompiled(tmp_path):
    broken = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    result = run_cli("+debug=tiny", "train.compile=true", env=broken)
    assert result.returncode == 0, result.stderr
    assert "runs uncompiled" in result.stderr
