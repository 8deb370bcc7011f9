"""Chooses the one micro-batch size that serves every stage of a batch-size ramp, so that nothing is compiled twice."""

from dataclasses import replace
from itertools import pairwise

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout

_OVERHEAD_TOKENS = 256  # The fixed cost of a micro-batch, as the number of tokens that take as long.


def layout_for_ramp(config: Config, layout: BatchLayout, max_micro_batch_size: int) -> BatchLayout:
    """Large micro-batches are mostly padding in the first stages, and small ones are slow. Minimise the run's cost."""
    shares, full = _shares_of_run(config), layout.global_batch_size

    def cost(candidate: BatchLayout) -> float:
        passes = sum(share / size * candidate.with_batch_size(size).accumulation_steps for size, share in shares)
        return passes * (candidate.micro_batch_size * config.data.seq_len + _OVERHEAD_TOKENS)

    sizes = range(1, min(max_micro_batch_size, -(-full // layout.data_parallel_size)) + 1)
    return min((replace(layout, micro_batch_size=size).with_batch_size(full) for size in sizes), key=cost)


def _shares_of_run(config: Config) -> list[tuple[int, float]]:
    """Each batch size, with roughly its share of the tokens. An epoch's length is not known yet, so that is a guess."""
    train = config.train
    sizes, ends = zip(*train.batch_ramp, strict=True)
    limits = train.tokens, (train.steps or 0) * train.global_batch_size * config.data.seq_len
    length = 1 if train.ramp_is_in_fractions else max(min(filter(None, limits), default=2 * ends[-1]), ends[-1])
    shares = [(end - start) / length for start, end in pairwise([0, *ends, length])]
    return list(zip([*sizes, train.global_batch_size], shares, strict=True))
