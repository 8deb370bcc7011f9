"""One rank's part of each step's batch, as tensors, read ahead of the step that needs it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from llmtrain.data.corpus import Corpus
from llmtrain.data.order import Order
from llmtrain.data.samples import Samples
from llmtrain.placement import Placement

_STEPS_AHEAD = 2


class Batch(NamedTuple):
    tokens: torch.Tensor
    """[rows, seq_len + 1]: the inputs, and one place on, the targets."""
    weights: torch.Tensor
    """[rows, seq_len]: each target's weight in the loss; 0 on padding."""

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is sliced. Every pass on every rank has the same shape, so nothing hangs or recompiles."""

    global_size: int
    world_size: int
    passes: int
    rows: int
    """Of one pass; those past the end of the batch are padding."""

    @staticmethod
    def of(global_size: int, world_size: int, most_rows: int) -> "BatchLayout":
        each_rank = -(-global_size // world_size)
        passes = -(-each_rank // most_rows)
        return BatchLayout(global_size, world_size, passes, rows=-(-each_rank // passes))

    @property
    def padding(self) -> int:
        return self.world_size * self.passes * self.rows - self.global_size


class Batches:
    def __init__(
        self, corpus: Corpus, order: Order, layout: BatchLayout, vocab_size: int, place: Placement, *, pinned: bool
    ) -> None:
        self._corpus, self._order, self._layout = corpus, order, layout
        self._vocab_size, self._place, self._pinned = vocab_size, place, pinned
        self._seq_len = corpus.training[0].seq_len
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="llmtrain-data")
        self._ahead: dict[int, Future[list[Batch]]] = {}

    def training(self, step: int) -> list[Batch]:
        """This rank's micro-batches of `step`."""
        current = self._request(step)
        self._ahead = {later: self._request(later) for later in range(step + 1, step + 1 + _STEPS_AHEAD)}
        return current.result()

    def failure(self, step: int) -> BaseException | None:
        """What will go wrong when `step` is read, so that the steps before it can be saved first."""
        return self._request(step).exception()

    def validation(self, max_tokens: int) -> Iterator[Batch]:
        """This rank's part of the validation samples, spread evenly over them if there are more than `max_tokens`."""
        sources = self._corpus.validation
        total = sum(map(len, sources))
        wanted = min(total, max(max_tokens // self._seq_len, 1)) if max_tokens else total
        chosen = []
        for samples in sources:
            count = max(len(samples) * wanted // total, 1)
            chosen += [(samples, index * len(samples) // count) for index in range(count)]
        layout = BatchLayout.of(len(chosen), self._place.world_size, self._layout.rows)
        return self._collate(chosen[self._place.rank :: self._place.world_size], layout)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _request(self, step: int) -> Future[list[Batch]]:
        if step not in self._ahead:
            self._ahead[step] = self._reader.submit(self._read_step, step)
        return self._ahead[step]

    def _read_step(self, step: int) -> list[Batch]:
        rows = range(self._place.rank, self._layout.global_size, self._place.world_size)
        drawn = (self._order.sample(step, row) for row in rows)
        return list(self._collate([(self._corpus.training[source], number) for source, number in drawn], self._layout))

    def _collate(self, mine: Sequence[tuple[Samples, int]], layout: BatchLayout) -> Iterator[Batch]:
        for first in range(0, layout.passes * layout.rows, layout.rows):
            tokens = np.zeros((layout.rows, self._seq_len + 1), np.int64)
            weights = np.zeros((layout.rows, self._seq_len), np.float32)
            for row, (samples, number) in enumerate(mine[first : first + layout.rows]):
                ids = samples.read(number, self._vocab_size)
                tokens[row, : len(ids)] = ids
                weights[row, : len(ids) - 1] = 1
            tensors = map(torch.from_numpy, (tokens, weights))
            yield Batch(*(tensor.pin_memory() if self._pinned else tensor for tensor in tensors))
