"""On real ranks, every layout gives the loss and each parameter's gradient that plain autograd gives in one process."""

import json
from contextlib import closing
from itertools import combinations
from pathlib import Path

import pytest
import torch

from llmtrain.checkpoint.load import load_weights
from llmtrain.config.compose import Composer
from llmtrain.data.batches import Batch
from llmtrain.distributed.world import init_world
from llmtrain.engine import select_backend
from llmtrain.models import build_model
from llmtrain.models.lora import add_adapters
from llmtrain.storage.tensor_files import LazyTensor
from tests.helpers import FAMILIES, TINY, exhaustive, on_ranks

pytestmark = pytest.mark.slow

AXES = ("shard", "tensor", "context", "pipeline")
# Neither the vocabulary, the feed-forward width, the layers, the sequence nor the batch divides by the ranks.
AWKWARD = [
    *("model.vocab_size=67", "model.hidden_size=32", "model.num_layers=5", "data.seq_len=19"),
    *("train.global_batch_size=7", "train.micro_batch_size=2", "data.mask_documents=true"),
    # With this beta and no clipping, Adam's first moment is exactly half of the gradient.
    *("train.precision=fp32", "train.compile=false", "train.grad_clip=0", "optimizer.betas=[0.5,0.5]"),
]
DECODER = "model.num_heads=4 model.num_kv_heads=2 model.intermediate_size=45 model.down_bias=true model.qkv_bias=true"
TIED, COMPILED, RECOMPUTED = "model.tie_embeddings=true", "train.compile=true", "train.gradient_checkpointing=true"
UNPACKED, INTERLEAVED = "data.mask_documents=false", "parallel.virtual_stages=2"
SELECTIVE = "train.gradient_checkpointing=selective"
LORA = "lora.rank=2 lora.also_train=[biases,norms,head]"
TELECHAT = "model=telechat_tiny model.num_heads=4 model.num_kv_heads=2 model.context_length=8 model.base_length=8"


def layout(**sizes):
    return " ".join(f"parallel.{axis}={size}" for axis, size in sizes.items())


ALONE = [f"{layout(**{axis: 4})} {'model.num_kv_heads=4' * (axis == 'tensor')}" for axis in AXES]
WITH_REPLICAS = [layout(**{axis: 2}) for axis in AXES]
PAIRS = [layout(**dict.fromkeys(pair, 2)) for pair in combinations(AXES, 2)]
TRIPLES = [layout(**dict.fromkeys(triple, 2)) for triple in combinations(AXES, 3)]


def family(name):
    return " ".join(FAMILIES[name])


def global_batch(config):
    """Documents of random lengths, with some tokens that are not scored."""
    generator = torch.Generator().manual_seed(0)
    size, length = config.train.global_batch_size, config.data.seq_len
    tokens = torch.randint(config.model.vocab_size, (size, length + 1), generator=generator)
    weights = (torch.rand(size, length, generator=generator) < torch.linspace(0.3, 1, size)[:, None]).float()
    segments = (torch.rand(size, length, generator=generator) < 0.15).cumsum(1)
    return Batch(tokens, weights, segments if config.data.needs_segments else None)


def micro_batches(batch, layout, axis):
    def own(tensor):
        mine = tensor[axis.rank :: axis.size]
        padding = tensor.new_zeros(layout.accumulation_steps * layout.micro_batch_size - len(mine), tensor.shape[1])
        return torch.cat([mine, padding]).split(layout.micro_batch_size)

    return [Batch(*parts) for parts in zip(*(own(tensor) for tensor in batch if tensor is not None), strict=True)]


def new_model(config):
    model = build_model(config.model)
    if config.lora.rank:
        add_adapters(model, config.lora)
    return model


