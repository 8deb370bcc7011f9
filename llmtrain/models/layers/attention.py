"""Causal attention in fused kernels. Packed documents are told apart by their lengths, with no mask."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from llmtrain.errors import first_line
from llmtrain.models.options import RunOptions
from llmtrain.system.hardware import is_fast
from llmtrain.system.log import logger

_TILE = 128
_LONGEST_IN_TILES = 512


@dataclass(frozen=True)
class Documents:
    """The documents in a batch whose rows are laid end to end."""

    lengths: list[int]
    edges: Tensor

    @staticmethod
    def of(segments: Tensor) -> "Documents":
        starts = F.pad(segments[:, 1:] != segments[:, :-1], (1, 0), value=True).flatten().nonzero()[:, 0]
        edges = F.pad(starts, (0, 1), value=segments.numel()).int()
        return Documents(edges.diff().tolist(), edges)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents | None = None) -> Tensor:
    """Tensors are [batch, time, heads, head_size]. Keys may have fewer heads, and may start before the queries."""
    if documents is not None:
        return _within_documents(q, k, v, dropout, documents)
    if q.is_cuda and q.dtype == torch.float32:  # CUDA's kernel for fp32 takes no groups.
        k, v = _for_every_head(q, k, v)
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


def is_quicker_in_tiles(options: RunOptions) -> bool:
    """A CPU's fused kernel takes 512 keys at a time, so up to that length it computes the masked half as well."""
    dtype = options.dtype
    is_short = _TILE < options.seq_len <= _LONGEST_IN_TILES and not options.is_packed
    has_quick_softmax = options.compile or dtype != torch.float32
    return options.device.type == "cpu" and is_short and has_quick_softmax and is_fast(dtype, options.device)


def attend_in_tiles(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """Plain products, each of a tile of queries with the keys up to its end. The probabilities are kept."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q * q.shape[-1] ** -0.5, *_for_every_head(q, k, v)))
    places, tiles = torch.arange(q.shape[2], device=q.device), []
    for start in range(0, len(places), _TILE):
        tile, seen = slice(start, start + _TILE), slice(start + _TILE)
        scores = (q[:, :, tile] @ k[:, :, seen].mT).masked_fill(places[seen] > places[tile, None], -torch.inf)
        tiles.append((F.dropout(scores.softmax(-1), dropout) @ v[:, :, seen]).transpose(1, 2))
    return torch.cat(tiles, 1)


def score_bytes(options: RunOptions, heads: int, *, drops: bool, may_tile: bool = False) -> int:
    """What one layer's attention keeps of its scores, for each token."""
    length = options.seq_len
    if may_tile and is_quicker_in_tiles(options):
        return options.dtype.itemsize * (3 if drops else 1) * heads * (length + _TILE) // 2
    return 9 * heads * length if drops and options.device.type == "cpu" else 0  # The fused kernel has no dropout there.


@torch.compiler.disable  # The lengths differ from batch to batch.
def _within_documents(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    has_kernel = q.is_cuda and not dropout and _flash_works(q.shape[-1], v.dtype, q.device)
    form = _by_flash if has_kernel else _one_by_one
    return form(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dropout, documents).view(q.shape)


def _one_by_one(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    parts = zip(*(x[None].split(documents.lengths, 1) for x in (q, k, v)), strict=True)
    return torch.cat([attend(q, k, v, dropout) for q, k, v in parts], 1)[0]


def _by_flash(q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: Documents) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    edges, longest = documents.edges, max(documents.lengths)
    mixed = varlen_attn(q, *_for_every_head(q, k, v), edges, edges, longest, longest, window_size=(-1, 0))
    assert isinstance(mixed, Tensor)
    return mixed


def _for_every_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[-2] // k.shape[-2]
    return (k.repeat_interleave(group, -2), v.repeat_interleave(group, -2)) if group > 1 else (k, v)


@cache
def _flash_works(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this GPU has the kernel for many lengths at once, and it gives what the documents give one by one."""
    if dtype == torch.float32:
        return False
    inputs = torch.randn(3, 96, 2, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    documents = Documents.of((torch.arange(96, device=device) // 40)[None])
    try:
        with torch.no_grad():
            q, k, v = inputs
            flash, plain = (form(q, k, v, 0.0, documents) for form in (_by_flash, _one_by_one))
        torch.testing.assert_close(flash, plain, atol=0.05, rtol=0.05)
    except Exception as error:  # An old GPU, an odd head size and a build without the kernel each fail otherwise.
        logger.warning(f"Packed documents are attended to one by one, which is slower: {first_line(error)}.")
        return False
    return True


def visibility(segments: Tensor) -> Tensor:
    """[batch, time, time]: whether a token may see another, which it may if that is earlier in its own segment."""
    return (segments[:, :, None] == segments[:, None, :]).tril()
