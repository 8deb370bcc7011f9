"""A run's live parts, assembled from its setup. Family, data format and back end are settled here."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llmtrain.checkpoint import load, retention
from llmtrain.checkpoint.layout import Checkpoint, Reason
from llmtrain.checkpoint.save import Saver, describing_files
from llmtrain.checkpoint.state import LoopState
from llmtrain.config.validation import to_plain
from llmtrain.console import say
from llmtrain.data.batches import Batches, Collator
from llmtrain.engine import build_engine
from llmtrain.engine.base import Engine
from llmtrain.engine.loss_scale import LossScale
from llmtrain.errors import InputError
from llmtrain.monitor.monitor import Monitor
from llmtrain.ranks import Ranks
from llmtrain.signals import handling_stop_signals
from llmtrain.training import changes, run_dir, seeds
from llmtrain.training.setup import Setup
from llmtrain.training.stopping import Interruptions


@dataclass(frozen=True)
class Run:
    setup: Setup
    ranks: Ranks
    engine: Engine
    loss_scale: LossScale
    batches: Batches
    monitor: Monitor
    interruptions: Interruptions
    saver: Saver

    def save(self, step: int, loss: float, reason: Reason) -> Checkpoint:
        setup, config = self.setup, self.setup.config
        earlier = setup.history.newest.state if setup.history.newest else None
        state = LoopState(
            step=step,
            tokens=setup.plan.tokens_through(step),
            loss=loss if math.isfinite(loss) else None,
            phases=setup.plan.order.phases,
            config=to_plain(config),
            device=self.ranks.device.type,
            tokenizer=setup.tokenizer.fingerprint if setup.tokenizer else None,
            init_from=earlier.init_from
            if earlier and not setup.lora_base
            else changes.absolute(config.model.init_from),
            origin=setup.history.origin or (earlier.origin if earlier else None),
            loss_scale=self.loss_scale.state(),
        )
        self.monitor.sync()
        checkpoint = self.saver.save(state, reason, with_optimizer=setup.plan.saves_optimizer(step))
        self.ranks.from_first(lambda: retention.apply_retention(Path(config.run.dir), config.checkpoint))
        self.interruptions.note_save()
        return checkpoint


@contextmanager
def assembled(setup: Setup, ranks: Ranks) -> Iterator[Run]:
    config, plan, done = setup.config, setup.plan, setup.steps_done
    with ExitStack() as stack:
        stack.enter_context(seeds.own_randomness(ranks.device, deterministic=config.train.deterministic))
        data, on_gpu = config.data, ranks.device.type == "cuda"
        collator = Collator(data.seq_len, config.model.vocab_size, data.needs_segments, pinned=on_gpu)
        batches = Batches(setup.corpus, plan.order, setup.layout, collator, ranks.place)
        stack.enter_context(closing(batches))
        with ranks.together():
            if failure := batches.failure(done + 1):
                raise failure
        if not ranks.any(any(batch.weights.any() for batch in batches.training(done + 1)))[0] and not done:
            with ranks.together():
                raise InputError("The first batch has no token to predict: its documents are empty. Check data.path.")

        engine = stack.enter_context(closing(build_engine(setup.model, config, setup.layout, ranks)))
        _put_weights_in_place(setup, engine, ranks)
        if note := setup.model.set_up_training(config, ranks.device):
            say(note)
        saved_names = [name for name, spec in engine.specs.items() if spec.trains or not setup.lora_base]
        described = (
            describing_files(config.model, setup.tokenizer, setup.adapters, setup.lora_base) if ranks.is_first else {}
        )
        saver = Saver(config.run, ranks, engine, saved_names, described)
        loss_scale = LossScale.for_precision(
            config.train.precision, setup.start.state.loss_scale if setup.start else None
        )

        interruptions = Interruptions(config.checkpoint.every_minutes)
        stack.enter_context(handling_stop_signals(interruptions.on_signal))
        ranks.from_first(lambda: _tidy_run_dir(setup))
        monitor = Monitor(Path(config.run.dir), done, plan.steps, plan.tokens_through(done), active=ranks.is_first)
        stack.enter_context(closing(monitor))
        yield Run(setup, ranks, engine, loss_scale, batches, monitor, interruptions, saver)


def _put_weights_in_place(setup: Setup, engine: Engine, ranks: Ranks) -> None:
    """Each weight comes from the checkpoint, else from the base, else is drawn; none is drawn and then loaded."""
    drawn = seeds.initial_weights(setup.model, engine.specs, setup.config.run.seed)
    saved = load.read_tensors(setup.start.checkpoint) if setup.start else {}
    load.load_weights(drawn | (setup.base.tensors if setup.base else {}) | saved, engine, ranks)
    if setup.start:
        load.load_optimizer(setup.start.checkpoint, engine, ranks)


def _tidy_run_dir(setup: Setup) -> None:
    """The first change to `run.dir`, made only when nothing can refuse the run any more."""
    folder = Path(setup.config.run.dir)
    with run_dir.writing_to(folder):
        if setup.config.checkpoint.resume == "never":
            run_dir.move_run_aside(folder)
        retention.clear_partial_saves(folder)
        for step in sorted(setup.history.obsolete_steps):
            retention.move_step_aside(folder, step)
        run_dir.write_config(setup.config)
