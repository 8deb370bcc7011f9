"""Turns `train.batch_ramp` into stages of whole batches, which the order of samples stores."""

import math
from collections.abc import Sequence

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config
from llmtrain.config.validation import parse_config
from llmtrain.data.order import Order, Phase, Ramp, Share
from llmtrain.training.timeline import Timeline


def first_order(config: Config, shares: Sequence[Share]) -> Order:
    """The order of a run that starts at step 0."""
    phase = Phase(1, config.train.global_batch_size, tuple(shares), seq_len=config.data.seq_len)
    order = Order(config.order_seed, [phase])
    return order.with_ramp(_stages(config, order))


def ramp_after(saved: TrainState, config: Config, continued: Order) -> Ramp:
    """What is left of the ramp after a checkpoint. `continued` ends in a new phase without a ramp.

    A ramp in fractions follows a change of the run's length, but one that has ended does not begin again.
    """
    before, now = parse_config(saved.config).train, config.train
    rest = Order(config.order_seed, saved.phases, saved.skipped).ramp_after(saved.step)
    has_other_length = (before.steps, before.tokens, before.epochs) != (now.steps, now.tokens, now.epochs)
    has_moved = saved.phases[-1].seq_len != config.data.seq_len or (now.ramp_is_in_fractions and has_other_length)
    if before.batch_ramp != now.batch_ramp or (rest and has_moved):
        return _stages(config, continued)
    return rest


def _stages(config: Config, order: Order) -> Ramp:
    """The stages of the order's last phase. Each lasts until the first batch that reaches its end."""
    steps, stages = order.phases[-1].first_step - 1, []
    seq_len, length = config.data.seq_len, Timeline.of(config, order)
    samples = order.tokens_through(steps) / seq_len  # Earlier steps may have had samples of another length.
    for size, end in config.train.batch_ramp:
        if not config.train.ramp_is_in_fractions:
            batches = (end / seq_len - samples) / size
        elif length.tokens and length.limit in ("train.tokens", "train.epochs"):
            batches = (end * -(-length.tokens // seq_len) - samples) / size
        else:
            batches = end * length.steps - steps
        if (count := math.ceil(round(batches, 9))) > 0:
            stages.append((size, count))
            steps, samples = steps + count, samples + size * count
    return tuple(stages)
