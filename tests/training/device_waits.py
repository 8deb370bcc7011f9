"""Finds, on a CPU, the operations that would make the host wait for a GPU.

A tensor counts as being on the device if it was created with a `torch.device`, moved to one, or computed from such a
tensor. The host may read its values only from a non-blocking copy, and only in a later step.
"""

import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmtrain.training.loop import Trainer

aten = torch.ops.aten
READS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}
UPLOADS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.to}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def storages(tree):
    leaves = (leaf._local_tensor if isinstance(leaf, DTensor) else leaf for leaf in tree_leaves(tree))
    return [leaf.untyped_storage() for leaf in leaves if type(leaf) in (Tensor, torch.nn.Parameter)]


def is_on_device(tree):
    return any(getattr(storage, "is_on_device", False) for storage in storages(tree))


def put_on_device(tree):
    for storage in storages(tree):
        storage.is_on_device = True


class Waits:
    def __init__(self):
        self.step, self.by_step = 0, {}

    def add(self, operation):
        frame = [frame for frame in traceback.extract_stack() if "/llmtrain/" in frame.filename][-1]
        self.by_step.setdefault(self.step, []).append(f"{operation} in {Path(frame.filename).name}:{frame.lineno}")

    def read(self, operation, tree):
        if is_on_device(tree) or self.is_in_flight(tree):
            self.add(operation)

    def start_copy(self, tree):
        for storage in storages(tree):
            storage.copied_at = self.step

    def is_in_flight(self, tree):
        return any(getattr(storage, "copied_at", None) == self.step for storage in storages(tree))


class _Functions(TorchFunctionMode):
    """Sees the copies between host and device, which on a CPU do nothing and so never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        if function in READS or (function is Tensor.to and "cpu" in [one for one in given if isinstance(one, str)]):
            self._waits.read(function.__name__, args[0])
        to_device = function is Tensor.new_tensor and is_on_device(args[0])
        to_device |= any(isinstance(one, torch.device) for one in given)
        source = args[function is Tensor.new_tensor] if args else None
        if to_device and function in UPLOADS and not is_on_device(source):
            if not kwargs.get("non_blocking"):
                self._waits.add(f"a blocking {function.__name__}")
            kwargs = kwargs | {"copy": True} if function is Tensor.to else kwargs
        result = function(*args, **kwargs)
        if to_device:
            put_on_device(result)
        return result


class _Operators(TorchDispatchMode):
    """Follows the device's tensors through every operator, including those of the backward pass."""

    def __init__(self, waits):
        super().__init__()
        self._waits = waits

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # A DTensor comes back here with its local tensor.
        kwargs = kwargs or {}
        if operator.overloadpacket in INDEXING:
            self._waits.read("a mask", [index for index in args[1] if index is not None and index.dtype == torch.bool])
        elif DEPENDS_ON_VALUES & set(operator.tags):
            self._waits.read(operator, args)
        result = operator(*args, **kwargs)
        if operator is aten.copy_.default and is_on_device(args[0]) != is_on_device(args[1]):
            if not any(args[2:]):
                self._waits.add("a blocking copy_")
            self._waits.start_copy(args[0])
        # `_Functions` is off during the backward pass, so it misses the tensors that are created there.
        elif is_on_device([args, kwargs]) or torch._C._current_graph_task_id() != -1:
            put_on_device(result)
        elif self._waits.is_in_flight(args):
            self._waits.start_copy(result)
        return result


@contextmanager
def recording_waits():
    """Yield the waits of each step of the runs in the block. A step lasts until the next one begins."""
    waits, real = Waits(), Trainer.train_step

    def train_step(trainer, step):
        waits.step = step
        return real(trainer, step)

    with patch.object(Trainer, "train_step", train_step), _Functions(waits), _Operators(waits):
        yield waits.by_step