def reference(config, batch):
    """Random weights, so that no bias or adapter is zero, with their loss and gradients."""
    model, generator = new_model(config), torch.Generator().manual_seed(1)
    model.allocate(torch.device("cpu"), lambda _: torch.float32)
    parameters = model.parameters_by_name()
    for parameter in parameters.values():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.detach().copy_(noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 0.5 + noise / 4)
    model.z_loss = model.head_module().z_loss = config.train.z_loss
    if hasattr(model, "wkv"):  # The run's own operator, which test_cpu_kernels.py checks against the recurrence.
        model.wkv.use_cpu_kernels()
    loss = model.loss(*batch) / batch.weights.sum()
    loss.backward()
    return parameters, loss.item()


def errors_of(case, world):
    """This rank's errors. A gradient's is relative to that parameter's largest entry, or to 0.01 if that is smaller."""
    config = Composer().jobs([*TINY, *AWKWARD, *case.split()])[0].config
    batch, backend, model = global_batch(config), select_backend(config, world.device, world.size), new_model(config)
    expected, expected_loss = reference(config, batch)
    backend.check_model(model)
    layout = backend.batch_layout(config.train.micro_batch_size)
    batches = micro_batches(batch, layout, backend.mesh(world.rank).data_parallel)
    torch.compiler.reset()
    with closing(backend.build_engine(model, layout, world)) as engine:
        load_weights(
            {name: LazyTensor(one.shape, one.dtype, one.detach) for name, one in expected.items()}, engine, world
        )
        model.set_up_training(backend.run_options)
        loss_sum, weight_sum = engine.evaluate(batches)
        errors = {"evaluation": abs(loss_sum / weight_sum - expected_loss)}
        errors["loss"] = abs(engine.forward_backward(batches, 1.0).item() - expected_loss)
        gradients = {name: one.grad for name, one in expected.items() if one.requires_grad}
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).double().norm().item()
        errors["norm"] = abs(engine.update(0.0, 1.0).item() / norm - 1)
        for name, gradient in gradients.items():
            whole = engine.sharding.whole(name, "exp_avg")
            for box, moment in engine.sharding.shards[name].views(engine.buffer(whole)):
                difference = 2 * moment - box.view_in(whole.box, gradient).flatten()
                errors[name] = (difference.abs().max() / gradient.abs().max().clamp(min=0.01)).item()
    return errors, set(gradients)


def measure(cases):
    world, worst = init_world(), {}
    for case in cases:
        errors, trained = errors_of(case, world)
        of_all_ranks = [item for theirs in world.all_gather(errors) for item in theirs.items()]
        assert {name for name, _ in of_all_ranks} == {*trained, "evaluation", "loss", "norm"}, case
        worst[case] = max(of_all_ranks, key=lambda item: (item[1] != item[1], item[1]))  # NaN is the worst.
    if world.is_rank0:
        Path("errors.json").write_text(json.dumps(worst))


def assert_exact(ranks, cases):
    on_ranks(ranks, measure, cases)
    worst = json.loads(Path("errors.json").read_text())
    print(*worst.items(), sep="\n")
    assert len(worst) == len(cases)
    assert {case: error for case, error in worst.items() if not error[1] < 1e-5} == {}


def test_each_axis_and_each_pair_of_axes():
    assert_exact(4, [f"{DECODER} {TIED} {sizes}" for sizes in (*ALONE, *WITH_REPLICAS, *PAIRS)])


EACH_AXIS_ONCE = [layout(shard=2, pipeline=2), layout(tensor=2, context=2)]


@pytest.mark.parametrize("pairs", [EACH_AXIS_ONCE, exhaustive([pair for pair in PAIRS if pair not in EACH_AXIS_ONCE])])
def test_pairs_of_axes_when_compiled(pairs):
    assert_exact(4, [f"{DECODER} {TIED} {COMPILED} {sizes}" for sizes in pairs])


def test_three_axes_on_eight_ranks():
    assert_exact(8, [f"{DECODER} {TIED} {sizes}" for sizes in (*TRIPLES, layout(tensor=2, pipeline=2))])


