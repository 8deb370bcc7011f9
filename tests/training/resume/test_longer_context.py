"""A resume that changes `data.seq_len` or the rotary positions, and keeps the optimizer."""

import json
import shutil
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import llmtrain
from llmtrain import InputError
from llmtrain.checkpoint.load import checkpoints_in, read_train_state
from llmtrain.cli import main
from llmtrain.config.data import DataConfig
from llmtrain.config.validation import parse_config
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.data.order import Order, Phase, Share, Split
from llmtrain.data.recutting import recut_windows
from llmtrain.data.samples import split
from llmtrain.monitor.events import read_events
from llmtrain.tokenizers import load_tokenizer
from llmtrain.tools.trace import trace
from llmtrain.training import ramp
from llmtrain.training.timeline import Timeline
from tests.data.test_order import CountingStream
from tests.helpers import (
    FAMILIES,
    TINY,
    assert_identical_runs,
    assert_same_curve,
    curve,
    metrics,
    snapshot,
    train,
    train_on_ranks,
    write_binidx,
)
from tests.inference.bases import assert_logits, publish, read_json, transformers_logits
from tests.training.recovery.test_probe import plant_a_huge_update

NEW = "checkpoint.new_data=true"
SHORT = ["data.path=text.txt", "model.num_layers=1", "train.steps=7", "eval.every=3"]
LONG = [*SHORT, "data.seq_len=80", "train.global_batch_size=3", "model.rope_theta=50000"]


@pytest.fixture(autouse=True)
def text():
    Path("text.txt").write_text(" ".join(f"ferry {number * number % 997}" for number in range(1500)))


def newest_state(run_dir):
    return read_train_state(checkpoints_in(Path(run_dir))[0][0])


