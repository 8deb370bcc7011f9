"""What a benchmark asks of a model: how likely some tokens are, and whether greedy decoding would choose them.

`queries` is [batch, queries, 2]: a position of the input, and a token that may follow it.
"""

import torch
from torch import Tensor

from llmtrain.models.parallel import Group, ModelParallel


def at_queries(x: Tensor, queries: Tensor, parallel: ModelParallel = ModelParallel()) -> Tensor:  # noqa: B008
    """Pick each query's position from [batch, time, ...], of which each rank of `parallel` has one slice."""
    length = x.shape[1]
    positions = queries[..., 0] - length * (parallel.context.rank * parallel.tensor.size + parallel.tensor.rank)
    picked = x[torch.arange(len(x), device=x.device)[:, None], positions.clamp(0, length - 1)]
    picked.masked_fill_(((positions < 0) | (positions >= length))[..., None], 0)
    return parallel.context.all_reduce(parallel.tensor.all_reduce(picked))


def token_scores(logits: Tensor, targets: Tensor, group: Group = Group(), vocab_size: int = 0) -> Tensor:  # noqa: B008
    """Return [..., 2]: each target's log-probability, and 1 if another token is the greedy choice.

    Each rank of `group` has its part of the `vocab_size` logits.
    """
    logits = logits.float()
    own_top, own_choice = logits.max(-1)
    if group.size == 1:  # As in lm-eval. On a CPU, this kernel's rounding adds up to 1e-4 in a few tokens.
        return torch.stack([logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0], own_choice != targets], -1)
    top = group.all_reduce(own_top, "max")
    choice = group.all_reduce((own_choice + group.span(vocab_size).start).where(own_top == top, vocab_size), "min")
    rows, is_mine = group.own_rows(targets, vocab_size)
    shifted = logits - top[..., None]
    of_targets = group.all_reduce(shifted.gather(-1, rows[..., None])[..., 0].where(is_mine, 0.0))
    return torch.stack([of_targets - group.all_reduce(shifted.exp_().sum(-1)).log(), choice != targets], -1)
