"""The order of samples in a run, as a pure function of the seed, the step and a short list of phases.

An exact resume depends on these results never changing; tests/data/test_order.py pins the values.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from typing import Any

import xxhash

_ROUNDS = 8

Span = tuple[int, int]
"""The first and the last number of a range of consecutive batches."""
Ramp = tuple[tuple[int, int], ...]
"""Consecutive stages, each a batch size and a number of batches."""


def shuffled(index: int, size: int, seed: int, epoch: int) -> int:
    """Return item `index` of a permutation of `range(size)`, by a Feistel network with cycle walking."""
    half_bits = max(((size - 1).bit_length() + 1) // 2, 3)
    mask = (1 << half_bits) - 1
    key = xxhash.xxh3_64_intdigest(f"{seed} {epoch} {size}".encode())
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(_ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right * _ROUNDS + round_number).to_bytes(8, "little"), key)
            left, right = right, left ^ (noise & mask)
        index = left << half_bits | right
        if index < size:
            return index


@dataclass(frozen=True)
class Split:
    """A source as the run first divided it into training and held-out samples."""

    seq_len: int
    fingerprint: str
    samples: int
    held_out: int


@dataclass(frozen=True)
class Share:
    """One source's size, weight and starting position in a phase."""

    name: str
    fingerprint: str
    samples: int
    """The number of training samples in one epoch."""
    held_out: int
    weight: float
    offset: int = 0
    """The number of samples consumed from this source before the phase."""
    split: Split | None = None
    """Set if the source was split at another sequence length than the phase's."""

    @property
    def identity(self) -> tuple[str, int, int]:
        return self.fingerprint, self.samples, self.held_out

    @property
    def source(self) -> tuple[str, int, int]:
        """Like `identity`, but it stays the same when the sequence length changes."""
        return astuple(self.split)[1:] if self.split else self.identity


@dataclass(frozen=True)
class Phase:
    """A range of steps with one blend of sources, one sequence length, and after its ramp one batch size."""

    first_step: int
    batch_size: int
    shares: tuple[Share, ...]
    ramp: Ramp = ()
    """Skipped batches count towards it, so that a batch holds the same samples whatever else is skipped."""
    seq_len: int = 0
    """0 if it is not known, as in the `run_state.json` of a run from before format 4."""

    @staticmethod
    def from_plain(plain: dict[str, Any], seq_len: int) -> "Phase":
        """Before format 4, a run had one `seq_len`, which only its config records."""
        shares = (
            Share(**one | {"split": Split(**one["split"]) if one.get("split") else None}) for one in plain["shares"]
        )
        ramp = tuple(map(tuple, plain.get("ramp", ())))
        return Phase(plain["first_step"], plain["batch_size"], tuple(shares), ramp, plain.get("seq_len", seq_len))

    def samples_in(self, batches: int) -> int:
        """Return how many samples the phase's first `batches` batches hold."""
        samples = 0
        for size, count in self.ramp:
            samples, batches = samples + size * min(count, batches), max(batches - count, 0)
        return samples + self.batch_size * batches


