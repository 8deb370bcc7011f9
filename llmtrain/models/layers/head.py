"""The output layer, with a cross-entropy that never holds all the logits."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.models.layers.cpu import avx2
from llmtrain.models.layers.cpu.matmul import faster_matmul
from llmtrain.models.layers.linear import compute_dtype
from llmtrain.models.layers.scores import token_scores
from llmtrain.models.parallel import Group
from llmtrain.system import cpu
from llmtrain.system.hardware import is_native_dtype

_GPU_CHUNK_LOGITS = 1 << 28  # A GPU needs large matrices to stay busy.
_MIN_CHUNK_TOKENS = 512


class Head(nn.Linear):
    def __init__(self, width: int, vocab_size: int, peak_penalty: float = 0.0) -> None:
        """In training, each position's top logit z gets the extra gradient `peak_penalty * z` (RWKV's L2Wrap)."""
        super().__init__(width, vocab_size, bias=False)
        self.peak_penalty, self.z_loss = peak_penalty, 0.0
        self.kernel_device: torch.device | None = None  # Kernels are chosen for this device, or else for the input's.
        self.softmax = _softmax
        self.vocabulary_group = Group()  # The ranks that each hold a part of the vocabulary.

    def set_up_training(self, device: torch.device, compile: bool, z_loss: float = 0.0) -> None:
        self.kernel_device, self.z_loss = device, z_loss
        self.softmax = torch.compile(_softmax, dynamic=False) if compile else _softmax

    def forward(self, hidden: Tensor, targets: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Return the logits; or the targets' `token_scores`; or, given weights too, the sum of their cross-entropies.

        These are computed here because a sharding engine gathers a weight only while its module runs.
        """
        if targets is None:
            return super().forward(hidden)
        if weights is None:
            return self._scores(hidden.flatten(0, -2), targets.flatten()).unflatten(0, targets.shape)
        dtype = compute_dtype(hidden)
        dtype = dtype if is_native_dtype(dtype, self.kernel_device or hidden.device) else torch.float32
        hidden, targets, weights = hidden.flatten(0, -2), targets.reshape(-1, 1), weights.reshape(-1, 1)
        # An autograd function cannot see `no_grad`, and would compute gradients in evaluation too.
        inputs = [x if torch.is_grad_enabled() else x.detach() for x in (hidden, self.weight)]
        with torch.autocast(hidden.device.type, enabled=False):
            return _ChunkedLoss.apply(*inputs, targets, weights, self, dtype)

    def _scores(self, hidden: Tensor, targets: Tensor) -> Tensor:
        size, group, scores = chunk_tokens(self.out_features, hidden.device), self.vocabulary_group, []
        for states, wanted in zip(hidden.split(size), targets.split(size), strict=True):
            logits = nn.functional.linear(states, self.weight)
            scores.append(token_scores(logits, wanted, group, self.out_features))
        return torch.cat(scores)


