"""Runs code on fake tensors, which have shapes but no values, and counts the bytes that real ones would take."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class MemoryCounter(TorchDispatchMode):
    """Follows the storage of every fake tensor from the operator that returns it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # It comes back here with its local tensor.
            return NotImplemented
        if func is torch.ops._c10d_functional.wait_tensor.default:  # Only the fake one returns a copy.
            return args[0]
        if _only_writes_values(func):
            return args[0] if func._schema.returns else None
        if func is torch.ops.aten.mm.dtype:  # The fake operator insists on a GPU.
            result = args[0].new_empty(len(args[0]), args[1].shape[1], dtype=args[2])
        else:
            result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._follow(tensor)
        return result

    def resized(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self._sizes:
            self._live += storage.nbytes() - self._sizes[id(storage)]
            self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self._live)

    def _follow(self, tensor: Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._freed, id(storage))
            self.resized(storage)

    def _freed(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


@cache
def _only_writes_values(func: Any) -> bool:
    """Such an operator allocates nothing, so it is skipped, which saves time."""
    name = func.overloadpacket.__name__
    if func.namespace == "fsdp":
        return name in ("chunk_cat", "split_with_sizes_copy")
    return func.namespace == "aten" and name in ("copy_", "add_", "mul_", "_foreach_copy_", "_fused_adamw_")


@contextmanager
def counting_fake_tensors() -> Iterator[MemoryCounter]:
    counter, resize = MemoryCounter(), torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        """FSDP frees and refills the gathered weights in this way, which is no operator."""
        resize(storage, size)
        counter.resized(storage)

    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with patch.object(torch.UntypedStorage, "resize_", counted_resize), fake, counter:
        yield counter
