"""What a rank of a mesh sends in a step, along each axis."""

import math

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.engine.base import Transfer
from llmtrain.engine.mesh.holdings import Elements, Holdings
from llmtrain.models.options import RunOptions


def step_transfers(
    model: ModelConfig, mesh: Mesh, options: RunOptions, layout: BatchLayout, held: Holdings, elements: Elements
) -> list[Transfer]:
    tensor, context, fsdp = mesh.tensor, mesh.context, mesh.shard * mesh.context
    steps, blocks, itemsize = layout.accumulation_steps, held.block_count, options.dtype.itemsize
    # A pipeline gathers and reduces once a step, with nothing to compute meanwhile.
    gathers, reductions, overlaps = (2 * steps, steps, True) if mesh.pipeline == 1 else (1, 1, False)
    weights, gradients = itemsize * (elements.total - elements.shard), 4 * (elements.trained - elements.trained_shard)
    messages = blocks * (fsdp - 1)
    found = [
        Transfer("weights", gathers * weights, gathers * messages, fsdp, tensor, overlaps=overlaps),
        Transfer("gradients", reductions * gradients, reductions * messages, fsdp, tensor, overlaps=overlaps),
        Transfer.ring("gradients", 2 * 4 * elements.trained_shard, 2, mesh.replicate, fsdp * tensor, steps == 1),
    ]

    residual = layout.micro_batch_size * options.seq_len * model.hidden_size * itemsize / (tensor * context)
    # A block communicates four times in each pass: forward, backward, and forward again if it is recomputed.
    count = 4 * steps * (2 * blocks + len(options.checkpointed_blocks(blocks)))
    found.append(Transfer.ring("tensor", count * tensor * residual, count, tensor))
    if context > 1:  # The four are the queries, keys, values and outputs.
        kv_share = tensor * math.lcm(model.num_kv_heads // tensor, context) / model.num_heads
        size = count * residual * (1 + kv_share) / 2 * (context - 1) / context
        found.append(Transfer("context", size, count, context, tensor, "direct"))
    if isinstance(model, DecoderConfig) and model.num_experts and (ranks := mesh.experts.size) > 1:
        exchanges = count // 2 * len(model.expert_layers) // model.num_layers  # To the experts, and back.
        size = exchanges * model.experts_per_token * residual * (ranks - 1) / ranks
        found.append(Transfer("experts", size, exchanges, ranks, route="direct"))
    if mesh.pipeline > 1:
        sends = 2 * steps * len(held.plans)
        found.append(Transfer("pipeline", sends * residual, sends, mesh.pipeline, mesh.size // mesh.pipeline, "direct"))
    return found
