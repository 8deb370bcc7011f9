"""Everything that can be known before step 1, checked. Nothing here allocates the model or changes `run.dir`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from llmtrain.checkpoint.layout import Checkpoint
from llmtrain.checkpoint.state import BaseReference
from llmtrain.config.compose import Job
from llmtrain.config.schema import Config
from llmtrain.config.validation import flatten, to_plain
from llmtrain.data.batches import BatchLayout
from llmtrain.data.corpus import Corpus
from llmtrain.data.sources.corpus_files import CorpusFiles, pinned_revisions
from llmtrain.distributed.world import World
from llmtrain.engine.deepspeed.settings import check_settings
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.models.lora import Adapters
from llmtrain.models.weights.base import Weights
from llmtrain.monitor.trackers import check_trackers
from llmtrain.run_dir.state import RunState
from llmtrain.sizing import disk, memory
from llmtrain.tokenizers import Tokenizer
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.base_model import BaseModel, spellings_of
from llmtrain.training.resolve.model import ModelResolver
from llmtrain.training.resume import changes
from llmtrain.training.resume.history import CheckpointInfo, History
from llmtrain.training.timeline import Timeline, finished_warmup

Item = TypeVar("Item")

# These may differ from node to node. `run.dir` has a check of its own.
_LOCAL_KEYS = (
    "run.job_id",
    "run.devices",
    "run.dir",
    "model.config",
    "data.path",
    "data.val_path",
    "data.cache_dir",
    "data.tokenizer",
    "data.workers",
    "train.max_minutes",
)


@dataclass(frozen=True)
class ResolvedRun:
    config: Config
    """With nothing left open."""
    history: History
    start: CheckpointInfo | None
    base: Weights | None
    """`model.init_from`, when the run starts at step 0 or trains a LoRA on it."""
    adapters: Adapters | None
    base_record: BaseReference | None
    base_checkpoints: list[Checkpoint]
    """Those that `base` is read from."""
    model: LanguageModel
    """On the meta device."""
    tokenizer: Tokenizer | None
    corpus: Corpus
    devices: memory.Cluster
    layout: BatchLayout
    timeline: Timeline
    flops_per_token: float

    @property
    def origin(self) -> dict[str, str] | None:
        """The checkpoint that `checkpoint.resume=PATH` started this run from, now or earlier."""
        return self.history.origin or (self.history.newest.state.origin if self.history.newest else None)

    @property
    def lora_base(self) -> BaseReference | None:
        return self.base_record if self.adapters else None

    @property
    def run_state(self) -> RunState:
        state = replace(self.history.state, first_phase=changes.first_phase_if_data_changed(self.timeline.order))
        if self.start:
            return state
        return replace(state, base=self.base_record, init_from=spellings_of(self.config.model.init_from))

    @property
    def steps_done(self) -> int:
        return self.start.state.step if self.start else 0


@dataclass(frozen=True)
class NothingToDo:
    saved: CheckpointInfo
    is_finished: bool
    """Else the run stands at `train.stop_at`."""
    changes: list[str]


def resolve(job: Job, world: World, corpus: Corpus | None = None) -> ResolvedRun | NothingToDo:
    """The quick checks come first: tokenising starts only when nothing else stands in the way.

    After a rollback, `corpus` is the one that the run had, whatever has become of `data.path` since.
    """
    with world.fail_together():
        check_trackers(job.config)
    history = History.of(job.config, world)
    newest = history.newest
    saved = newest.state if newest else None
    earlier = saved.config["data"].get("revisions", {}) if saved else {}
    pin = partial(pinned_revisions, job.config.data, earlier, may_move=job.config.checkpoint.new_data)
    revisions = corpus.files.revisions if corpus else world.run_on_rank0(pin)
    job = replace(job, config=replace(job.config, data=replace(job.config.data, revisions=revisions)))
    files = corpus.files if corpus else _in_turns(partial(CorpusFiles.find, job.config.data), world)

    with world.fail_together():
        if saved:
            changes.refuse_fixed_keys(saved, job.config)
        init_from = BaseModel(job.config, newest, history.state, verify=world.is_rank0)
        blueprint = ModelResolver(job, newest, init_from)
        tokenizer = blueprint.tokenizer(files)
        config, model, adapters, open_corpus = blueprint.draft(files, tokenizer, world.device)
    devices = memory.Cluster.of(world)
    layout = auto.batch_layout(model, config, devices)

    with world.fail_together():
        check_settings(config, layout, world.device)
        # A run that has checkpoints may turn out to be finished, and then needs no memory.
        if config.train.memory_check and not saved:
            memory.refuse_if_too_large(model, config, layout, devices)
    if revisions and not corpus:
        corpus = _in_turns(open_corpus, world)
    with world.fail_together():
        corpus = corpus or open_corpus()
        corpus.check(config.model.vocab_size)
    _check_ranks_agree(config, corpus, world)

    with world.fail_together():
        if newest and (nothing := _nothing_to_do(config, newest, corpus, is_forking=history.origin is not None)):
            return nothing
        if config.train.memory_check and saved:
            memory.refuse_if_too_large(model, config, layout, devices)

    start = history.resume_point()
    with world.fail_together():
        timeline = _timeline_from(start, history, config, corpus)
        if world.is_rank0:
            disk.check_room(disk.CheckpointSize.of(model, config), config, timeline.steps)
        base = init_from.pretrained.weights if (adapters or not start) and init_from.pretrained else None
    base_record = init_from.record(world) if base else None

    flops_per_token = model.flops_per_token(config.data.seq_len)
    flops = flops_per_token * timeline.tokens_through(timeline.steps) / world.size
    compiles = auto.wants_compiling(config, saved, flops, world.device) and auto.can_compile(world)
    config = replace(
        config,
        train=replace(config.train, micro_batch_size=layout.micro_batch_size, compile=compiles),
        run=replace(config.run, job_id=world.run_on_rank0(lambda: job.config.run.job_id)),
    )
    timeline = replace(timeline, config=config)
    return ResolvedRun(
        config,
        history,
        start,
        base,
        adapters,
        base_record,
        init_from.checkpoints() if base else [],
        model,
        tokenizer,
        corpus,
        devices,
        layout,
        timeline,
        flops_per_token,
    )


def _in_turns(action: Callable[[], Item], world: World) -> Item:
    """The first rank, then the first of each other node, then the rest: so only one for each cache asks the hub."""
    mine = 0 if world.is_rank0 else 1 if world.info.local_rank == 0 else 2
    for turn in range(3):
        with world.fail_together():
            if turn == mine:
                result = action()
    return result


def _timeline_from(start: CheckpointInfo | None, history: History, config: Config, corpus: Corpus) -> Timeline:
    saved, newest = (one.state if one else None for one in (start, history.newest))
    if not start:
        earlier = newest.phases if newest else history.state.first_phase
        changes.refuse_new_data_from_step_0(earlier, config, corpus.shares)
    order = changes.order_after(saved, config, corpus.shares, newest)
    if start and not history.origin:
        changes.refuse_to_hide_a_divergence(start.state, start.checkpoint.folder, config, corpus.shares)
    order = changes.with_skips(order, saved.step if saved else 0, config, history.state.rollbacks)
    timeline = Timeline.of(config, order, finished_warmup(saved, config) if saved else None)
    if not saved or changes.announcements(saved, config):  # A run that has started is let finish.
        timeline.check_warmup()
    return timeline


def _nothing_to_do(config: Config, newest: CheckpointInfo, corpus: Corpus, *, is_forking: bool) -> NothingToDo | None:
    step = newest.state.step
    steps = Timeline.of(config, changes.order_after(newest.state, config, corpus.shares)).steps
    if is_forking and step >= steps:
        raise InputError(
            f"checkpoint.resume starts at step {step}, but the run ends at step {steps}. "
            "Its length counts from step 0: raise train.steps, train.tokens or train.epochs."
        )
    is_at_stop = step == config.train.stop_at and newest.checkpoint.has_optimizer and not is_forking
    if step >= steps or is_at_stop:
        return NothingToDo(newest, step >= steps, changes.announcements(newest.state, config))
    return None


def _check_ranks_agree(config: Config, corpus: Corpus, world: World) -> None:
    """Nodes that were started by hand, or have their own copies of the data, can differ without anyone noticing."""
    mine = {key: value for key, value in flatten(to_plain(config)).items() if key not in _LOCAL_KEYS}
    mine["the tokens of data.path"] = [share.fingerprint for share in corpus.shares]
    mine["the tokens of data.val_path"] = [samples.stream.fingerprint for samples in corpus.validation]
    first = world.run_on_rank0(lambda: mine)
    with world.fail_together():
        if different := changes.differences(first, mine):
            raise InputError(f"Rank 0 differs in {', '.join(different)}. Give every node the same command and data.")