def test_later_architectures_and_mixtures():
    sizes = "model.num_heads=4 model.num_kv_heads=2 model.head_dim=6 model.intermediate_size=45"
    qwen3 = f"model=qwen3_tiny {sizes} model.sliding_window=5 model.full_attention_layers=[1,2] model.padding_id=40"
    olmo2 = f"model=olmo2_tiny {sizes} model.qkv_bias=true model.attention_output_bias=true"
    # The first and the last stage of a pipeline have no experts. The losses are large, so that an error in them shows.
    mixture = f"model=mixtral_tiny {sizes} model.num_experts=4 model.shared_experts=1 model.dense_layers=[0,4]"
    mixture += " model.expert_size=12 model.qkv_bias=true model.router_aux_loss=1 model.router_z_loss=0.1"
    biased = f"model=qwen3_moe_tiny {sizes} model.router=sigmoid model.router_aux_loss=0.5 model.expert_size=7"
    sequence_split, experts = layout(tensor=2, context=2), layout(shard=2, expert=2)
    assert_exact(
        4,
        [
            *(
                f"{model} {sizes}"
                for model in (qwen3, olmo2)
                for sizes in (sequence_split, layout(shard=2, pipeline=2))
            ),
            f"{qwen3} {UNPACKED} {sequence_split} train.z_loss=0.1",
            f"{mixture} {SELECTIVE} {experts} {layout(tensor=2)}",
            *(f"{mixture} {sizes}" for sizes in (layout(shard=4), layout(pipeline=4), sequence_split)),
            *(f"{mixture} {experts} {more}" for more in ("", *(layout(**{axis: 2}) for axis in AXES[1:]))),
            f"{mixture} {RECOMPUTED} {layout(shard=4, expert=2)}",
            f"{mixture} {LORA} {layout(shard=4, expert=4)}",
            f"{biased} {INTERLEAVED} {experts} {layout(pipeline=2)}",
        ],
    )


@pytest.mark.parametrize("axes", [layout(tensor=2), exhaustive(layout(shard=2, expert=2))])
def test_a_compiled_mixture_with_selective_checkpointing(axes):
    model = "model=qwen3_moe_tiny model.num_heads=4 model.num_kv_heads=2 model.head_dim=6 model.expert_size=7"
    options = "model.router=sigmoid model.router_aux_loss=0.5"
    assert_exact(2, [f"{model} {options} {SELECTIVE} {COMPILED} {UNPACKED} {axes}"])


@pytest.mark.exhaustive
def test_compiled_norms_over_all_heads_under_tensor_parallelism():
    assert_exact(2, [f"model=olmo2_tiny {DECODER} {SELECTIVE} {COMPILED} {UNPACKED} {layout(tensor=2)}"])


def test_options_and_other_families():
    tensor_and_pipeline, shard_and_pipeline = layout(tensor=2, pipeline=2), layout(shard=2, pipeline=2)
    assert_exact(
        4,
        [
            f"{DECODER} {UNPACKED} {RECOMPUTED} {layout(tensor=2, context=2)}",
            f"{DECODER} {TIED} {INTERLEAVED} {RECOMPUTED} {shard_and_pipeline}",
            f"{DECODER} {INTERLEAVED} {UNPACKED} {tensor_and_pipeline}",
            f"{DECODER} {LORA} {TIED} {tensor_and_pipeline}",
            f"{DECODER} {LORA} {RECOMPUTED} {layout(shard=2, tensor=2)}",
            f"{DECODER} lora.rank=2 lora.targets=[layers.3.mlp] {layout(pipeline=4)}",
            f"{TELECHAT} {layout(tensor=2, context=2)}",
            f"{TELECHAT} {LORA} {UNPACKED} {layout(shard=2, tensor=2)}",
            *(f"{family(name)} {shard_and_pipeline}" for name in ("rwkv4-options", "rwkv5", "rwkv6")),
            f"{family('rwkv7')} {INTERLEAVED} {RECOMPUTED} {shard_and_pipeline}",
            f"{family('rwkv7')} lora.rank=2 {layout(shard=4)}",
            f"{family('hf')} {UNPACKED} {RECOMPUTED} {layout(shard=2)}",
            f"{family('hf')} {UNPACKED} lora.rank=2 {layout(shard=4)}",
        ],
    )
