"""The simulation against the allocations of real ranks, and the estimate against the simulation."""

import gc
import json
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from llmtrain.config.compose import Composer
from llmtrain.data.batches import Batch
from llmtrain.distributed.world import init_world
from llmtrain.engine import select_backend
from llmtrain.errors import InputError
from llmtrain.models.decoder.model import Block
from llmtrain.sizing.memory import new_model
from llmtrain.sizing.simulation import simulate_rank
from tests.helpers import on_ranks

pytestmark = pytest.mark.slow

SMALL = (
    "model.vocab_size=512 model.hidden_size=128 model.num_layers=2 model.num_heads=4 model.num_kv_heads=2 "
    "data.seq_len=64 train.global_batch_size=9 train.micro_batch_size=3 train.precision=fp32"
)
LARGE = "model=llama2_70b model.num_layers=4 data.seq_len=4096 train.micro_batch_size=1 train.precision=bf16"
RECOMPUTED = "train.gradient_checkpointing=true"


def prepared(case, device, ranks):
    config = Composer().jobs(["train.compile=false", *case.split()])[0].config
    backend, model = select_backend(config, torch.device(device), ranks), new_model(config)
    return backend, model, backend.batch_layout(config.train.micro_batch_size)


def simulate_each(cases):
    """For each case, the estimate, and the simulated peak of each rank that may need the most."""
    results = []
    for case in cases:
        backend, model, layout = prepared(*case)
        ranks = [simulate_rank(backend, layout, rank) for rank in backend.ranks_to_simulate(model)]
        need = backend.estimate_memory(model, layout)
        results.append((need.total_on(backend.device) - need.overhead, [(r.rank, r.tensor_bytes) for r in ranks]))
    Path("simulated.json").write_text(json.dumps(results))


def simulated(cases):
    on_ranks(1, simulate_each, cases)
    return json.loads(Path("simulated.json").read_text())


def two_steps(backend, model, layout, world):
    engine, data, size = backend.build_engine(model, layout, world), backend.config.data, layout.micro_batch_size
    model.set_up_training(backend.run_options)
    segments = torch.arange(data.seq_len).repeat(size, 1) // 23 if data.needs_segments else None
    batch = Batch(torch.randint(512, (size, data.seq_len + 1)), torch.ones(size, data.seq_len), segments)
    for _ in range(2):
        engine.forward_backward([batch] * layout.accumulation_steps, 1.0)
        engine.update(1e-3, 1.0)


def allocator_peak(work):
    """From the profiler's records. They miss what gloo's threads free, so this suits only one process."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def tracked_peak(work):
    """From torch's own tracker, without its statistics by module, which allow only one forward pass."""
    tracker = MemTracker()
    tracker._mod_tracker = MagicMock(parents=(), is_bw=False)
    with tracker:
        work()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def measure_each(cases):
    world, peaks = init_world(), []
    for case in cases:
        work = partial(two_steps, *prepared(case, "cpu", world.size), world)
        gc.collect()  # Freeing an earlier case's tensors would count against this one.
        peaks.append(world.all_gather(tracked_peak(work) if world.size > 1 else allocator_peak(work)))
    if world.is_rank0:
        Path("measured.json").write_text(json.dumps(peaks))


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (1, ["", f"{RECOMPUTED} optimizer=muon", "lora.rank=4 train.precision=bf16"]),
        (
            2,
            [
                "",
                "parallel.shard=2",
                f"parallel.shard=2 {RECOMPUTED} optimizer=muon",
                "parallel.tensor=2",
                "parallel.context=2 data.mask_documents=true",
                "parallel.pipeline=2 train.global_batch_size=15",
                "parallel.pipeline=2 parallel.virtual_stages=2 model.num_layers=4 train.global_batch_size=18",
            ],
        ),
    ],
)
def test_simulation_is_within_a_tenth_of_real_ranks(ranks, cases):
    on_ranks(ranks, measure_each, [f"{SMALL} {case}" for case in cases])
    measured = json.loads(Path("measured.json").read_text())
    results = simulated([(f"{SMALL} {case}", "cpu", ranks) for case in cases])
    ratios = {
        (case, rank): peak / real[rank]
        for case, real, (_, peaks) in zip(cases, measured, results, strict=True)
        for rank, peak in peaks
    }
    print(*ratios.items(), sep="\n")
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1.0), abs=0.1)


def test_estimate_is_close_to_the_simulation_and_hardly_ever_lower():
    cases = {
        "parallel.shard=16": 16,
        f"parallel.shard=8 {RECOMPUTED} optimizer=muon train.global_batch_size=32": 16,
        "parallel.tensor=8": 8,
        f"parallel.tensor=2 parallel.context=16 data.seq_len=131072 data.mask_documents=true {RECOMPUTED}": 32,
        "parallel.pipeline=3 parallel.shard=2 model=telechat2_115b model.tie_embeddings=true": 6,
        "parallel.pipeline=2 parallel.virtual_stages=2 parallel.tensor=2 train.global_batch_size=64": 4,
        "parallel.shard=16 parallel.expert=4 parallel.tensor=2 model=mixtral_8x7b": 32,
        "parallel.shard=8 model=qwen3_moe_30b optimizer=muon": 8,
        "parallel.shard=16 model=qwen3_8b train.gradient_checkpointing=selective": 16,
        "parallel.shard=4 lora.rank=8 model.num_layers=2": 4,
        "parallel.pipeline=2 model=rwkv7_1b5 model.num_layers=2": 2,
        "parallel.shard=4 model=hf model.config=llama model.vocab_size=32000": 4,
    }
    results = simulated([(f"{LARGE} {case}", "cuda", ranks) for case, ranks in cases.items()])
    ratios = {case: need / max(dict(peaks).values()) for case, (need, peaks) in zip(cases, results, strict=True)}
    print(*ratios.items(), sep="\n")
    assert {case: ratio for case, ratio in ratios.items() if not 0.95 < ratio < 1.15} == {}


def simulate_code_that_reads_a_value(_):
    Block.forward = lambda _block, x, *_: x if x.sum() > 0 else -x
    backend, _, layout = prepared(f"{SMALL} parallel.pipeline=2", "cuda", 2)
    with pytest.raises(InputError, match=r"could not be simulated \(DataDependent.*Leave out --simulate"):
        simulate_rank(backend, layout, 0)


def test_code_that_depends_on_values_gets_a_clear_error():
    on_ranks(1, simulate_code_that_reads_a_value, None)
