"""Replacements, during a simulation, for the few functions that need real values or a real GPU, or are slow.

Fake tensors are on the CPU, since autograd refuses a device that the machine lacks. Each replacement keeps in memory
what the original would.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.pipelining import PipelineStage

from llmtrain.engine import replicated
from llmtrain.models.decoder import experts
from llmtrain.models.layers import attention
from llmtrain.models.rwkv.operator import Wkv
from llmtrain.system import cpu

_attention = F.scaled_dot_product_attention


@contextmanager
def standing_in_for(device: torch.device) -> Iterator[None]:
    replacements: list[tuple[Any, str, Any]] = [
        (attention.Documents, "of", _one_document_per_sequence),
        (experts, "_rows_by_rank", _evenly_routed),
        (replicated, "DistributedDataParallel", _Replica),
        (dist, "batch_isend_irecv", lambda operations: [_Message(operations)]),
        # The stages vote on whether they all know their shapes, and ours do.
        (PipelineStage, "_warmup_backward_result", lambda *_, **__: np.ones(1)),
        (_fsdp_param, "_chunk_with_empty", _shards),
        (cpu, "release_freed_memory", lambda: None),
    ]
    if device.type == "cuda":
        replacements += [
            (F, "rms_norm", lambda x, shape, weight=None, eps=None: _FusedNorm.apply(x, weight)),
            (F, "dropout", _fused_dropout),
            (F, "scaled_dot_product_attention", _fused_attention),
            (attention, "_attend_varlen", _attend_varlen),
            (attention, "_has_flash", lambda *_: True),
            (Wkv, "use_kernels", lambda *_: "they need a real GPU"),
        ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement, create=owner is PipelineStage))
        yield


def _one_document_per_sequence(segments: Tensor, pad: Any = None) -> attention.Documents:
    """Fused attention needs the same memory wherever the documents end."""
    segments = pad(segments, -1) if pad else segments
    return attention.Documents([segments.shape[1]] * len(segments), segments.new_empty(len(segments) + 1))


def _evenly_routed(leaving: Tensor, arriving: Tensor, rows: int) -> list[list[int]]:
    return [[len(part) for part in np.array_split(range(rows), len(leaving))]] * 2


def _shards(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
    """FSDP cuts each parameter for every rank, which takes minutes on fake tensors. Equal shards can be one tensor."""
    size = -(-tensor.shape[dim] // num_chunks)
    full, rest = divmod(tensor.shape[dim], size)
    shards = [tensor.narrow(dim, 0, size)] * full + [tensor.narrow(dim, 0, rest)] * bool(rest)
    return shards + [tensor.new_empty(0)] * (num_chunks - len(shards))


class _Replica(nn.Module):
    """DistributedDataParallel reads values when it sorts its buckets. These take the memory of the gradients."""

    def __init__(self, module: nn.Module, **_: Any) -> None:
        super().__init__()
        self.module, self.no_sync = module, ExitStack

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.module(*inputs)


class _Message:
    """A send or a receive, which holds its tensors for as long as someone holds it."""

    def __init__(self, operations: list[dist.P2POp]) -> None:
        self._operations = operations

    def wait(self) -> None:
        pass


class _FusedNorm(torch.autograd.Function):
    """A GPU's RMS norm keeps its input and one number per token. A CPU's keeps fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors[:2], ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if is_needed else None for tensor, is_needed in pairs)


def _fused_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU keeps a mask of one byte per element."""
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """A GPU's kernel does dropout without keeping the scores, but in fp32 it has no grouped-query attention."""
    if q.dtype == torch.float32 and (group := q.shape[-3] // k.shape[-3]) > 1:
        k, v = k.repeat_interleave(group, -3), v.repeat_interleave(group, -3)
    options["dropout_p"] = 0.0
    return _attention(q, k, v, **options)


def _attend_varlen(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, documents: attention.Documents, window: int
) -> Tensor:
    """A GPU attends to all documents in one call, with the key and value heads repeated."""
    k, v = attention._repeat_kv(q, k, v)
    return attention.attend(q[None], k[None], v[None], dropout)[0]
