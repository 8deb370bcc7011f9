"""Causal attention, fused or (on a CPU) in tiles. Packed documents use variable-length attention, with no mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.models.layers.cpu import tiles as cpu_tiles
from llmtrain.models.options import RunOptions
from llmtrain.system import cpu
from llmtrain.system.console import logger
from llmtrain.system.transfers import on_host, upload

_WINDOW_TILE = 512


@dataclass(frozen=True)
class Documents:
    """The documents of a batch, with its sequences laid end to end."""

    lengths: list[int]
    edges: Tensor  # The cumulative lengths, which flash attention calls `cu_seqlens`.

    @staticmethod
    def of(segments: Tensor, pad: Callable[[Tensor, int], Tensor] | None = None) -> "Documents":
        """This works on the host's copy, so pass the batch's own `segments`, and the function that pads them."""
        ids = pad(on_host(segments), -1) if pad else on_host(segments)
        starts = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True).flatten().nonzero()[:, 0]
        edges = F.pad(starts, (0, 1), value=ids.numel()).int()
        return Documents(edges.diff().tolist(), upload(edges, segments.device))


def attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents | None = None, window: int = 0
) -> Tensor:
    """Tensors are [batch, time, heads, head_size]. Keys may have fewer heads, and may start before the queries.

    Unless `window` is 0, a query sees only that many keys, its own included.
    """
    if documents is not None:
        return _within_documents(q, k, v, dropout, documents, window)
    queries, keys = q.shape[1], k.shape[1]
    if 0 < window < keys:
        return _within_window(q, k, v, dropout, window)
    mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if 1 < queries < keys else None
    return _attend_fused(q, k, v, dropout, mask)


def attend_past_padding(q: Tensor, k: Tensor, v: Tensor, padding: Tensor, window: int) -> Tensor:
    """The same without each row's first `padding` keys. Padding sees itself, so that its outputs are finite."""
    keys = torch.arange(k.shape[1], device=q.device)
    distance = keys[-q.shape[1] :, None] - keys
    is_visible = (distance > 0) & (distance < (window or len(keys))) & (keys >= padding[:, None, None, None])
    return _attend_fused(q, k, v, 0.0, is_visible | (distance == 0))


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    # Of CUDA's fused kernels, the one for fp32 and for masks has no grouped-query attention.
    if q.is_cuda and (q.dtype == torch.float32 or mask is not None):
        k, v = _repeat_kv(q, k, v)
    return F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None and q.shape[1] == k.shape[1],
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def uses_tiles(options: RunOptions) -> bool:
    is_possible = options.device.type == "cpu" and not options.is_packed
    return is_possible and cpu.prefers_tiled_attention(options.seq_len, options.dtype, options.compile)


def attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Unfused attention. Each tile of queries skips the keys after it. The backward pass stores the probabilities."""
    if not dropout and v.dtype == torch.float32 and cpu_tiles.is_preferred():
        return cpu_tiles.attend(q, k, v)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q * q.shape[-1] ** -0.5, *_repeat_kv(q, k, v)))
    length, tiles = q.shape[2], []
    mask = v.new_full((length, length), -torch.inf).triu(1)  # Adding it is faster than `masked_fill`.
    for start in range(0, length, cpu.ATTENTION_TILE):
        tile, seen = slice(start, start + cpu.ATTENTION_TILE), slice(start + cpu.ATTENTION_TILE)
        scores = q[:, :, tile] @ k[:, :, seen].mT + mask[tile, seen]
        tiles.append((F.dropout(scores.softmax(-1), dropout) @ v[:, :, seen]).transpose(1, 2))
    return torch.cat(tiles, 1)


def score_bytes(options: RunOptions, heads: int, *, has_dropout: bool, may_tile: bool = False) -> int:
    """The bytes per token of attention scores that one layer keeps for the backward pass."""
    if may_tile and uses_tiles(options):
        return options.dtype.itemsize * (3 if has_dropout else 1) * heads * (options.seq_len + cpu.ATTENTION_TILE) // 2
    return cpu.DROPOUT_BYTES_PER_SCORE * heads * options.seq_len if has_dropout and options.device.type == "cpu" else 0


@torch.compiler.disable  # The lengths differ from batch to batch.
def _within_documents(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents, window: int) -> Tensor:
    form = _attend_varlen if _has_flash(q, v, dropout) else _attend_per_document
    return form(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dropout, documents, window).view(q.shape)


@torch.compiler.disable  # Compiling would unroll the loop over the tiles.
def _within_window(q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int) -> Tensor:
    """The cost is linear in the length. Without flash attention, each tile of queries gets only the keys near it."""
    batch, queries, keys = *q.shape[:2], k.shape[1]
    if queries == keys and _has_flash(q, v, dropout):
        edges = torch.arange(0, (batch + 1) * keys, keys, dtype=torch.int32, device=q.device)
        return _within_documents(q, k, v, dropout, Documents([keys] * batch, edges), window)
    size = min(queries, _WINDOW_TILE)
    is_visible = q.new_ones(size, size + window - 1, dtype=torch.bool).triu().tril(window - 1)
    band, tiles = q.new_zeros(is_visible.shape).masked_fill(~is_visible, -torch.inf), []
    for number, tile in enumerate(q.split(size, 1)):
        stop = keys - queries + number * size + tile.shape[1]
        start = stop - tile.shape[1] - window + 1
        seen, mask = slice(max(start, 0), stop), band[: tile.shape[1], max(-start, 0) : stop - start]
        tiles.append(_attend_fused(tile, k[:, seen], v[:, seen], dropout, mask))
    return torch.cat(tiles, 1)


def _has_flash(q: Tensor, v: Tensor, dropout: float) -> bool:
    return q.is_cuda and not dropout and _flash_works(q.shape[-1], v.dtype, q.device)


def _attend_per_document(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents, window: int) -> Tensor:
    parts = zip(*(x[None].split(documents.lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(q, k, v, dropout, window=window) for q, k, v in parts], 1)[0]


def _attend_varlen(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents, window: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    edges, longest = documents.edges, max(documents.lengths)
    mixed = varlen_attn(q, *_repeat_kv(q, k, v), edges, edges, longest, longest, window_size=(window - 1, 0))
    assert isinstance(mixed, Tensor)
    return mixed


def _repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[-2] // k.shape[-2]
    return (k.repeat_interleave(group, -2), v.repeat_interleave(group, -2)) if group > 1 else (k, v)


@cache
def _flash_works(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this GPU has variable-length flash attention, and it agrees with masked attention."""
    if dtype == torch.float32:
        return False
    inputs = torch.randn(3, 96, 2, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    segments = (torch.arange(96, device=device) // 40)[None]
    documents = Documents.of(segments)
    try:
        with torch.no_grad():
            q, k, v = inputs
            for window in (0, 5):
                causal = visibility(segments).triu(1 - (window or 96))[:, None]
                plain = _attend_fused(q[None], k[None], v[None], 0.0, causal)[0]
                torch.testing.assert_close(_attend_varlen(q, k, v, 0.0, documents, window), plain, atol=0.05, rtol=0.05)
    except Exception as error:  # An old GPU, an odd head size and a build without the kernel each raise differently.
        logger.warning(f"Packed documents and sliding windows get no flash attention here: {first_line(error)}.")
        return False
    return True


def visibility(segments: Tensor) -> Tensor:
    """A [batch, time, time] mask that lets a token see itself and the earlier tokens of its own segment."""
    return (segments[:, :, None] == segments[:, None, :]).tril()
