"""The output layer, with a cross-entropy that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.models.layers.linear import Product, compute_dtype, quicker_product
from llmtrain.system.hardware import is_fast

# Logits held at once. A GPU needs large products to be busy; a CPU is best where malloc can reuse the block.
_CHUNK_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 22}
_FEWEST_CHUNK_ROWS = 512
_ROWS_CONVERTED = 1024

Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(nn.Linear):
    def __init__(self, width: int, vocab_size: int, peak_penalty: float = 0.0) -> None:
        """In training, `peak_penalty` times each position's largest logit is added to that logit's gradient."""
        super().__init__(width, vocab_size, bias=False)
        self.peak_penalty = peak_penalty
        self._softmax: Softmax = _softmax

    def compile_softmax(self) -> None:
        compiled = torch.compile(_softmax, dynamic=False)
        # In fp32 on a CPU the softmax is one kernel already, and a quicker one than the compiler makes.
        self._softmax = lambda x, targets: (_softmax if x.is_cpu and x.dtype == torch.float32 else compiled)(x, targets)

    def forward(self, hidden: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """The logits or, given targets, the weighted sum of their cross-entropies.

        The loss is computed in here because ZeRO-3 gathers a weight only while its module runs.
        """
        if targets is None or weights is None:
            return super().forward(hidden)
        device = hidden.device
        dtype = compute_dtype(hidden) if is_fast(compute_dtype(hidden), device) else torch.float32
        flat = hidden.flatten(0, -2), self.weight, targets.reshape(-1, 1), weights.reshape(-1, 1)
        with torch.autocast(device.type, enabled=False):
            penalty = self.peak_penalty if self.training else 0.0
            return _ChunkedLoss.apply(*flat, dtype, self._softmax, penalty, torch.is_grad_enabled())


def whole_loss(logits: Tensor, targets: Tensor, weights: Tensor, peak_penalty: float = 0.0) -> Tensor:
    """The same loss, for models whose logits are more than one product and so cannot be made in chunks."""
    logits = logits.float()
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(weights)
    if peak_penalty:
        penalty = peak_penalty / 2 * logits.max(-1).values.square()
        losses = losses + (penalty - penalty.detach())
    return (losses * weights).sum()


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    return max(_CHUNK_LOGITS.get(device.type, 0) // vocab_size, _FEWEST_CHUNK_ROWS)


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities, in the logits' own type, and each target's log-probability in fp32."""
    if logits.dtype == torch.float32 and logits.is_cpu:  # In place, and with one exponential a logit.
        below_peak = logits.gather(1, targets) - logits.amax(1, keepdim=True)
        probabilities = torch.softmax(logits, -1, out=logits)
        return probabilities, below_peak + probabilities.amax(1, keepdim=True).log()
    log_probs = torch.log_softmax(logits, -1, dtype=torch.float32)
    of_targets = log_probs.gather(1, targets)
    return log_probs.exp_().to(logits.dtype), of_targets


class _ChunkedLoss(torch.autograd.Function):
    """Makes the gradients in the forward pass, while each chunk's logits exist, so that nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        dtype: torch.dtype,
        softmax: Softmax,
        peak_penalty: float,
        wants_gradients: bool,
    ) -> Tensor:
        ctx.dtypes = hidden.dtype, head.dtype
        hidden, head = hidden.to(dtype), head.to(dtype)
        for_hidden = torch.empty_like(hidden) if wants_gradients and ctx.needs_input_grad[0] else None
        wants_head = wants_gradients and ctx.needs_input_grad[1]
        for_head = None

        chunks = -(-len(hidden) // chunk_rows(len(head), hidden.device))
        rows = -(-len(hidden) // chunks)
        quicker = quicker_product(dtype, hidden.device)
        buffer = hidden.new_empty(0 if quicker else rows, len(head))
        log_probs = torch.empty_like(weights)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            states = hidden[chunk]
            logits = quicker(states, head) if quicker else torch.mm(states, head.T, out=buffer[: len(states)])
            peak = logits.max(1, keepdim=True) if peak_penalty else None
            gradient, log_probs[chunk] = softmax(logits, targets[chunk])
            # The gradient is the probabilities less 1 at the target; taken from fp32, that survives half precision.
            # By indexing: on a CPU, `scatter_` copies the whole of a half-precision tensor, there and back.
            each_row = torch.arange(len(states), device=states.device)[:, None]
            gradient[each_row, targets[chunk]] = log_probs[chunk].expm1().to(dtype)
            if peak is not None:
                gradient[each_row, peak.indices] += peak_penalty * peak.values
            if for_hidden is not None:
                for_hidden[chunk] = quicker(gradient, head.T) if quicker else gradient @ head
            if wants_head:
                for_head = _add_product(for_head, gradient.T, (states * weights[chunk]).to(dtype), quicker)
            del logits, gradient  # Before the next chunk's are made.
        ctx.save_for_backward(for_hidden, for_head, weights)
        return -(log_probs * weights).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        for_hidden, for_head, weights = ctx.saved_tensors
        if for_hidden is not None:
            for_hidden = (for_hidden * (weights * scale)).to(ctx.dtypes[0])
        if for_head is not None:
            for_head = for_head.mul_(scale).to(ctx.dtypes[1])
        return for_hidden, for_head, None, None, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, quicker: Product | None) -> Tensor:
    """`total + left @ right` in fp32: unscaled, the sum over a chunk can overflow fp16."""
    if quicker:
        product = quicker(left, right.T)
    elif left.dtype == torch.float32 and total is not None:
        return total.addmm_(left, right)
    elif left.is_cuda and left.dtype != torch.float32:
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        product = left @ right
    if total is None:
        return product.float()
    # A CPU converts the whole of a half-precision term before it adds, so give it parts that stay in its cache.
    rows = _ROWS_CONVERTED if product.dtype != total.dtype else len(total)
    for part, term in zip(total.split(rows), product.split(rows), strict=True):
        part.add_(term)
    return total
