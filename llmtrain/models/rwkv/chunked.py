"""The WKV operators for training: all chunks of time at once, then a short loop across them. Memory is linear in time.

The arguments are those of `recurrent.py`. Time is padded at its end, where it cannot affect an earlier output.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.models.layers.attention import visibility
from llmtrain.models.rwkv.recurrent import LOG_ZERO
from llmtrain.models.rwkv.scan import maxima_before, states_and_readings, states_before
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
