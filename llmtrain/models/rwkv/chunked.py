"""The WKV operators for training: all chunks of time at once, then a short loop across them. Memory is linear in time.

The arguments are those of `recurrent.py`. Time is padded at its end, where it cannot affect an earlier output.
"""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.models.layers.attention import visibility
from llmtrain.models.rwkv.recurrent import LOG_ZERO
from llmtrain.system import cpu

_GPU_CHUNK = 64  # A GPU prefers fewer, larger steps.


def wkv4(k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None) -> Tensor:
    """Version 4 is a scan. Each channel has a decay and a largest key of its own, so no matrix product is safe.

    The sums are stored divided by e^top, where `top` is their largest exponent. It cancels, so it needs no gradient.
    """
    length = k.shape[1]
    size = math.isqrt(length - 1) + 1
    stored_k, g = k, g.expand(1, length, -1)
    if starts is not None:
        ends = _segment_ends(starts)[:, :, None]
        stored_k, g = k.masked_fill(ends, LOG_ZERO), g.masked_fill(ends, LOG_ZERO)
    k, stored_k, v, g = (_split_time(x, size) for x in (k, stored_k, v, g))
    terms = torch.stack([v, torch.ones_like(v)], -2)  # Of the numerator and of the denominator.

    top, within, last_top, of_chunks = _decayed_sums(stored_k, terms, g)
    entering_top, entering, _, _ = _decayed_sums(last_top[:, None], of_chunks[:, None], g.sum(2)[:, None])
    aged, own = entering_top[:, 0, :, None] + _sum_before(g), u + k
    highest = torch.maximum(torch.maximum(aged, top), own).detach()
    earlier, recent, present = ((exponent - highest).exp()[..., None, :] for exponent in (aged, top, own))
    numerator, denominator = (earlier * entering[:, 0, :, None] + recent * within + present * terms).unbind(-2)
    return (numerator / denominator).flatten(1, 2)[:, :length]


def _decayed_sums(exponents: Tensor, terms: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Along axis 2, a decaying sum of e^exponent times term: `top` and the sum before each item, and at the end."""
    top = maxima_before(exponents.detach(), g.detach())
    next_top = torch.maximum(top + g, exponents).detach()
    kept, added = (top + g - next_top).exp()[..., None, :], (exponents - next_top).exp()[..., None, :] * terms
    sums = states_before(kept, added)
    return top, sums, next_top[:, :, -1], kept[:, :, -1] * sums[:, :, -1] + added[:, :, -1]


def wkv6(r: Tensor, k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None, size: int) -> Tensor:
    """The decay has no bound, so the usual factoring into e^sum and e^-sum overflows at any chunk size.

    Instead, chunks are halved recursively, and each right half reads its left half. No exponent is then positive.
    """
    length = r.shape[1]
    own = (r * u * k).sum(-1, keepdim=True) * v
    if starts is not None:
        ends = _segment_ends(starts)[:, :, None, None]
        k, g = k.masked_fill(ends, 0), g.masked_fill(ends, LOG_ZERO)
    r, k, v, g = (_by_head_and_chunk(x, size) for x in (r, k, v, g))

    written = (k * _sum_after(g).exp()).mT @ v
    y = (r * _sum_before(g).exp()) @ states_before(g.sum(-2).exp()[..., None], written)

    for half in (1 << level for level in range(size.bit_length() - 1)):
        (_, r_right), (k_left, _), (v_left, _), (g_left, g_right) = (
            x.unflatten(-2, (-1, 2, half)).unbind(-3) for x in (r, k, v, g)
        )
        from_left = (r_right * _sum_before(g_right).exp()) @ (k_left * _sum_after(g_left).exp()).mT @ v_left
        y = y + F.pad(from_left, (0, 0, half, 0)).flatten(-3, -2)
    return own + _by_time(y, length)


def wkv7(r: Tensor, k: Tensor, v: Tensor, g: Tensor, a: Tensor, b: Tensor, starts: Tensor | None, size: int) -> Tensor:
    """Here |g| < 0.61, so over 64 tokens e^-sum stays below e^39 and plain factoring is safe in fp32."""
    length = r.shape[1]
    r, k, v, g, a, b = (_by_head_and_chunk(x, size) for x in (r, k, v, g, a, b))
    # Segments are counted within each chunk; 0 is the one that the entering state belongs to.
    segments = _split_time(r.new_zeros(1, length) if starts is None else starts.to(r.dtype), size).cumsum(-1)[:, None]
    sees = visibility(segments.flatten(0, 2)).view(*segments.shape, size)
    sees_earlier, sees_state = sees.tril(-1), (segments == 0)[..., None]

    decayed = g.cumsum(-2)
    shrunk, grown = decayed.exp(), (-decayed).exp()
    r, a, k, b = r * shrunk, a * (decayed - g).exp(), k * grown, b * grown
    # What each token reads along `a` depends on what those before it wrote: a triangular system. Its inverse by
    # repeated squaring would be quicker, but overflows when a key repeats.
    identity = torch.eye(size, dtype=r.dtype, device=r.device)
    inverse = torch.linalg.solve_triangular(-(a @ b.mT) * sees_earlier, identity, upper=False, unitriangular=True)
    from_chunk, readers = inverse @ ((a @ k.mT) * sees_earlier) @ v, inverse @ (a * sees_state)

    at_end = shrunk[..., -1:, :]
    kept, to_end = (at_end * sees_state[..., -1:, :]).mT, at_end * sees[..., -1, :, None]
    entering, read = states_and_readings(kept, (k * to_end).mT @ v, from_chunk, readers, b * to_end)
    y = (r * sees_state) @ entering + ((r @ b.mT) * sees) @ read + ((r @ k.mT) * sees) @ v
    return _by_time(y, length)


def chunk_size(length: int, device: torch.device) -> int:
    """The `size` of the chunks of `wkv6` and `wkv7`, which is a power of two."""
    return min(_GPU_CHUNK if device.type == "cuda" else cpu.WKV_CHUNK, 1 << (length - 1).bit_length())


def _segment_ends(starts: Tensor) -> Tensor:
    """A segment's last token leaves nothing in the state, so the next segment starts from an empty one."""
    return F.pad(starts[:, 1:], (0, 1))


def _split_time(x: Tensor, size: int) -> Tensor:
    """[batch, time, ...] to [batch, chunks, size, ...]."""
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % size)).unflatten(1, (-1, size))


def _by_head_and_chunk(x: Tensor, size: int) -> Tensor:
    """[batch, time, heads, head_size] to [batch, heads, chunks, size, head_size]."""
    return _split_time(x, size).permute(0, 3, 1, 2, 4).contiguous()


def _by_time(y: Tensor, length: int) -> Tensor:
    return y.flatten(2, 3)[:, :, :length].transpose(1, 2)


def _sum_before(g: Tensor) -> Tensor:
    """The exclusive cumulative sum. Subtracting `g` from the inclusive one would lose precision."""
    return F.pad(g[..., :-1, :], (0, 0, 1, 0)).cumsum(-2)


def _sum_after(g: Tensor) -> Tensor:
    return _sum_before(g.flip(-2)).flip(-2)


# The loops below run along axis 2. They are custom operators, so that `torch.compile` does not unroll them.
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
