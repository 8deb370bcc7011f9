"""On real ranks: what reaches the optimizer is the fp32 mean of their gradients, and no group gives up on a save."""

import json
import zlib
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from importlib import import_module
from itertools import count, product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from llmtrain.checkpoint.load import load_weights
from llmtrain.checkpoint.state import WEIGHT
from llmtrain.config.compose import Composer
from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.world import init_world
from llmtrain.engine import select_backend
from llmtrain.engine.deepspeed import engine as deepspeed_engine
from llmtrain.models import build_model
from llmtrain.models.lora import add_adapters
from llmtrain.optim import muon
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.rank_info import RankInfo
from tests.forking import forked
from tests.helpers import TINY, free_port, wait_for

pytestmark = pytest.mark.slow

RANKS = 3  # Dividing by a power of two would be exact in any type.
ZERO = Composer().groups()["zero"]
OPTION = "zero.deepspeed.zero_optimization"
# The embedding is larger than a bucket, and takes a path of its own. A beta of 1/2 keeps the gradient's every bit.
SETTINGS = [
    *("model.vocab_size=257", "model.hidden_size=44", "model.intermediate_size=61", "model.num_layers=1"),
    *("train.precision=bf16", "train.grad_clip=0", "optimizer.betas=[0.5,0.5]", "optimizer.weight_decay=0"),
    *("train.micro_batch_size=1", f"train.global_batch_size={RANKS}"),
]
SMALL_BUCKETS, ACCUMULATED = f"{OPTION}.reduce_bucket_size=5000", f"train.global_batch_size={2 * RANKS}"
VARIANTS = [[], [ACCUMULATED], ["train.precision=fp16"], ["train.precision=fp16", ACCUMULATED], ["lora.rank=2"]]
EXACT = [
    *([f"zero={name}", *variant] + [SMALL_BUCKETS] * (name != "none") for name, variant in product(ZERO, VARIANTS)),
    *([f"zero=stage{stage}", f"{OPTION}.reduce_scatter=false"] for stage in (2, 3)),
    *([f"zero=stage{stage}", f"{OPTION}.contiguous_gradients=false"] for stage in (2, 3)),
    ["zero=stage2", f"{OPTION}.use_multi_rank_bucket_allreduce=false"],
    ["zero=stage1", "zero.offload_optimizer=true"],
]
CHEAP = [[f"zero=stage{stage}", "zero.deepspeed.communication_data_type=bf16"] for stage in range(4)]
MUON = [[f"zero={name}", "optimizer.name=muon", "optimizer.momentum=0.5"] for name in ZERO]


def planted(name, shape, rank, micro_batch):
    """Exact in bf16 and in fp16, from fp16's smallest number to nearly its largest. Their sums are exact in neither."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    exponents = torch.randint(-24, 9, shape, generator=generator)
    digits = torch.randint(1, 256, (RANKS, 2, *shape), generator=generator)
    return digits[rank, micro_batch] * 2.0**exponents


def errors_of_one_step(overrides, world):
    """The largest relative error of what the optimizer got, and of Muon's whole matrices, against fp64 arithmetic."""
    config = Composer().jobs([*TINY, *SETTINGS, *overrides])[0].config
    layout, model = BatchLayout.of(config.train.global_batch_size, RANKS, 1), build_model(config.model)
    if config.lora.rank:
        add_adapters(model, config.lora)
    with closing(select_backend(config, world.device, RANKS).build_engine(model, layout, world)) as engine:
        trained = {name: tuple(spec.shape) for name, spec in engine.specs.items() if spec.trains}
        load_weights(
            {name: LazyTensor.zeros(spec.shape, torch.float32) for name, spec in engine.specs.items()}, engine, world
        )

        def read(name, slot):
            return engine.sharding.gather([engine.sharding.whole(name, slot)] * RANKS, engine.buffer)

        for name, shape in trained.items():
            gradients = map(partial(planted, name, shape, world.rank), count())
            model.parameters_by_name()[name].register_hook(lambda real, fake=gradients: next(fake).to(real.dtype))
        batch = Batch(torch.zeros(1, 5, dtype=torch.int64), torch.ones(1, 4))
        engine.forward_backward([batch] * layout.accumulation_steps, 1.0)
        assert engine.update(1.0, 1.0).isfinite(), overrides

        errors = []
        for name, shape in trained.items():
            parts = [planted(name, shape, *which) for which in product(range(RANKS), range(layout.accumulation_steps))]
            mean, slot = torch.stack(parts).double().sum(0) / RANKS, engine.optimizer_slots(name)[0]
            errors.append((2 * read(name, slot) / mean - 1).abs().max().item())
            if slot == muon.MOMENTUM:  # With nothing orthogonalised, the weight shows the matrix that was put together.
                update = read(name, WEIGHT) / (-0.2 * max(shape) ** 0.5)
                errors.append((update / (0.75 * mean) - 1).abs().max().item())
        return torch.tensor(errors).max().item()


def measure(folder):
    world = init_world()
    ours = set(dist.distributed_c10d._world.pg_map)
    deepspeed_engine._cpu_adam = lambda *_: None  # It takes no part in the reduction, and a minute to compile.
    muon.orthogonalised, muon.is_native_dtype = torch.clone, lambda *_: False
    errors = [{" ".join(case): errors_of_one_step(case, world) for case in cases} for cases in (EXACT + MUON, CHEAP)]
    import_module("deepspeed.comm").new_group(range(RANKS))  # As each of its other groups is made.
    theirs = set(dist.distributed_c10d._world.pg_map) - ours
    timeouts = [group._get_backend(world.device).options._timeout.total_seconds() for group in theirs]
    Path(folder, f"{world.rank}.json").write_text(json.dumps([*errors, timeouts]))
    world.any()  # Others may still be connecting to this rank.


def test_reduced_gradient_is_the_fp32_sum_unless_bf16_is_chosen_and_groups_wait_for_a_long_save(tmp_path):
    port = free_port()
    places = [RankInfo(rank, RANKS, rank, RANKS).environment("127.0.0.1", port) for rank in range(RANKS)]
    with ExitStack() as stack:
        group = [stack.enter_context(forked(measure, tmp_path, env=place)) for place in places]
        wait_for(lambda: all(one.poll() == 0 for one in group) or any(one.poll() for one in group), seconds=1200)
        assert [one.poll() for one in group] == [0] * RANKS, "\n".join(one.stderr.read()[-3000:] for one in group)
    for rank in range(RANKS):
        exact, cheap, timeouts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {case: error for case, error in exact.items() if not error < 1e-6} == {}
        assert all(1e-3 < error < 2e-2 for error in cheap.values()), cheap
        assert len(timeouts) >= 2 and min(timeouts) >= timedelta(days=7).total_seconds()
