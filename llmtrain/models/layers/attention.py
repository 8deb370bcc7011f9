"""Causal attention, fused or (on a CPU) in tiles. Packed documents use variable-length attention, with no mask."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.models.options import RunOptions
from llmtrain.system import cpu
from llmtrain.system.console import logger
from llmtrain.system.transfers import on_host, upload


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


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents | None = None) -> Tensor:
    """Tensors are [batch, time, heads, head_size]. Keys may have fewer heads, and may start before the queries."""
    if documents is not None:
        return _within_documents(q, k, v, dropout, documents)
    if q.is_cuda and q.dtype == torch.float32:  # CUDA's kernel for fp32 has no grouped-query attention.
        k, v = _repeat_kv(q, k, v)
    queries, keys = q.shape[1], k.shape[1]
    mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries) if 1 < queries < keys else None
    return F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=queries == keys,
        enable_gqa=q.shape[2] != k.shape[2],
    ).transpose(1, 2)


def uses_tiles(options: RunOptions) -> bool:
    is_possible = options.device.type == "cpu" and not options.is_packed
    return is_possible and cpu.prefers_tiled_attention(options.seq_len, options.dtype, options.compile)


def attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Unfused attention. Each tile of queries skips the keys after it. The backward pass stores the probabilities."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q * q.shape[-1] ** -0.5, *_repeat_kv(q, k, v)))
    positions, tiles = torch.arange(q.shape[2], device=q.device), []
    for start in range(0, len(positions), cpu.ATTENTION_TILE):
        tile, seen = slice(start, start + cpu.ATTENTION_TILE), slice(start + cpu.ATTENTION_TILE)
        scores = (q[:, :, tile] @ k[:, :, seen].mT).masked_fill(positions[seen] > positions[tile, None], -torch.inf)
        tiles.append((F.dropout(scores.softmax(-1), dropout) @ v[:, :, seen]).transpose(1, 2))
    return torch.cat(tiles, 1)


def score_bytes(options: RunOptions, heads: int, *, has_dropout: bool, may_tile: bool = False) -> int:
    """The bytes per token of attention scores that one layer keeps for the backward pass."""
    if may_tile and uses_tiles(options):
        return options.dtype.itemsize * (3 if has_dropout else 1) * heads * (options.seq_len + cpu.ATTENTION_TILE) // 2
    return cpu.DROPOUT_BYTES_PER_SCORE * heads * options.seq_len if has_dropout and options.device.type == "cpu" else 0


@torch.compiler.disable  # The lengths differ from batch to batch.
def _within_documents(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    has_kernel = q.is_cuda and not dropout and _flash_works(q.shape[-1], v.dtype, q.device)
    form = _attend_varlen if has_kernel else _attend_per_document
    return form(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dropout, documents).view(q.shape)


def _attend_per_document(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    parts = zip(*(x[None].split(documents.lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(q, k, v, dropout) for q, k, v in parts], 1)[0]


def _attend_varlen(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    edges, longest = documents.edges, max(documents.lengths)
    mixed = varlen_attn(q, *_repeat_kv(q, k, v), edges, edges, longest, longest, window_size=(-1, 0))
    assert isinstance(mixed, Tensor)
    return mixed


def _repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[-2] // k.shape[-2]
    return (k.repeat_interleave(group, -2), v.repeat_interleave(group, -2)) if group > 1 else (k, v)


@cache
def _flash_works(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this GPU has variable-length flash attention, and it agrees with attending to each document alone."""
    if dtype == torch.float32:
        return False
    inputs = torch.randn(3, 96, 2, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    documents = Documents.of((torch.arange(96, device=device) // 40)[None])
    try:
        with torch.no_grad():
            q, k, v = inputs
            flash, plain = (form(q, k, v, 0.0, documents) for form in (_attend_varlen, _attend_per_document))
        torch.testing.assert_close(flash, plain, atol=0.05, rtol=0.05)
    except Exception as error:  # An old GPU, an odd head size and a build without the kernel each raise differently.
        logger.warning(f"Packed documents are attended to one by one, which is slower: {first_line(error)}.")
        return False
    return True


def visibility(segments: Tensor) -> Tensor:
    """A [batch, time, time] mask that lets a token see itself and the earlier tokens of its own segment."""
    return (segments[:, :, None] == segments[:, None, :]).tril()
