"""The loops of the chunked operators, each along axis 2.

They are custom operators, so that `torch.compile` calls them instead of unrolling their loops.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from llmtrain.models.rwkv.recurrent import LOG_ZERO


@torch.library.custom_op("llmtrain::states_before", mutates_args=())
def states_before(kept: Tensor, added: Tensor, is_reversed: bool = False) -> Tensor:
    """The state before each position, starting from 0. Each position multiplies it by `kept` and adds `added`."""
    positions = range(added.shape[2])[:: -1 if is_reversed else 1]
    states = added.new_empty(added.shape)
    states[:, :, positions[0]] = 0
    for here, following in pairwise(positions):
        torch.addcmul(added[:, :, here], states[:, :, here], kept[:, :, here], out=states[:, :, following])
    return states


def _remember_states(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _states_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient follows the same recurrence, backwards."""
    kept, states = ctx.saved_tensors
    grad_added = states_before(kept, gradient, True)
    return (states * grad_added).sum_to_size(kept.shape), grad_added, None


@torch.library.custom_op("llmtrain::states_and_readings", mutates_args=())
def states_and_readings(
    kept: Tensor, added: Tensor, offsets: Tensor, readers: Tensor, writers: Tensor, is_reversed: bool = False
) -> tuple[Tensor, Tensor]:
    """As `states_before`, but each position also adds `writers.T @ (offsets + readers @ state)`."""
    states, readings = added.new_empty(added.shape), offsets.new_empty(offsets.shape)
    state = torch.zeros_like(added[:, :, 0])
    for here in range(added.shape[2])[:: -1 if is_reversed else 1]:
        states[:, :, here] = state
        reading = torch.add(offsets[:, :, here], readers[:, :, here] @ state, out=readings[:, :, here])
        state = (writers[:, :, here].mT @ reading).add_(added[:, :, here]).addcmul_(state, kept[:, :, here])
    return states, readings


def _remember_readings(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    kept, _, _, readers, writers, _ = inputs
    ctx.save_for_backward(kept, readers, writers, *output)


def _readings_backward(ctx: Any, grad_states: Tensor, grad_readings: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient follows the same recurrence backwards, with readers and writers swapped."""
    kept, readers, writers, states, readings = ctx.saved_tensors
    grad_added, grad_offsets = states_and_readings(kept, grad_states, grad_readings, writers, readers, True)
    grad_kept = (states * grad_added).sum_to_size(kept.shape)
    return grad_kept, grad_added, grad_offsets, grad_offsets @ states.mT, readings @ grad_added.mT, None


@torch.library.custom_op("llmtrain::maxima_before", mutates_args=())
def maxima_before(values: Tensor, changes: Tensor) -> Tensor:
    """The largest of the values before each position, each with the changes since added to it. It has no gradient."""
    maxima = values.new_empty(values.shape)
    maxima[:, :, 0] = LOG_ZERO
    for position in range(values.shape[2] - 1):
        aged = maxima.select(2, position) + changes.select(2, position)
        torch.maximum(aged, values.select(2, position), out=maxima.select(2, position + 1))
    return maxima


states_before.register_autograd(_states_backward, setup_context=_remember_states)
states_before.register_fake(lambda kept, added, *_: added.new_empty(added.shape))
states_and_readings.register_autograd(_readings_backward, setup_context=_remember_readings)
states_and_readings.register_fake(lambda kept, *terms: tuple(x.new_empty(x.shape) for x in terms[:2]))
maxima_before.register_fake(lambda values, changes: values.new_empty(values.shape))
