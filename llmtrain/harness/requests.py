"""Log-likelihood requests as batches for `LanguageModel.score`, and their answers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Answer = tuple[float, bool]
"""A continuation's log-likelihood, and whether greedy decoding gives it."""

_LEAST_FILL = 0.8  # A shorter sequence starts a new batch, since its padding would cost more than batching gains.


class Request(NamedTuple):
    tokens: tuple[int, ...]
    """The context, and then the continuation."""
    scored: int
    """The length of the continuation."""


@dataclass(frozen=True)
class RequestBatch:
    requests: Sequence[Request]
    rows: list[list[int]]
    """For each sequence, the numbers of its requests. Choices that differ only in the last token share one."""

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The input ids and the queries. Without rows it is a filler, for a rank that must keep in step."""
        inputs = [self.requests[row[0]].tokens[:-1] for row in self.rows]
        input_ids = np.zeros((len(inputs) or 1, max(map(len, inputs), default=1)), np.int64)
        queries = np.zeros((len(input_ids), max((span.stop for *_, span in self._spans()), default=1), 2), np.int64)
        for row, ids in enumerate(inputs):
            input_ids[row, : len(ids)] = ids
        for number, row, span in self._spans():
            tokens, scored = self.requests[number]
            queries[row, span] = np.stack([np.arange(len(tokens) - 1)[-scored:], tokens[-scored:]], 1)
        return torch.from_numpy(input_ids), torch.from_numpy(queries)

    def add_up(self, scores: Tensor, totals: Tensor) -> None:
        """Write the sums of each request's token scores into its row of `totals`."""
        scores = scores.cpu().double()
        for number, row, span in self._spans():
            totals[number] = scores[row, span].sum(0)

    def _spans(self) -> Iterator[tuple[int, int, slice]]:
        for row, numbers in enumerate(self.rows):
            end = 0
            for number in numbers:
                start, end = end, end + self.requests[number].scored
                yield number, row, slice(start, end)


def request_batches(
    requests: Sequence[Request], tokens: int, batch_size: int | None = None, padding_limit: float = math.inf
) -> list[RequestBatch]:
    """Batches of about `tokens` tokens, or else of `batch_size` sequences. None is padded beyond `padding_limit`."""
    sharing = defaultdict(list)
    for number, request in enumerate(requests):
        if request.scored:
            sharing[request.tokens[:-1]].append(number)
    groups = by_length([ids for ids in sharing if len(ids) > padding_limit], len, tokens, batch_size, fill=1)
    groups += by_length([ids for ids in sharing if len(ids) <= padding_limit], len, tokens, batch_size)
    return [RequestBatch(requests, [sharing[ids] for ids in group]) for group in groups]


def by_length(
    items: list[Item], length: Callable[[Item], int], tokens: int, batch_size: int | None, fill: float = _LEAST_FILL
) -> list[list[Item]]:
    """Group items of similar lengths. The longest come first, so that a lack of memory shows at once."""
    groups: list[list[Item]] = []
    for item in sorted(items, key=length, reverse=True):
        longest = length(groups[-1][0]) if groups else 0
        if groups and len(groups[-1]) < (batch_size or tokens // longest) and length(item) >= fill * longest:
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def new_totals(requests: Sequence[Request]) -> Tensor:
    return torch.zeros(len(requests), 2, dtype=torch.float64)


def as_answers(totals: Tensor) -> list[Answer]:
    return [(log_likelihood, not misses) for log_likelihood, misses in totals.tolist()]
