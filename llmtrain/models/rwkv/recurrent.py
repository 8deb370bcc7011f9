"""The WKV operators one token at a time: the reference for the faster forms, and what generation runs.

Inputs are [batch, time, heads, head_size], or in version 4 [batch, time, width]. `g` is the logarithm of a step's
decay. `starts`, [batch, time], marks the tokens that begin a new segment and so find the state empty.
Each returns its outputs and its last state.
"""

import torch
from torch import Tensor

# Stands for log(0), and stays finite when it is added to itself.
LOG_ZERO = -1e30


def wkv4(
    k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state is a numerator and a denominator, each divided by e^exponent, since keys can be too large for `exp`."""
    empty = k.new_zeros(3, *k[:, 0].shape)
    empty[2] = LOG_ZERO
    state, outputs = empty if state is None else state, []
    for t in range(k.shape[1]):
        if starts is not None:
            state = torch.where(starts[:, t, None], empty, state)
        numerator, denominator, exponent = state
        top = torch.maximum(exponent, u + k[:, t]).detach()
        past, now = (exponent - top).exp(), (u + k[:, t] - top).exp()
        outputs.append((past * numerator + now * v[:, t]) / (past * denominator + now))
        top = torch.maximum(exponent + g, k[:, t]).detach()
        past, now = (exponent + g - top).exp(), (k[:, t] - top).exp()
        state = torch.stack([past * numerator + now * v[:, t], past * denominator + now, top])
    return torch.stack(outputs, 1), state


def wkv6(
    r: Tensor, k: Tensor, v: Tensor, g: Tensor, u: Tensor, starts: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Also version 5, whose `g` is the same at every token. The state is [batch, heads, key, value]."""
    state, outputs = _or_empty(state, r), []
    for t in range(r.shape[1]):
        state = _reset(state, starts, t)
        written = k[:, t, :, :, None] * v[:, t, :, None, :]
        outputs.append((r[:, t, :, None, :] @ (state + u[:, :, None] * written)).squeeze(-2))
        state = g[:, t, :, :, None].exp() * state + written
    return torch.stack(outputs, 1), state


def wkv7(
    r: Tensor, k: Tensor, v: Tensor, g: Tensor, a: Tensor, b: Tensor, starts: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each token reads the state along `a` and writes that back along `b`. The state is [batch, heads, value, key]."""
    state, outputs = _or_empty(state, r), []
    for t in range(r.shape[1]):
        state = _reset(state, starts, t)
        rewritten = (state @ a[:, t, :, :, None]) * b[:, t, :, None, :]
        state = state * g[:, t, :, None, :].exp() + rewritten + v[:, t, :, :, None] * k[:, t, :, None, :]
        outputs.append((state @ r[:, t, :, :, None]).squeeze(-1))
    return torch.stack(outputs, 1), state


def _or_empty(state: Tensor | None, r: Tensor) -> Tensor:
    batch, _, heads, size = r.shape
    return r.new_zeros(batch, heads, size, size) if state is None else state


def _reset(state: Tensor, starts: Tensor | None, t: int) -> Tensor:
    return state if starts is None else state.masked_fill(starts[:, t, None, None, None], 0)
