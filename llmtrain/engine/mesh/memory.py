"""The peak memory of one rank of a mesh: its shards, and the most that it holds beside them at any moment of a step.

tests/sizing/test_simulation.py compares this with `plan --simulate`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.engine.memory import MemoryEstimate
from llmtrain.engine.mesh.holdings import Elements, Holdings, count_elements
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions

_MUON_BYTES_PER_ELEMENT = 10  # The gathered matrix, its normalised copy, two iterates and their Gram matrices.


class _Moment(NamedTuple):
    """The bytes that a rank holds beside its shards of the weights and of the optimizer's state."""

    gathered: int
    gradients: int
    activations: int
    update: int = 0


def _reducing(elements: Elements) -> int:
    """The input and the output of a reduce-scatter."""
    return 4 * (elements.trained + elements.trained_shard)


class RankMemory:
    def __init__(
        self, model: LanguageModel, held: Holdings, config: Config, options: RunOptions, layout: BatchLayout
    ) -> None:
        parallel = config.parallel
        self._model, self._held, self._options, self._parallel = model, held, options, parallel
        self._steps, self._uses_muon = layout.accumulation_steps, config.optimizer.name == "muon"
        self._fsdp, self._itemsize = parallel.shard * parallel.context, options.dtype.itemsize
        mesh = Mesh(expert=parallel.expert, **parallel.sizes)
        self._all, self._block, self._root, self._head = (
            count_elements(part, mesh) for part in (held.everything, held.block, held.root, held.head)
        )
        self._tokens = layout.micro_batch_size * math.ceil(options.seq_len / (parallel.tensor * parallel.context))
        self._residual = self._tokens * model.config.hidden_size * self._itemsize
        self._gradient_shards = 4 * self._all.trained_shard
        self._block_activations = self._activations_of_a_block()

    def estimate(self) -> MemoryEstimate:
        moments = [*(self._in_a_pipeline() if self._parallel.pipeline > 1 else self._without_pipeline())]
        everything, buffers = self._all, self._steps * self.buffers_per_micro_batch
        state = 8 * everything.trained_shard
        if self._uses_muon:
            state -= 4 * everything.matrix_shard
            moments.append(_Moment(0, self._gradient_shards, 0, _MUON_BYTES_PER_ELEMENT * everything.largest_matrix))
        peak = max(moments, key=sum)
        shards = 4 * everything.trained_shard + self._itemsize * (everything.shard - everything.trained_shard)
        return MemoryEstimate(shards + peak.gathered, peak.gradients, state + peak.update, peak.activations + buffers)

    @property
    def buffers_per_micro_batch(self) -> int:
        """torch allocates a pipeline's receive buffers for the whole step. Interleaved, it also keeps all it sends."""
        neighbours = sum(2 - plan.is_first - plan.is_last for plan in self._held.plans)
        kept = neighbours * (2 if self._parallel.virtual_stages > 1 else 1)
        return kept * getattr(self._model, "state_size", 1) * self._residual

    def _without_pipeline(self) -> Iterator[_Moment]:
        itemsize, block, root, blocks = self._itemsize, self._block, self._root, self._held.plans[0].blocks
        stored, shards = self._stored(blocks), self._gradient_shards
        earlier = shards if self._steps > 1 else 0
        # The root stays gathered, and so do the running block and the one that is being fetched.
        gathered = itemsize * (root.total + 2 * block.total)
        before_backward = gathered if self._fsdp > 1 else itemsize * self._all.total
        yield _Moment(before_backward, earlier, stored + self._loss())
        if self._fsdp > 1:  # While the last block is unpacked, its message and the one before it are both alive.
            yield _Moment(gathered + itemsize * block.total, earlier, stored)

        # The head's gradient waits for the root's turn, and a block's fp32 gradient is reduced during the next block.
        unreduced = itemsize * (self._head.trained + block.trained)
        in_flight, after_last_block = unreduced + _reducing(block), self._stored(blocks[:-1])
        yield _Moment(before_backward, earlier + unreduced, stored + self._in_backward())
        yield _Moment(before_backward, earlier + in_flight, after_last_block + self._in_backward())
        yield _Moment(gathered, shards + in_flight, self._block_activations)
        yield _Moment(0, shards + itemsize * root.trained + _reducing(root), 0)

    def _in_a_pipeline(self) -> Iterator[_Moment]:
        """The stages stay gathered, and add up whole fp32 gradients that are reduced at the end of the step."""
        size, plans, itemsize = self._parallel.pipeline, self._held.plans, self._itemsize
        later_ranks = size - 1 - self._held.stage
        warm_up = later_ranks if len(plans) == 1 else 2 * later_ranks + (len(plans) - 1) * size
        each = sum(self._stored(plan.blocks) + self._residual for plan in plans) // len(plans)
        stored = min(warm_up + 1, self._steps * len(plans)) * each
        gathered, gradients = itemsize * self._all.total, 4 * self._all.trained
        if self._steps * len(plans) <= warm_up + 1:  # Every forward pass is over before there is a gradient.
            yield _Moment(gathered, 0, stored + self._in_backward())
            stored -= each
        yield _Moment(gathered, gradients + itemsize * self._block.trained, stored + self._in_backward())
        if self._held.has_head:
            yield _Moment(gathered, gradients, stored + self._loss())
        yield _Moment(gathered, gradients + max(_reducing(self._block), _reducing(self._root)), 0)

    def _activations_of_a_block(self) -> int:
        model, config, tensor, context = self._model, self._model.config, self._parallel.tensor, self._parallel.context
        own = self._tokens * (model.block_activation_bytes(self._itemsize) + model.attention_score_bytes(self._options))
        gathered_inputs = 2 * (tensor - 1) * self._residual  # Attention and the feed-forward layer keep theirs whole.
        if context == 1:
            return own + gathered_inputs
        # Attention's output is kept before and after its exchange, and too few key and value heads are repeated.
        repeats = context // math.gcd(context, config.num_kv_heads // tensor) - 1
        repeated = 2 * repeats * self._residual * config.num_kv_heads // config.num_heads
        return own + gathered_inputs + self._residual + repeated

    def _stored(self, blocks: range) -> int:
        """What these blocks keep of one micro-batch for the backward pass."""
        every = self._options.checkpoint_every
        recomputed = len(range(blocks.start + -blocks.start % every, blocks.stop, every)) if every else 0
        return recomputed * self._residual + (len(blocks) - recomputed) * self._kept_by_a_block()

    def _kept_by_a_block(self) -> int:
        if not self._options.checkpoints_selectively:
            return self._block_activations
        partial_sums = 2 * (self._parallel.tensor - 1) * self._residual  # They have the whole sequence.
        return self._tokens * self._model.block_product_bytes(self._itemsize) + partial_sums

    def _in_backward(self) -> int:
        """The gradients of a block's activations, and with checkpointing the recomputed activations."""
        whole = self._block_activations
        return whole // 2 + (whole if self._options.checkpoint_every == 1 else whole - self._kept_by_a_block())

    def _loss(self) -> int:
        """The logits, the head's fp32 gradient and a chunk's share of it, and the gathered input with its gradient."""
        tensor, rest = self._parallel.tensor, (self._itemsize, self._options.device)
        gradient = self._model.logit_bytes(0, *rest)
        logits = self._model.logit_bytes(self._tokens, *rest) - gradient
        has_chunks = self._model.logit_bytes(self._tokens - 1, *rest) - gradient == logits
        return logits + (1 + has_chunks) * gradient // tensor + (1 + 2 * tensor) * self._residual