class _Blend:
    """Assigns samples to sources by recursive halving, so every prefix follows the weights within a few samples."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._middle = len(weights) // 2
        if self._middle:
            left, right = weights[: self._middle], weights[self._middle :]
            self._halves = _Blend(left), _Blend(right)
            self._left_share = sum(map(Fraction, left)) / (sum(map(Fraction, weights)) or Fraction(1))

    def _left_count(self, samples: int) -> int:
        return math.floor(samples * self._left_share + Fraction(1, 2))

    def counts(self, samples: int) -> list[int]:
        """Return how many of the first `samples` come from each source."""
        if not self._middle:
            return [samples]
        left = self._left_count(samples)
        return self._halves[0].counts(left) + self._halves[1].counts(samples - left)

    def locate(self, index: int) -> tuple[int, int]:
        """Return the source of sample `index`, and how many earlier samples came from that source."""
        if not self._middle:
            return 0, index
        left = self._left_count(index)
        if self._left_count(index + 1) > left:
            return self._halves[0].locate(left)
        source, before = self._halves[1].locate(index - left)
        return self._middle + source, before


class Order:
    def __init__(self, seed: int, phases: Sequence[Phase], skipped: Sequence[Span] = ()) -> None:
        self.seed = seed
        self.skipped: list[Span] = []
        for first, last in sorted(map(tuple, skipped)):
            if self.skipped and first <= self.skipped[-1][1] + 1:
                first, before = self.skipped.pop()
                last = max(last, before)
            self.skipped.append((first, last))
        self.phases = list(phases)
        self._blends = [_Blend([share.weight for share in phase.shares]) for phase in phases]

    def batch_of(self, step: int) -> int:
        """Return the number of the batch that a step trains on. It exceeds the step once batches are skipped."""
        for first, last in self.skipped:
            step += last - first + 1 if first <= step else 0
        return step

    def skipping(self, spans: Sequence[Span]) -> "Order":
        return Order(self.seed, self.phases, [*self.skipped, *spans])

    def with_ramp(self, ramp: Ramp) -> "Order":
        """Return this order with a ramp at the start of its last phase."""
        return Order(self.seed, [*self.phases[:-1], replace(self.phases[-1], ramp=ramp)], self.skipped)

    def ramp_after(self, step: int) -> Ramp:
        """Return what is left of the last phase's ramp after `step`."""
        done, rest = self._batches_in(len(self.phases) - 1, step), []
        for size, count in self.phases[-1].ramp:
            if count > done:
                rest.append((size, count - done))
            done = max(done - count, 0)
        return tuple(rest)

    def batch_size(self, step: int) -> int:
        return self.samples_through(step) - self.samples_through(step - 1)

    def sample(self, step: int, position: int) -> tuple[int, int]:
        """Return the source (an index into the phase's shares) and the sample at one position of a step's batch."""
        number = bisect_right(self.phases, step, key=lambda phase: phase.first_step) - 1
        phase = self.phases[number]
        source, before = self._blends[number].locate(phase.samples_in(self._batches_in(number, step) - 1) + position)
        share = phase.shares[source]
        epoch, index = divmod(share.offset + before, share.samples)
        return source, shuffled(index, share.samples, self.seed, epoch)

    def samples_through(self, step: int) -> int:
        """Return how many samples steps 1 to `step` train on."""
        return sum(self._samples_in(number, step) for number in range(len(self.phases)))

    def tokens_through(self, step: int) -> int:
        return sum(self._samples_in(number, step) * phase.seq_len for number, phase in enumerate(self.phases))

    def consumed_through(self, step: int) -> dict[tuple[str, int, int], int]:
        """Return how many samples have been consumed by the end of `step`, for each source of any phase."""
        consumed: dict[tuple[str, int, int], int] = {}
        for number, phase in enumerate(self.phases):
            counts = self._blends[number].counts(phase.samples_in(self._batches_in(number, step)))
            for share, count in zip(phase.shares, counts, strict=True):
                consumed[share.identity] = share.offset + count
        return consumed

    def steps_for_samples(self, samples: int) -> int:
        """Return the first step by whose end the run has trained on that many samples."""
        phase = self.phases[-1]
        in_ramp = range(phase.first_step - 1, phase.first_step - 1 + sum(count for _, count in phase.ramp))
        step = in_ramp.start + bisect_left(in_ramp, samples, key=self.samples_through)
        return step + max(-(-(samples - self.samples_through(step)) // phase.batch_size), 0)

    def steps_for_tokens(self, tokens: int) -> int:
        before, seq_len = self.phases[-1].first_step - 1, self.phases[-1].seq_len
        return self.steps_for_samples(self.samples_through(before) - (self.tokens_through(before) - tokens) // seq_len)

    def tokens_for_epochs(self, epochs: float) -> int:
        before, seq_len = self.phases[-1].first_step - 1, self.phases[-1].seq_len
        rest = self.samples_for_epochs(epochs) - self.samples_through(before)
        return max(self.tokens_through(before) + rest * seq_len, 1)

    def samples_for_epochs(self, epochs: float) -> int:
        """Return how many samples the whole run has trained on after `epochs` epochs of the current sources."""
        shares = [share for share in self.phases[-1].shares if share.weight]
        wanted = math.ceil(round(epochs * sum(share.samples for share in shares), 6))
        missing = max(wanted, 1) - sum(share.offset for share in shares)
        return max(self.samples_through(self.phases[-1].first_step - 1) + missing, 1)

    def continued(self, steps_done: int, batch_size: int, shares: Sequence[Share], seq_len: int = 0) -> "Order":
        """Return this order plus a new phase after `steps_done`, in which each source resumes where it stopped.

        At a new `seq_len`, a source has other samples in another order, and keeps only its count of epochs.
        """
        consumed, earlier = self.consumed_through(steps_done), (one for phase in self.phases for one in phase.shares)
        epochs = {share.source: Fraction(consumed[share.identity], share.samples) for share in earlier}
        placed = tuple(replace(one, offset=math.ceil(epochs.get(one.source, 0) * one.samples)) for one in shares)
        phase = Phase(steps_done + 1, batch_size, placed, seq_len=seq_len or self.phases[-1].seq_len)
        return Order(self.seed, [*self.phases, phase], self.skipped)

    def _samples_in(self, number: int, step: int) -> int:
        """Count the samples that phase `number` has trained on through `step`."""
        phase, batches = self.phases[number], self._batches_in(number, step)
        before = self.batch_of(phase.first_step - 1)
        spans = [(first - before, last - before) for first, last in self.skipped if 0 < first - before <= batches]
        skipped = sum(phase.samples_in(last) - phase.samples_in(first - 1) for first, last in spans)
        return phase.samples_in(batches) - skipped

    def _batches_in(self, number: int, step: int) -> int:
        """Count the batches that phase `number` has consumed through `step`, including skipped ones."""
        before = self.phases[number].first_step - 1
        last = min(step, self.phases[number + 1].first_step - 1) if number + 1 < len(self.phases) else step
        return self.batch_of(max(last, before)) - self.batch_of(before)
