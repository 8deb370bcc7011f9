"""Loading this rank's micro-batches as tensors, a few steps ahead of training."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from llmtrain.data.corpus import Corpus
from llmtrain.data.order import Order, Phase
from llmtrain.data.samples import Samples
from llmtrain.distributed.mesh import Axis
from llmtrain.errors import InputError
from llmtrain.system.console import format_count
from llmtrain.system.transfers import upload

_STEPS_AHEAD = 2

SampleList = Sequence[tuple[Samples, int]]


class Batch(NamedTuple):
    tokens: torch.Tensor
    """[batch, seq_len + 1]: `[:, :-1]` are the inputs, and `[:, 1:]` are the targets."""
    weights: torch.Tensor
    """[batch, seq_len]: each target's weight in the loss; 0 on padding."""
    segments: torch.Tensor | None = None
    """[batch, seq_len]: each input's document id, or None unless attention is masked between documents."""

    def to(self, device: torch.device) -> "Batch":
        """The segments stay readable through `on_host`, so that attention finds the documents without a wait."""
        tokens, weights = (tensor.to(device, non_blocking=True) for tensor in (self.tokens, self.weights))
        return Batch(tokens, weights, None if self.segments is None else upload(self.segments, device))


@dataclass(frozen=True)
class Collator:
    seq_len: int
    vocab_size: int
    masked: bool
    pads: bool = True
    """Pad to `seq_len`, so that all micro-batches have one shape, instead of to the longest sample."""
    pinned: bool = False

    def batch(self, chosen: SampleList, rows: int) -> Batch:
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
    min_steps: int = 1
    step_multiple: int = 1
    """A pipeline's schedule needs at least `min_steps` accumulation steps, and a multiple of this many."""

    @staticmethod
    def of(global_batch_size: int, data_parallel_size: int, max_micro_batch_size: int) -> "BatchLayout":
        per_rank = -(-global_batch_size // data_parallel_size)
        steps = -(-per_rank // max_micro_batch_size)
        return BatchLayout(global_batch_size, data_parallel_size, steps, micro_batch_size=-(-per_rank // steps))

    def with_batch_size(self, global_batch_size: int) -> "BatchLayout":
        """The layout of another batch size, with micro-batches of the same shape."""
        steps = max(-(-global_batch_size // (self.data_parallel_size * self.micro_batch_size)), self.min_steps)
        return replace(
            self, global_batch_size=global_batch_size, accumulation_steps=steps + -steps % self.step_multiple
        )

    def __str__(self) -> str:
        ranks, steps = (
            format_count(self.data_parallel_size, "data-parallel rank"),
            format_count(self.accumulation_steps, "accumulation step"),
        )
        return f"{ranks} x {steps} x micro-batch {self.micro_batch_size}"

    @property
    def padding(self) -> int:
        """The number of zero-weight sequences that pad the last micro-batches."""
        return self.data_parallel_size * self.accumulation_steps * self.micro_batch_size - self.global_batch_size


class Batches:
    """The data loader. It depends only on the data-parallel rank and size."""

    def __init__(self, corpus: Corpus, order: Order, layout: BatchLayout, collator: Collator, axis: Axis) -> None:
        self._corpus, self._order, self._layout, self._collator, self._axis = corpus, order, layout, collator, axis
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="llmtrain-data")
        self._prefetched: dict[int, Future[list[Batch]]] = {}
        self._wait_seconds = 0.0
        self.has_validation = bool(corpus.validation)
        self.has_per_source_validation = corpus.has_per_source_validation

    def training(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches of `step`, and start to read the next steps."""
        current = self._request(step)
        self._prefetched = {later: self._request(later) for later in range(step + 1, step + 1 + _STEPS_AHEAD)}
        return self._wait_for(current).result()

    def is_unreadable(self, step: int) -> bool:
        """Whether reading `step` will fail. The loop asks a step ahead, so that it can save first."""
        return self._wait_for(self._request(step)).exception() is not None

    def pop_wait_seconds(self) -> float:
        """Return how long training has waited for data since the last call."""
        seconds, self._wait_seconds = self._wait_seconds, 0.0
        return seconds

    def validation(self, max_tokens: int) -> Iterator[tuple[str, Iterator[Batch]]]:
        """Yield each source's name and this rank's micro-batches. It subsamples evenly to fit `max_tokens`."""
        sources = self._corpus.validation
        total = sum(map(len, sources))
        wanted = min(total, max(max_tokens // self._collator.seq_len, 1)) if max_tokens else total
        for samples in sources:
            count = max(len(samples) * wanted // total, 1)
            yield samples.stream.name, self._split([(samples, index * len(samples) // count) for index in range(count)])

    def probe(self, count: int) -> list[Batch]:
        """Return this rank's part of `count` evenly spaced training samples, with the sources blended by weight."""
        blend = Order(0, [Phase(1, count, self._order.phases[-1].shares)])
        counts = Counter(blend.sample(1, position)[0] for position in range(count))
        chosen = []
        for source, number in sorted(counts.items()):
            samples = self._corpus.training[source]
            for place in dict.fromkeys((2 * index + 1) * len(samples) // (2 * number) for index in range(number)):
                with suppress(InputError):  # A bad id is reported when training reaches it.
                    samples.read(place, self._collator.vocab_size)
                    chosen.append((samples, place))
        return list(self._split(chosen))

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _wait_for(self, reading: Future[list[Batch]]) -> Future[list[Batch]]:
        start = time.perf_counter()
        reading.exception()
        self._wait_seconds += time.perf_counter() - start
        return reading

    def _request(self, step: int) -> Future[list[Batch]]:
        if step not in self._prefetched:
            self._prefetched[step] = self._reader.submit(self._read_step, step)
        return self._prefetched[step]

    def _read_step(self, step: int) -> list[Batch]:
        layout = self._layout.with_batch_size(self._order.batch_size(step))
        positions = range(self._axis.rank, layout.global_batch_size, self._axis.size)
        mine = (self._order.sample(step, position) for position in positions)
        return list(self._collate([(self._corpus.training[source], number) for source, number in mine], layout))

    def _split(self, chosen: SampleList) -> Iterator[Batch]:
        """Yield this rank's micro-batches of a list of samples that every rank has."""
        layout = BatchLayout.of(max(len(chosen), 1), self._axis.size, self._layout.micro_batch_size)
        return self._collate(chosen[self._axis.rank :: self._axis.size], layout)

    def _collate(self, mine: SampleList, layout: BatchLayout) -> Iterator[Batch]:
        size = layout.micro_batch_size
        for first in range(0, layout.accumulation_steps * size, size):
            yield self._collator.batch(mine[first : first + size], size)
