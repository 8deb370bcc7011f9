"""One rank's part of each step's batch, as tensors, read ahead of the step that needs it."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from llmtrain.data.corpus import Corpus
from llmtrain.data.order import Order, Phase
from llmtrain.data.samples import Samples
from llmtrain.errors import InputError
from llmtrain.system.rank_info import RankInfo

_STEPS_AHEAD = 2

Chosen = Sequence[tuple[Samples, int]]


class Batch(NamedTuple):
    tokens: torch.Tensor
    """[rows, seq_len + 1]: the inputs, and one place on, the targets."""
    weights: torch.Tensor
    """[rows, seq_len]: each target's weight in the loss; 0 on padding."""
    segments: torch.Tensor | None = None
    """[rows, seq_len]: each input's document, where they must not see each other."""

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(None if tensor is None else tensor.to(device, non_blocking=True) for tensor in self)


@dataclass(frozen=True)
class Collator:
    seq_len: int
    vocab_size: int
    masked: bool
    pads: bool = True
    """To `seq_len`, so that every pass has one shape; else only to the longest sample."""
    pinned: bool = False

    def batch(self, chosen: Chosen, rows: int) -> Batch:
        read = [samples.read(number, self.vocab_size, masked=self.masked) for samples, number in chosen]
        length = self.seq_len if self.pads else max(len(sample.weights) for sample in read)
        tokens, weights = np.zeros((rows, length + 1), np.int64), np.zeros((rows, length), np.float32)
        segments = np.full((rows, length), length, np.int64)  # Padding is a segment after all others.
        for row, sample in enumerate(read):
            size = len(sample.weights)
            tokens[row, : size + 1], weights[row, :size], segments[row, :size] = sample
        tensors = map(torch.from_numpy, (tokens, weights, segments) if self.masked else (tokens, weights))
        return Batch(*(tensor.pin_memory() if self.pinned else tensor for tensor in tensors))


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is split. Every micro-batch on every rank has one shape, so nothing hangs or recompiles."""

    global_batch_size: int
    data_parallel_size: int
    accumulation_steps: int
    micro_batch_size: int

    @staticmethod
    def of(global_batch_size: int, data_parallel_size: int, max_micro_batch_size: int) -> "BatchLayout":
        per_rank = -(-global_batch_size // data_parallel_size)
        steps = -(-per_rank // max_micro_batch_size)
        return BatchLayout(global_batch_size, data_parallel_size, steps, micro_batch_size=-(-per_rank // steps))

    @property
    def padding(self) -> int:
        """The sequences of weight zero that fill the last micro-batches."""
        return self.data_parallel_size * self.accumulation_steps * self.micro_batch_size - self.global_batch_size


class Batches:
    def __init__(self, corpus: Corpus, order: Order, layout: BatchLayout, collator: Collator, place: RankInfo) -> None:
        self._corpus, self._order, self._layout, self._collator, self._place = corpus, order, layout, collator, place
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="llmtrain-data")
        self._ahead: dict[int, Future[list[Batch]]] = {}
        self._waited = 0.0

    def training(self, step: int) -> list[Batch]:
        """This rank's micro-batches of `step`."""
        current = self._request(step)
        self._ahead = {later: self._request(later) for later in range(step + 1, step + 1 + _STEPS_AHEAD)}
        return self._awaited(current).result()

    def failure(self, step: int) -> BaseException | None:
        """What will go wrong when `step` is read, so that the steps before it can be saved first."""
        return self._awaited(self._request(step)).exception()

    def take_waited_seconds(self) -> float:
        """How long training has waited for its data since the last call."""
        waited, self._waited = self._waited, 0.0
        return waited

    def validation(self, max_tokens: int) -> Iterator[tuple[str, Iterator[Batch]]]:
        """Each source's name and this rank's part of its samples, spread evenly if there are more than `max_tokens`."""
        sources = self._corpus.validation
        total = sum(map(len, sources))
        wanted = min(total, max(max_tokens // self._collator.seq_len, 1)) if max_tokens else total
        for samples in sources:
            count = max(len(samples) * wanted // total, 1)
            chosen = [(samples, index * len(samples) // count) for index in range(count)]
            layout = BatchLayout.of(count, self._place.world_size, self._layout.micro_batch_size)
            yield samples.stream.name, self._collate(chosen[self._place.rank :: self._place.world_size], layout)

    def probe(self, count: int) -> list[Batch]:
        """This rank's part of `count` training samples: the sources by their weights, each evenly covered."""
        shares = self._order.phases[-1].shares
        blend = Order(0, [Phase(1, count, shares)])
        counts = Counter(blend.sample(1, row)[0] for row in range(count))
        chosen = []
        for source, number in sorted(counts.items()):
            samples = self._corpus.training[source]
            for place in dict.fromkeys((2 * index + 1) * len(samples) // (2 * number) for index in range(number)):
                with suppress(InputError):  # A bad id is reported when training reaches it.
                    samples.read(place, self._collator.vocab_size)
                    chosen.append((samples, place))
        layout = BatchLayout.of(max(len(chosen), 1), self._place.world_size, self._layout.micro_batch_size)
        return list(self._collate(chosen[self._place.rank :: self._place.world_size], layout))

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _awaited(self, reading: Future[list[Batch]]) -> Future[list[Batch]]:
        start = time.perf_counter()
        reading.exception()
        self._waited += time.perf_counter() - start
        return reading

    def _request(self, step: int) -> Future[list[Batch]]:
        if step not in self._ahead:
            self._ahead[step] = self._reader.submit(self._read_step, step)
        return self._ahead[step]

    def _read_step(self, step: int) -> list[Batch]:
        rows = range(self._place.rank, self._layout.global_batch_size, self._place.world_size)
        drawn = (self._order.sample(step, row) for row in rows)
        return list(self._collate([(self._corpus.training[source], number) for source, number in drawn], self._layout))

    def _collate(self, mine: Chosen, layout: BatchLayout) -> Iterator[Batch]:
        for first in range(0, layout.accumulation_steps * layout.micro_batch_size, layout.micro_batch_size):
            yield self._collator.batch(mine[first : first + layout.micro_batch_size], layout.micro_batch_size)
