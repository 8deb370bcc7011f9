"""The resolve step. It checks all that can be known before step 1, and neither allocates nor changes `run.dir`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.compose import Job
from llmtrain.config.schema import Config
from llmtrain.config.validation import differences, flatten, to_plain
from llmtrain.data.batches import BatchLayout
from llmtrain.data.corpus import Corpus
from llmtrain.data.sources.corpus_files import CorpusFiles, pinned_revisions
from llmtrain.distributed.world import World
from llmtrain.errors import InputError
from llmtrain.monitor.trackers import check_trackers
from llmtrain.run_dir.state import RunState
from llmtrain.sizing import disk, memory
from llmtrain.sizing.advice import Advisor
from llmtrain.training.benchmarks import Benchmarks
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.base_model import BaseModelLocator, names_of
from llmtrain.training.resolve.model import ModelResolver, ModelSpec
from llmtrain.training.resume import changes
from llmtrain.training.resume.history import CheckpointInfo, History, Start
from llmtrain.training.timeline import Timeline

Item = TypeVar("Item")

# These may differ from node to node. `run.dir` has a check of its own.
_NODE_LOCAL_KEYS = (
    "run.job_id",
    "run.devices",
    "run.dir",
    "model.config",
    "data.path",
    "data.val_path",
    "data.cache_dir",
    "data.tokenizer",
    "data.workers",
    "eval.task_dir",
    "train.max_minutes",
)


@dataclass(frozen=True)
class ResolvedRun:
    config: Config
    """Every `auto` and every default that depends on the run has been decided."""
    spec: ModelSpec
    corpus: Corpus
    cluster: memory.Cluster
    layout: BatchLayout
    timeline: Timeline
    start: Start
    benchmarks: Benchmarks | None = None

    @property
    def run_state(self) -> RunState:
        history, base = self.start.history, self.start.base
        state = replace(history.run_state, first_phase=changes.first_phase_if_data_changed(self.timeline.order))
        if self.start.resumed:
            return state
        return replace(state, base=base.reference if base else None, init_from=names_of(self.config.model.init_from))


@dataclass(frozen=True)
class NothingToDo:
    """The run has finished, or has already reached `train.stop_at`."""

    newest: CheckpointInfo
    is_finished: bool
    changes: list[str]


def resolve(
    job: Job, world: World, corpus: Corpus | None = None, benchmarks: Benchmarks | None = None
) -> ResolvedRun | NothingToDo:
    """Collective. The quick checks come first, so tokenising starts only when nothing else stands in the way.

    After a rollback, `corpus` and `benchmarks` are those that the run already had, even if their files have changed.
    """
    with world.fail_together():
        check_trackers(job.config.log)
    history = History.of(job.config, world)
    saved = history.newest_state
    job, files = _find_data(job, saved, corpus, world)
    with world.fail_together():
        if saved:
            changes.refuse_fixed_keys(saved, job.config)
        base_locator = BaseModelLocator(job.config, history.newest, history.run_state, verify=world.is_rank0)
        resolver = ModelResolver(job, history.newest, base_locator)
        config, spec, open_corpus = resolver.resolve(files, resolver.tokenizer(files), world.device)

    cluster = memory.Cluster.of(world)
    advisor = Advisor(spec.model, config, cluster, job.overridden_keys)
    with world.fail_together():
        advisor.refuse_unsuitable_layout()
    layout = auto.batch_layout(spec.model, config, cluster)
    check_memory = partial(advisor.refuse_if_too_large, layout)
    with world.fail_together():
        cluster.backend(config).check_settings(layout)
        if config.train.memory_check and not saved:
            check_memory()

    if config.eval.tasks and not benchmarks:
        benchmarks = Benchmarks.load(config, spec.tokenizer, world)
        with world.fail_together():
            benchmarks.check_padding(config, spec.model.padding_limit())
    if config.data.revisions and not corpus:
        corpus = _one_rank_per_node_first(open_corpus, world)
    with world.fail_together():
        corpus = corpus or open_corpus()
        corpus.check(config.model.vocab_size)
    _check_ranks_agree(config, corpus, world)
    with world.fail_together():
        if nothing_to_do := _nothing_to_do(config, history, corpus):
            return nothing_to_do
        if config.train.memory_check and saved:  # Only now, since a finished run needs no memory.
            check_memory()

    resumed = history.resume_point()
    with world.fail_together():
        timeline = changes.timeline_after(resumed, history, config, corpus.shares)
        if world.is_rank0:
            disk.check_room(disk.CheckpointSize.of(spec.model, config), config, timeline.steps)
        needs_base = bool(spec.adapters or not resumed) and base_locator.pretrained is not None
    base = base_locator.verified_weights(world) if needs_base else None
    if base and not resumed:
        base = replace(base, weights=resolver.with_new_tokens(base.weights, spec))
    start = Start(history, resumed, base)
    config = auto.with_execution_settings(config, spec.model, layout, cluster, timeline.total_tokens, saved)
    config = auto.confirmed_on_all_ranks(config, job.config, world)
    return ResolvedRun(config, spec, corpus, cluster, layout, replace(timeline, config=config), start, benchmarks)


def _find_data(job: Job, saved: TrainState | None, corpus: Corpus | None, world: World) -> tuple[Job, CorpusFiles]:
    """Pin the revisions of hub datasets in the job's config, and list the data files."""
    config = job.config
    earlier = saved.config["data"].get("revisions", {}) if saved else {}
    pin = partial(pinned_revisions, config.data, earlier, may_move=config.checkpoint.new_data)
    data = replace(config.data, revisions=corpus.files.revisions if corpus else world.run_on_rank0(pin))
    files = corpus.files if corpus else _one_rank_per_node_first(partial(CorpusFiles.find, data), world)
    return replace(job, config=replace(config, data=data)), files


def _one_rank_per_node_first(action: Callable[[], Item], world: World) -> Item:
    """Run `action` on rank 0, then on the first rank of each other node, then on the rest, which find it cached."""
    my_turn = 0 if world.is_rank0 else 1 if world.info.local_rank == 0 else 2
    for turn in range(3):
        with world.fail_together():
            if turn == my_turn:
                result = action()
    return result


def _nothing_to_do(config: Config, history: History, corpus: Corpus) -> NothingToDo | None:
    if not (newest := history.newest):
        return None
    step, is_forking = newest.state.step, history.origin is not None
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
    mine = {key: value for key, value in flatten(to_plain(config)).items() if key not in _NODE_LOCAL_KEYS}
    mine["the tokens of data.path"] = [share.fingerprint for share in corpus.shares]
    mine["the tokens of data.val_path"] = [samples.stream.fingerprint for samples in corpus.validation]
    of_rank0 = world.run_on_rank0(lambda: mine)
    with world.fail_together():
        if different := differences(of_rank0, mine):
            raise InputError(f"Rank 0 differs in {', '.join(different)}. Give every node the same command and data.")
