from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmtrain import InputError
from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.order import Order, Phase, Share, shuffled
from llmtrain.data.packing import best_fit, split_examples
from llmtrain.data.samples import every_token, split
from llmtrain.data.stream import TokenStream
from tests.helpers import write_binidx


def shares(*weights, samples=50):
    return tuple(Share(str(number), str(number), samples, 0, weight) for number, weight in enumerate(weights))


def drawn(order, steps, batch_size):
    return [order.sample(step, row) for step in steps for row in range(batch_size)]


class CountingStream(TokenStream):
    """Each token is its own position."""

    def __init__(self, length):
        self.name, self._starts = "counting", [0, length]

    def read(self, start, count):
        return np.arange(start, min(start + count, len(self)))


@given(st.integers(1, 400), st.integers(0, 2**70), st.integers(0, 5))
def test_an_epoch_holds_every_sample_once(size, seed, epoch):
    assert sorted(shuffled(index, size, seed, epoch) for index in range(size)) == list(range(size))


def test_each_epoch_and_seed_has_an_order_unlike_the_others():
    orders = [[shuffled(index, 2000, *key) for index in range(2000)] for key in [(0, 0), (0, 1), (1, 0)]]
    correlations = np.corrcoef([range(2000), *orders])
    assert np.abs(correlations - np.eye(4)).max() < 0.1


def test_the_order_never_changes_between_releases():
    assert [shuffled(index, 10**12, 7, 3) for index in range(2)] == [374653880518, 954895651769]
    assert drawn(Order(0, [Phase(1, 3, shares(0.2, 0.5, 0.3))]), [1, 10**9], 3) == [
        (1, 15),
        (2, 15),
        (0, 15),
        (0, 0),
        (2, 28),
        (1, 10),
    ]
    training, held_out = split(CountingStream(100_000), 32, None)
    assert (len(training), len(held_out), training.position(1000), held_out.position(20)) == (3093, 31, 32298, 68693)
    assert best_fit(np.array([3, 6, 3, 6, 9, 4, 1, 2]), 10) == [[4], [1, 0, 6], [3, 5], [2, 7]]
    write_binidx(Path("examples"), [[0] * (2 + number % 5) for number in range(40)], 2)
    rows, held_out = split_examples(TokenStream("examples", [BinIdx("examples")]), 15, 0.05, pack=True)
    assert (len(rows), rows.spans(3), held_out.spans(0)) == (10, [(134, 6), (154, 6), (5, 4)], [(40, 2), (120, 2)])


@given(st.lists(st.sampled_from([0.0, 0.001, 0.1, 1.0, 3.7]), min_size=1, max_size=9).filter(any))
def test_blend_follows_the_weights_at_every_prefix(weights):
    order = Order(0, [Phase(1, 1, shares(*weights, samples=300))])
    samples = drawn(order, range(1, 201), 1)
    assert len(set(samples)) == 200
    counts = Counter()
    for total, (source, _) in enumerate(samples, start=1):
        counts[source] += 1
        assert all(abs(counts[n] - total * weight / sum(weights)) <= 2 for n, weight in enumerate(weights))
    assert list(order.consumed_through(200).values()) == [counts[number] for number in range(len(weights))]


def test_new_batch_size_neither_repeats_nor_skips_a_sample():
    order = Order(3, [Phase(1, 4, shares(1.0))])
    changed = order.continued(5, 10, shares(1.0))
    assert drawn(changed, range(1, 6), 4) + drawn(changed, range(6, 14), 10) == drawn(order, range(1, 26), 4)
    assert (
        changed.samples_through(13),
        changed.steps_for_samples(91),
        changed.steps_for_samples(changed.samples_for_epochs(2)),
    ) == (100, 13, 13)


def test_source_that_was_dropped_comes_back_where_it_left():
    first, second = shares(1.0, 1.0)
    order = Order(0, [Phase(1, 2, (first,))]).continued(3, 2, [second]).continued(5, 2, [first])
    assert drawn(order, [6], 2) == drawn(Order(0, [Phase(1, 2, (first,))]), [4], 2)


@given(st.integers(400, 5000), st.integers(1, 40), st.sampled_from([None, 0.0, 0.001, 0.1, 0.5]))
def test_no_validation_token_is_trained_on_and_little_is_lost(length, seq_len, fraction):
    parts = [
        [part.read(n, length).tokens for n in range(len(part))]
        for part in split(CountingStream(length), seq_len, fraction)
    ]
    assert all(len(window) == seq_len + 1 for part in parts for window in part)
    training, held_out = ({int(token) for window in part for token in window} for part in parts)
    assert not training & held_out
    targets = [int(token) for part in parts for window in part for token in window[1:]]
    assert len(targets) == len(set(targets)) >= length - seq_len - 32
    assert fraction is None or bool(held_out) == bool(fraction)


def test_default_held_out_set_is_bounded_and_spread():
    training, held_out = split(CountingStream(10**12), 4096, None)
    assert len(held_out) * 4096 == 1 << 22
    assert held_out.position(0) < 10**11 < 9 * 10**11 < held_out.position(len(held_out) - 1)
    assert len(training) > 244_000_000


def test_validation_file_counts_every_token_once():
    samples = every_token(CountingStream(70), 32)
    assert [int(token) for n in range(len(samples)) for token in samples.read(n, 70).tokens[1:]] == list(range(1, 70))


@pytest.mark.parametrize("length", [0, 1, 32])
def test_short_data_names_the_tokens_found_and_needed(length):
    with pytest.raises(InputError, match=f"has {length} tokens.*needs 33"):
        split(CountingStream(length), 32, None)


def test_fingerprint_follows_the_ids_alone():
    def fingerprint(name, shards, vocab_size):
        for number, ids in enumerate(shards):
            write_binidx(Path(f"{name}{number}"), [ids], vocab_size)
        return TokenStream(name, [BinIdx(f"{name}{number}") for number in range(len(shards))]).fingerprint

    assert fingerprint("a", [[1, 2, 3]], 10) == fingerprint("b", [[1], [], [2, 3]], 10**5)
    assert fingerprint("c", [[1, 2, 3]], 10) != fingerprint("d", [[1, 4, 3]], 10)