def unchunked_loss(
    logits: Tensor, targets: Tensor, weights: Tensor, peak_penalty: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """The loss of `Head` from all the logits, for models whose logits are more than one matrix multiplication."""
    logits = logits.float()
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(weights)
    if peak_penalty:
        penalty = peak_penalty / 2 * logits.max(-1).values.square()
        losses = losses + (penalty - penalty.detach())
    if z_loss:
        penalty = z_loss * logits.logsumexp(-1).square()
        losses = losses + (penalty - penalty.detach())
    return (losses * weights).sum()


def chunk_tokens(vocab_size: int, device: torch.device) -> int:
    """The most tokens whose logits the loss holds at once."""
    logits = _GPU_CHUNK_LOGITS if device.type == "cuda" else cpu.LOSS_CHUNK_LOGITS
    return max(logits // vocab_size, _MIN_CHUNK_TOKENS)


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities, in the logits' dtype, and each target's log-probability in fp32."""
    log_probs = torch.log_softmax(logits, -1, dtype=torch.float32)
    of_targets = log_probs.gather(1, targets)
    return log_probs.exp_().to(logits.dtype), of_targets


def _split_softmax(logits: Tensor, targets: Tensor, is_mine: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The same, where each rank of the group has a part of the logits. `is_mine` marks the targets in this part."""
    shifted = logits.float()
    shifted -= group.all_reduce(shifted.amax(1, keepdim=True), "max")
    of_targets = shifted.gather(1, targets).where(is_mine, 0.0)
    of_targets, total = group.all_reduce(torch.stack([of_targets, shifted.exp_().sum(1, keepdim=True)]))
    return shifted.div_(total).to(logits.dtype), of_targets - total.log()


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits exist, so that nothing is recomputed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor, head: Head, dtype: torch.dtype
    ) -> Tensor:
        device = head.kernel_device or hidden.device
        ctx.dtypes = hidden.dtype, matrix.dtype
        hidden, matrix = hidden.to(dtype), matrix.to(dtype)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_matrix = None
        matmul = faster_matmul(dtype, head.in_features) if device.type == "cpu" else None
        softmax = cpu.softmax_in_place if device.type == "cpu" and dtype == torch.float32 else head.softmax
        group = head.vocabulary_group
        if group.size > 1:
            targets, is_mine = group.own_rows(targets, head.out_features)

        chunks = math.ceil(len(hidden) / chunk_tokens(head.out_features // group.size, device))
        size = math.ceil(len(hidden) / chunks)
        buffer = hidden.new_empty(0 if matmul else size, len(matrix))
        log_probs = torch.empty_like(weights)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            states = hidden[chunk]
            logits = matmul(states, matrix) if matmul else torch.mm(states, matrix.T, out=buffer[: len(states)])
            peak = logits.max(1, keepdim=True) if head.training and head.peak_penalty else None
            if head.z_loss:  # Read them now, since the softmax overwrites the logits.
                target_logits = logits.gather(1, targets[chunk]).float()
                target_logits = group.all_reduce(target_logits * is_mine[chunk]) if group.size > 1 else target_logits
            if group.size > 1:
                gradient, log_probs[chunk] = _split_softmax(logits, targets[chunk], is_mine[chunk], group)
            else:
                gradient, log_probs[chunk] = softmax(logits, targets[chunk])
            # The gradient at the target is its probability minus 1. Computed in fp32, that survives half precision.
            # It is set by indexing because, on a CPU, `scatter_` converts a whole half-precision tensor and back.
            each_row = torch.arange(len(states), device=states.device)[:, None]
            at_target = log_probs[chunk].expm1()
            if head.z_loss:  # The gradient of z * log(Z) ** 2 is 2 * z * log(Z) times the probabilities.
                factor = 2 * head.z_loss * (target_logits - log_probs[chunk])
                gradient, at_target = gradient.mul_(1 + factor), at_target + factor * log_probs[chunk].exp()
            at_target = at_target.to(dtype)
            if group.size > 1:
                at_target = at_target.where(is_mine[chunk], gradient[each_row, targets[chunk]])
            gradient[each_row, targets[chunk]] = at_target
            if peak is not None:
                gradient[each_row, peak.indices] += head.peak_penalty * peak.values
            if grad_hidden is not None:
                grad_hidden[chunk] = matmul(gradient, matrix.T) if matmul else gradient @ matrix
            if ctx.needs_input_grad[1]:
                grad_matrix = _add_product(grad_matrix, gradient.T, (states * weights[chunk]).to(dtype), device)
            del logits, gradient  # Free them before the next chunk's are allocated.
        ctx.save_for_backward(grad_hidden, grad_matrix, weights)
        return -(log_probs * weights).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_matrix, weights = ctx.saved_tensors
        if grad_hidden is not None:
            grad_hidden = (grad_hidden * (weights * scale)).to(ctx.dtypes[0])
        if grad_matrix is not None:
            grad_matrix = grad_matrix.mul_(scale).to(ctx.dtypes[1])
        return grad_hidden, grad_matrix, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, device: torch.device) -> Tensor:
    """Return `total + left @ right` in fp32, because the unscaled sum over a chunk can overflow fp16."""
    matmul = faster_matmul(left.dtype, right.shape[1]) if device.type == "cpu" else None
    if matmul is avx2.matmul and total is not None:
        return avx2.add_product(total, left, right)
    if matmul:
        product = matmul(left, right.T)
    elif left.dtype == torch.float32 and total is not None:
        return total.addmm_(left, right)
    elif device.type == "cuda" and left.dtype != torch.float32:
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        product = left @ right
    if total is None:
        return product.float()
    rows = len(total) if product.dtype == total.dtype else cpu.UPCAST_ROWS
    for part, term in zip(total.split(rows), product.split(rows), strict=True):
        part.add_(term)
    return total
