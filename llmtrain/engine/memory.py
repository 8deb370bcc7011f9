"""The parts of a memory estimate that all backends share."""

from dataclasses import dataclass, replace

import torch

from llmtrain.config.schema import Config
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions

MIB = 1 << 20


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one rank needs."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    offloaded: int = 0
    """This part is in host memory, and the others are on the device."""
    overhead: int = 0
    """Temporary buffers at start-up, and the allocator's fragmentation."""

    def total_on(self, device: torch.device) -> int:
        offloaded = self.offloaded if device.type == "cpu" else 0
        return self.weights + self.gradients + self.optimizer + self.activations + self.overhead + offloaded

    def with_overhead(
        self, model: LanguageModel, device: torch.device, *, at_start: int = 0, fragmentation: int = 0
    ) -> "MemoryEstimate":
        """Set `overhead` from the costs that all engines share and this engine's `at_start` and CPU `fragmentation`."""
        gaps = 0
        if device.type == "cpu":
            gaps = int(model.heap_gaps * self.activations) + fragmentation
            if not model.config.init_from:
                largest = 4 * max(spec.size for spec in model.specs.values())
                at_start = max(at_start, model.INIT_MEMORY_FACTOR * largest)
        # At start-up, the memory of the gradients and activations is still free.
        return replace(self, overhead=max(at_start - self.gradients - self.activations, gaps))


def activation_bytes(model: LanguageModel, options: RunOptions, micro_batch_size: int, residual_itemsize: int) -> int:
    """Estimate the activations of one micro-batch. Under autocast, the residual stream stays in fp32."""
    itemsize, width, layers = options.dtype.itemsize, model.config.hidden_size, model.config.num_layers
    block = model.block_activation_bytes(itemsize) + 2 * width * (residual_itemsize - itemsize)
    block += model.attention_score_bytes(options)
    checkpointed = options.checkpointed_blocks(layers)
    kept = model.block_product_bytes(itemsize) + width * (residual_itemsize - itemsize)
    kept = kept if options.checkpoints_selectively else block
    stored = len(checkpointed) * width * residual_itemsize + (layers - len(checkpointed)) * kept
    stored += block - kept  # One block at a time is recomputed.
    # The last block's backward pass needs extra room. Earlier blocks reuse the memory that later ones have freed.
    in_backward = block * (2 if layers - 1 in checkpointed else 1)
    tokens = micro_batch_size * options.seq_len
    return tokens * (stored + in_backward) + model.logit_bytes(tokens, itemsize, options.device)


def library_bytes(config: Config, device: torch.device) -> int:
    """The size of CUDA's context on a GPU, or of the imported libraries on a CPU. The figures are measured."""
    if device.type == "cuda":
        return 1024 * MIB
    transformers = 60 if config.lora.rank or config.model.family == "hf" else 0
    compiler = 120 if config.train.compile is True else 0
    return (430 + transformers + compiler) * MIB
