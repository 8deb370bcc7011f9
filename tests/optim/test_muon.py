import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import llmtrain
from llmtrain.data.batches import Batches
from llmtrain.distributed.sharding import Sharding
from llmtrain.distributed.world import init_world
from llmtrain.optim import muon
from llmtrain.optim.optimizer import split_group
from tests.helpers import (
    FAMILIES,
    assert_same_curve,
    curve,
    final_weights,
    on_ranks,
    train,
    train_on_ranks,
)

pytestmark = pytest.mark.slow

# No size divides by the ranks, and the gradient is clipped.
MUON = [
    *("optimizer=muon", "model.hidden_size=44", "model.intermediate_size=61", "train.grad_clip=0.5", "train.steps=8"),
    *("scheduler=constant", "optimizer.lr=0.01", "train.global_batch_size=7", "train.micro_batch_size=2"),
]


@pytest.mark.parametrize(("iterates_in_bf16", "tolerance"), [(True, 1e-3), (False, 5e-3)])
def test_it_equals_torchs_muon_with_adamw_for_the_rest(monkeypatch, iterates_in_bf16, tolerance):
    model = llmtrain.load_model(train("start", *MUON, "optimizer.lr=0", "train.steps=1").checkpoint)
    batches, real = {}, Batches.training
    monkeypatch.setattr(Batches, "training", lambda self, step: batches.setdefault(step, real(self, step)))
    monkeypatch.setattr(muon, "is_native_dtype", lambda *_: iterates_in_bf16)
    train("run", *MUON, "train.micro_batch_size=7")

    named = dict(model.named_parameters())
    hidden = [weight for name, weight in named.items() if name.endswith("proj.weight")]
    outer = [named["lm_head.weight"], named["model.embed_tokens.weight"]]
    rest = [{"params": outer}, {"params": [w for w in named.values() if w.ndim == 1], "weight_decay": 0}]
    optimizers = (
        torch.optim.Muon(hidden, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
    )
    losses = []
    for (batch,) in batches.values():
        loss = F.cross_entropy(model(batch.tokens[:, :-1]).flatten(0, 1), batch.tokens[:, 1:].flatten())
        model.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    assert curve("run") == pytest.approx(losses, abs=tolerance)


def test_every_stage_on_two_ranks_gives_that_curve_and_resumes_bit_for_bit():
    layouts = {zero: [f"zero={zero}"] for zero in ("none", "stage1", "stage2", "stage3")}
    layouts |= {f"{zero}-bf16": [f"zero={zero}", "train.precision=bf16"] for zero in ("stage1", "stage3_offload")}
    runs = []
    for name, layout in layouts.items():
        runs += [
            (name, [*MUON, *layout, "checkpoint.every=5"]),
            (f"{name}-on", [*MUON, *layout, f"checkpoint.resume={name}"]),
        ]
    train_on_ranks(2, runs)
    train("one", *MUON)
    for name in layouts:
        assert curve(name) == pytest.approx(curve("one"), abs=2e-2 if "bf16" in name else 5e-3), name
        torch.testing.assert_close(final_weights(f"{name}-on"), final_weights(name), rtol=0, atol=0)
    train("moved", *MUON, "checkpoint.resume=stage3")
    assert curve("moved") == pytest.approx(curve("one")[5:], abs=5e-3)


@pytest.mark.parametrize("family", ["telechat", "rwkv7", "hf"])
def test_it_takes_only_the_layers_own_matrices(family):
    train("run", *FAMILIES[family], "optimizer=muon", "train.stop_at=1")
    state = torch.load(next(Path("run").glob("*.opt")), weights_only=True)["state"]
    for name, slots in state.items():
        is_hidden = name.endswith(".weight") and next(iter(slots.values())).ndim == 2 and re.search(r"\.\d+\.", name)
        assert list(slots) == (["momentum_buffer"] if is_hidden else ["exp_avg", "exp_avg_sq"]), name


def test_skipped_step_leaves_weights_and_momentum_alone(monkeypatch):
    real = Batches.training
    train("run", *MUON, "train.stop_at=3")
    before = [
        torch.load(file, weights_only=True)
        for pattern in ("*/*-3.pt", "*-3.*opt")
        for file in Path("run").glob(pattern)
    ]
    monkeypatch.setattr(Batches, "training", lambda *a: [b._replace(weights=b.weights * torch.nan) for b in real(*a)])
    train("run", *MUON, "train.stop_at=4")
    after = [
        torch.load(file, weights_only=True)
        for pattern in ("*/*-4.pt", "*-4.*opt")
        for file in Path("run").glob(pattern)
    ]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def train_and_record_work(runs):
    """In fp32, since bf16 iterations amplify the rounding differences between layouts."""
    work = {}
    muon.is_native_dtype = lambda *_: False
    for run, overrides in runs.items():
        work[run], gather = [], Sharding.gather

        def recording_gather(sharding, turn, *arguments, turns=work[run], gather=gather):
            matrix = gather(sharding, turn, *arguments)
            if any(piece and piece.slot == "update" for piece in turn):
                turns.append(0 if matrix is None else matrix.numel() * min(matrix.shape))
            return matrix

        with mock.patch.object(Sharding, "gather", recording_gather):
            train(run, *overrides)
    world = init_world()
    Path(f"work-{world.size}-{world.rank}.json").write_text(json.dumps(work))


def test_the_ranks_share_its_work_evenly_and_give_the_one_process_curve():
    settings = [
        *MUON,
        "model.num_layers=4",
        "model.hidden_size=48",
        "model.num_heads=4",
        "train.steps=3",
        "eval.every=0",
    ]
    layouts = ["zero=none", "zero=stage2", "zero=stage3", "parallel.shard=4", "parallel.shard=2 parallel.tensor=2"]
    layouts += ["parallel.pipeline=2 parallel.context=2", "parallel.pipeline=2 parallel.virtual_stages=2"]
    runs = {str(number): [*settings, *layout.split()] for number, layout in enumerate(layouts)}
    on_ranks(4, train_and_record_work, runs)
    on_ranks(1, train_and_record_work, {"one": settings})
    serial = sum(json.loads(Path("work-1-0.json").read_text())["one"])
    by_rank = [json.loads(Path(f"work-4-{rank}.json").read_text()) for rank in range(4)]
    for run, layout in zip(runs, layouts, strict=True):
        turns = list(zip(*(work[run] for work in by_rank), strict=True))
        assert sum(map(sum, turns)) == serial, "each matrix is orthogonalised once"
        assert sum(map(max, turns)) <= 1.05 * serial / 4, f"{layout}: a turn takes as long as its slowest rank"
        assert_same_curve(run, "one")


def test_zeros_groups_give_every_rank_a_matrix_of_similar_cost():
    shapes = dict(enumerate([(8, 8), (32, 8)] * 4))
    groups = split_group({"params": list(shapes), "orthogonal": True}, shapes, world_size=4, max_elements=1)
    assert [[shapes[member] for member in group["params"]] for group in groups] == [[(32, 8)] * 4, [(8, 8)] * 4]
    groups = split_group({"params": list(shapes), "orthogonal": False}, shapes, world_size=4, max_elements=300)
    assert [group["params"] for group in groups] == [[0, 1], [2, 3], [4, 5], [6, 7]]
