"""The loops of the chunked operators, each along axis 2.

They are operators of their own, so `torch.compile` takes a block whole and calls them, where it would unroll a loop.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from llmtrain.models.rwkv.recurrent import LOG_ZERO


@torch.library.custom_op("llmtrain::scan", mutates_args=())
def _scan(kept: Tensor, added: Tensor, is_matrix: bool, is_reversed: bool) -> Tensor:
    places = range(added.shape[2])[:: -1 if is_reversed else 1]
    states = added.new_empty(added.shape)
    states[:, :, places[0]] = 0
    for here, following in pairwise(places):
        state, factor, term = (x.select(2, here) for x in (states, kept, added))
        if is_matrix:
            torch.add(term, state @ factor, out=states.select(2, following))
        else:
            torch.addcmul(term, state, factor, out=states.select(2, following))
    return states


def states_before(kept: Tensor, added: Tensor, *, is_matrix: bool) -> Tensor:
    """The state before each place, from 0. Each place multiplies it by `kept`, or by that matrix, and adds `added`."""
    return _scan(kept, added, is_matrix, False)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)
    ctx.is_matrix = inputs[2]


def _scan_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
    """The gradient follows the same recurrence, backwards."""
    kept, states = ctx.saved_tensors
    for_added = _scan(kept.mT if ctx.is_matrix else kept, gradient, ctx.is_matrix, True)
    for_kept = states.mT @ for_added if ctx.is_matrix else (states * for_added).sum_to_size(kept.shape)
    return for_kept, for_added, None, None


@torch.library.custom_op("llmtrain::maxima_before", mutates_args=())
def maxima_before(values: Tensor, changes: Tensor) -> Tensor:
    """The largest of the values before each place, each with the changes since added to it. It has no gradient."""
    maxima = values.new_empty(values.shape)
    maxima[:, :, 0] = LOG_ZERO
    for place in range(values.shape[2] - 1):
        aged = maxima.select(2, place) + changes.select(2, place)
        torch.maximum(aged, values.select(2, place), out=maxima.select(2, place + 1))
    return maxima


_scan.register_autograd(_scan_backward, setup_context=_remember)
_scan.register_fake(lambda kept, added, is_matrix, is_reversed: added.new_empty(added.shape))
maxima_before.register_fake(lambda values, changes: values.new_empty(values.shape))