@given(st.integers(400, 900), st.integers(3, 40), st.integers(3, 100), st.sampled_from([None, 0.0, 0.001, 0.1, 0.5]))
def test_the_same_tokens_are_held_out_at_any_length(size, old, new, fraction):
    def tokens(samples):
        return {token for number in range(len(samples)) for token in samples.read(number, size).tokens.tolist()}

    before = split(CountingStream(size), old, fraction)
    training, held_out = recut_windows(*before, new)
    assert tokens(held_out) == tokens(before[1])
    assert tokens(training) <= tokens(before[0]) and len(tokens(before[0]) - tokens(training)) < new
    for number in range(len(training)):
        sample = training.read(number, size)
        assert sample.weights.tolist() == (np.diff(sample.tokens) == 1).tolist() and len(sample.weights) == new


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(24, 64, 128), (128, 64, 24, 128)])
def test_the_same_examples_are_held_out_although_others_fit(lengths):
    records = [{"prompt": f"{number:03}" + "q" * (number * 7 % 89), "completion": "a" * 9} for number in range(200)]
    for name, part in (("a", records[:80]), ("b", records[80:])):
        Path("sft").mkdir(exist_ok=True)
        Path(f"sft/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in part))

    def numbers(samples):
        texts = (samples.stream.read(*span) >> 1 for row in range(len(samples)) for span in samples.spans(row))
        return {"".join(filter(str.isdigit, map(chr, ids))) for ids in texts}

    phases, trained, validated, sizes = [], set(), [], set()
    for length in lengths:
        config = DataConfig("sft", "sft", seq_len=length, template="plain", val_fraction=0.2, mask_documents=True)
        corpus = Corpus(config, CorpusFiles.find(config), load_tokenizer("bytes"), phases)
        phases.append(Phase(len(phases) + 1, 1, tuple(corpus.shares), seq_len=length))
        trained |= numbers(corpus.training[0])
        validated.append(numbers(corpus.validation[0]))
        sizes.add(len(numbers(corpus.training[0])))
    assert len(sizes) == 3 and len({phase.shares[0].source for phase in phases}) == 1
    assert all(part and part <= validated[0] for part in validated) and validated[-1] == validated[0]
    assert len(trained | validated[0]) == 200 and not trained & validated[0]


@pytest.mark.parametrize("name", ["cosine", "wsd"])
@pytest.mark.parametrize("samples", [1000, 4000], ids=["windows", "unpacked examples"])
@pytest.mark.parametrize(
    ("length", "warmup"),
    [
        ({"steps": 500}, {}),
        ({"tokens": 128_000}, {}),
        ({"epochs": 1}, {}),
        ({"steps": 500}, {"warmup_tokens": 5000}),
        ({"steps": 500, "batch_ramp": [[2, 3000]]}, {}),
    ],
    ids=str,
)
def test_the_learning_rate_does_not_jump_and_still_decays_to_the_end(length, warmup, samples, name):
    def config(seq_len, batch_size):
        scheduler = {"name": name, "decay_ratio": 0.3 if name == "wsd" else 1} | warmup
        train = length | {"global_batch_size": batch_size}
        return parse_config(
            {"data": {"seq_len": seq_len}, "train": train, "scheduler": scheduler, "optimizer": {"lr": 1}}
        )

    before = Timeline.of(config(32, 8), ramp.first_order(config(32, 8), [Share("", "", 4000, 0, 1.0)]))
    recut = Share("", "", samples, 0, 1.0, split=Split(32, "", 4000, 0))
    after = Timeline.of(config(128, 3), before.order.continued(200, 3, [recut], 128))
    rates = [after.learning_rate(step) for step in range(1, after.steps + 1)]
    assert rates[:201] == [before.learning_rate(step) for step in range(1, 202)]
    assert rates[200:] == sorted(rates[200:], reverse=True) and 0 < rates[-1] < 1e-3
    assert after.total_tokens == before.tokens_through(200) + (after.steps - 200) * 3 * 128
    if "tokens" in length:
        assert 0 <= after.total_tokens - 128_000 < 3 * 128
    if "epochs" in length:
        assert 0 <= after.order.consumed_through(after.steps)[recut.identity] - samples < 3
    if name == "wsd":
        (milestone,) = after.milestones
        assert rates[milestone - 1] == 1 > rates[milestone + 1]


def test_a_length_that_comes_back_repeats_no_sample_of_its_epoch():
    first, recut = Share("", "", 400, 0, 1.0), Share("", "", 100, 0, 1.0, split=Split(8, "", 400, 0))
    order = Order(0, [Phase(1, 1, (first,), seq_len=8)]).continued(99, 1, [recut], 32).continued(124, 1, [first], 8)
    assert [phase.shares[0].offset for phase in order.phases] == [0, 25, 200]
    assert len({order.sample(step, 0) for step in [*range(1, 100), *range(125, 325)]}) == 299


@pytest.mark.slow
@pytest.mark.parametrize("change", ["data.seq_len=64", "model.rope_theta=5"])
def test_the_change_needs_the_flag_and_an_optimizer(change):
    train("run", *SHORT, "train.steps=2")
    before = snapshot("run")
    with pytest.raises(InputError, match=f"{change.partition('=')[0]} .*{NEW}"):
        train("run", *SHORT, change)
    with pytest.raises(InputError, match="changed its context, so it needs optimizer state.*model.init_from=run"):
        train("run", *SHORT, change, NEW)
    assert snapshot("run") == before


@pytest.mark.slow
def test_an_extended_run_resumes_forks_and_repeats_exactly(capsys):
    train("whole", *SHORT, "train.stop_at=3")
    for copy in ("parts", "ranks"):
        shutil.copytree("whole", copy)
    assert main(["check", *TINY, *LONG, "run.dir=whole", NEW]) == 0
    train("fork", *LONG, "checkpoint.resume=whole", NEW, "train.stop_at=5")
    train("fork", *LONG, "checkpoint.resume=whole")
    capsys.readouterr()
    train("whole", *LONG, NEW, "checkpoint.final_optimizer=true")
    said = capsys.readouterr()
    assert (
        "data.seq_len 32 -> 80; model.rope_theta 10000.0 -> 50000.0" in said.out and "7 steps, 1,728 tokens" in said.out
    )
    assert "may have been seen" not in said.out + said.err
    assert curve("whole", "tokens") == list(accumulate([8 * 32] * 3 + [3 * 80] * 4))
    assert torch.load(next(Path("whole").glob("*-7.rank-0.opt")), weights_only=True)["step"] == 7
    assert curve("fork") == curve("whole")[3:]
    assert newest_state("whole").config["eval"]["seq_len"] == 80

    train("parts", *LONG, NEW, "train.stop_at=4")
    train("parts", *LONG)
    assert_identical_runs("parts", "whole")
    stages = [NEW, "train.stop_at=4", "parallel.context=2"], ["parallel.shard=2"]
    train_on_ranks(2, [("ranks", [*LONG, *stage]) for stage in stages])
    assert_same_curve("ranks", "whole")
    assert main(["repeat", "parts"]) == main(["inspect", "parts"]) == main(["report", "parts"]) == 0
    assert_identical_runs("parts-repeat", "whole")


@pytest.mark.slow
def test_no_step_at_either_length_reads_a_held_out_token():
    write_binidx(Path("counting"), np.array_split(np.arange(1000), 9), 1000)
    common = ["data.path=counting", "model.vocab_size=1000", "data.val_fraction=0.2", "model.num_layers=1"]
    common += ["train.steps=null", "train.epochs=3", "data.mask_documents=true"]
    train("run", *common, "data.seq_len=8", "train.global_batch_size=50", "train.stop_at=2")
    train("fork", *common, "data.seq_len=50", "checkpoint.resume=run", NEW, "train.stop_at=3")
    last = train("fork", *common, "data.seq_len=50").step
    steps = [trace(Path("fork"), step, abandoned=None, data_path=None).samples for step in range(1, last + 1)]
    assert [(len(rows), len(rows[0]["weights"])) for rows in steps] == [(50, 8)] * 2 + [(8, 50)] * 4
    held_out = split(CountingStream(1000), 8, 0.2)[1]
    validated = {token for number in range(len(held_out)) for token in held_out.read(number, 1000).tokens.tolist()}
    assert not validated & {token for rows in steps for row in rows for token in row["tokens"]}


@pytest.mark.slow
def test_a_ramp_in_tokens_ends_at_the_same_token():
    ramped = [*SHORT, "train.batch_ramp=[[1,288]]", "train.global_batch_size=2", "train.steps=10"]
    train("run", *ramped, "train.stop_at=3")
    train("run", *ramped, "data.seq_len=64", NEW)
    assert curve("run", "tokens") == [32, 64, 96, 160, 224, 288, 416, 544, 672, 800]


@pytest.mark.slow
def test_a_rollback_returns_to_the_change_and_keeps_the_new_context(monkeypatch):
    train("base", *SHORT, "train.steps=30")
    common = ["data.path=text.txt", "model.init_from=base", "train.steps=20", "divergence.patience=2"]
    train("run", *common, "train.stop_at=3", "checkpoint.every=1")
    train("run", *common, "model.rope_theta=5", NEW, "train.stop_at=4")
    assert newest_state("run").divergence["settled_at"] == 3
    train("run", *common, "model.rope_theta=7", "data.seq_len=64", NEW, "train.stop_at=5")
    plant_a_huge_update(monkeypatch, at=6)
    assert train("run", *common, "data.seq_len=64").finished
    assert read_events(Path("run"), "rollback") and read_events(Path("run"), "start")[-1]["step"] == 4
    assert llmtrain.load_model("run").config.rope_theta == 7
    assert metrics("run")[-1]["tokens"] == 8 * (4 * 32 + 16 * 64)


YARN = "model.rope_scaling=yarn model.rope_factor=4 model.context_length=64"
AS_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "start", "change", "rope"),
    [
        (None, "model.rope_theta=50 model.context_length=16", YARN, AS_YARN),
        ("qwen3", "", YARN, AS_YARN),
        ("llama", "lora.rank=2", "model.rope_theta=900", {"rope_theta": 900.0}),
        ("gemma2", "model=hf", "model.settings.rope_parameters.rope_theta=900", {"rope_theta": 900.0}),
    ],
)
def test_the_export_records_the_new_context(kind, start, change, rope):
    common = ["data.path=text.txt", "data.tokenizer=bytes", "train.steps=3", "data.seq_len=16", *start.split()]
    if kind:
        publish(kind, max_position_embeddings=16, rope_parameters={"rope_theta": 50.0})
        common.append("model.init_from=base")
    train("run", *common, "train.stop_at=1")
    with pytest.raises(InputError, match=NEW):
        train("run", *common, *change.split())
    train("run", *common, *change.split(), "data.seq_len=64", NEW, "train.stop_at=2")
    assert train("run", *common, *change.split(), "data.seq_len=64").finished
    assert main(["export", "run", "out"]) == 0
    config = read_json("out/config.json")
    assert config["max_position_embeddings"] == 64 and rope.items() <= config["rope_parameters"].items()
    assert_logits("run", transformers_logits("out"))


@pytest.mark.slow
def test_other_families_follow_the_new_length():
    def extend(name, *settings):
        common = ["data.path=text.txt", "train.steps=2", "train.global_batch_size=1", *settings]
        train(name, *common, "train.stop_at=1")
        train(name, *common, "data.seq_len=64", NEW)
        assert main(["export", name, f"{name}-out"]) == 0
        return Path(f"{name}-out")

    train("base", *SHORT, *FAMILIES["rwkv4-options"], "train.steps=1")
    for folder in (extend("rwkv", *FAMILIES["rwkv4-options"]), extend("tuned", "model.init_from=base")):
        assert torch.load(next(folder.glob("*.pth")), weights_only=True)["copy_mask"].shape == (64, 64)
    config = read_json(extend("telechat", *FAMILIES["telechat"], "model.context_length=32") / "config.json")
    assert (config["seq_length"], config["training_seqlen"]) == (64, 32)
    with pytest.raises(InputError, match="exceeds this model's 32 positions"):
        extend("gpt2", "model=hf", "model.settings.n_positions=32")
