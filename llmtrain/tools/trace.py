"""What a step trained on, worked out from the run's record and its data."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.load import checkpoints_in, read_tokenizer
from llmtrain.config.compose import Job
from llmtrain.config.data import DataConfig, listed
from llmtrain.config.validation import parse_config
from llmtrain.data.batches import Collator
from llmtrain.data.binidx.reader import Part, locate_document
from llmtrain.data.binidx.sidecar import Sidecar
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.data.order import Order, Phase
from llmtrain.data.sources.cleaned import origins
from llmtrain.data.sources.paths import SourceFiles, find_source
from llmtrain.data.stream import Excerpt
from llmtrain.errors import InputError
from llmtrain.monitor.events import Event, effective_starts, in_working_directory, read_events, read_lines
from llmtrain.monitor.metrics import METRICS_FILE
from llmtrain.system.console import format_count, logger
from llmtrain.tokenizers import Tokenizer
from llmtrain.training.resolve.model import ModelResolver

_UNLIMITED_VOCAB = 1 << 62  # A trace may be looking for an id outside the vocabulary, so none is refused.


@dataclass(frozen=True)
class Trace:
    batch: int
    """The step's number, plus the batches that were skipped before it."""
    samples: list[dict[str, Any]]
    tokenizer: Tokenizer | None


def trace(run_dir: Path, step: int, *, abandoned: int | None, data_path: list[str] | None) -> Trace:
    """Rebuild the samples of a step. With `abandoned`, rebuild them as they were before the rollback of that number."""
    run_dir = run_dir.resolve()
    start, latest = _find_start(run_dir, step, abandoned)
    config = parse_config(start["config"])
    phases = [Phase.from_plain(phase, config.data.seq_len) for phase in start["phases"]]
    order = Order(config.order_seed, phases, start["skipped"])
    phase = order.phases[-1]
    given = [str(Path(path).expanduser().absolute()) for path in data_path or []]
    with in_working_directory(latest):
        moved = {key: latest["config"]["data"][key] for key in ("path", "cache_dir", "tokenizer")}
        moved["path"] = given or moved["path"]
        held_out = _validation_files(config.data, listed(moved["path"]))
        if config.data.val_path or config.data.val_split:  # Nothing was held out, and those files need not be there.
            moved.update(val_path=None, val_split=None, val_fraction=0.0)
        moved["revisions"] = {name: pin for name, pin in config.data.revisions.items() if name in listed(moved["path"])}
        config = replace(config, data=replace(config.data, seq_len=phase.seq_len, **moved))
        try:
            files = CorpusFiles.find(config.data, held_out)
        except InputError as error:
            raise InputError(f"{error} If the run's data has moved, say where with --data.") from None
        saved = checkpoints_in(run_dir)[0]
        tokenizer = read_tokenizer(saved[0]) if saved else ModelResolver.of_new_run(Job(config, [])).tokenizer(files)
        corpus = Corpus(config.data, files, tokenizer, phases)
        if [share.identity for share in corpus.shares] != [share.identity for share in phase.shares]:
            names = ", ".join(share.name for share in phase.shares)
            problem = f"The data is no longer what step {step} read from {names}. Name a copy of that with --data."
            if start["format_version"] == 1:
                problem += " That step ran under llmtrain 0.1.0, which read some files differently: see CHANGELOG.md."
            raise InputError(problem)

        collator, samples = Collator(config.data.seq_len, _UNLIMITED_VOCAB, config.data.needs_segments), []
        for row in range(order.batch_size(step)):
            source, number = order.sample(step, row)
            dataset = corpus.training[source]
            batch = collator.batch([(dataset, number)], rows=1)
            excerpts = [excerpt for span in dataset.spans(number) for excerpt in dataset.stream.excerpts(*span)]
            sidecars = dict(files.training[source].sidecars)
            sources = [_describe_excerpt(excerpt, sidecars.get(excerpt.shard.bin_path)) for excerpt in excerpts]
            tokens, weights = batch.tokens[0].tolist(), batch.weights[0].tolist()
            samples.append({"tokens": tokens, "weights": weights, "sources": sources})
        _follow_through_clean([source for sample in samples for source in sample["sources"]])
    return Trace(order.batch_of(step), samples, tokenizer)


def _find_start(run_dir: Path, step: int, abandoned: int | None) -> tuple[Event, Event]:
    """Return the start event that ran the step, and the latest one on the same data, which has its current paths."""
    events = read_events(run_dir)
    rollbacks = [number for number, event in enumerate(events) if event["event"] == "rollback"]
    if abandoned and abandoned > len(rollbacks):
        raise InputError(f"--abandoned {abandoned}: {run_dir} has had {format_count(len(rollbacks), 'rollback')}.")
    starts = effective_starts(events[: rollbacks[abandoned - 1]] if abandoned else events)
    if not starts:
        raise InputError(f"{run_dir} has no record of a start in events.jsonl, so what it read is not known.")
    if step <= starts[0]["step"]:
        parent = Path((starts[0]["origin"] or {}).get("folder", run_dir / "itself")).parent
        if parent == run_dir or not parent.is_dir():
            raise InputError(f"The record of {run_dir} begins after step {starts[0]['step']}. Name its parent run.")
        # The parent run may have changed its data order since, so use the order that this run recorded.
        parent_start, latest = _find_start(parent, step, None)
        phases = [phase for phase in starts[0]["phases"] if phase["first_step"] <= step]
        config = parent_start["config"] | {"run": starts[0]["config"]["run"]}
        return parent_start | {"config": config, "phases": phases, "skipped": starts[0]["skipped"]}, latest
    if step > starts[-1]["steps"]:
        raise InputError(f"--step {step} is past the run's last step, {starts[-1]['steps']}.")
    if not abandoned and all(line["step"] < step for line in read_lines(run_dir / METRICS_FILE)):
        logger.warning(f"The run has not logged step {step} yet. This is what it is due to read then.")
    start = [start for start in starts if start["step"] < step][-1]
    on_same_data = (
        event for event in reversed(events) if event.get("data", {}).get("training") == start["data"]["training"]
    )
    return start, next(on_same_data)


def _validation_files(data: DataConfig, paths_now: list[str]) -> list[SourceFiles]:
    """Find the validation files that still exist, also in a moved source. The run excluded them from training."""
    names = [Path(name).expanduser().absolute() for name in listed(data.val_path)]
    for old, new in zip(listed(data.path), paths_now, strict=False):
        folder = Path(old).expanduser().absolute()
        names += [new / name.relative_to(folder) for name in names if name.is_relative_to(folder)]
    found = []
    for name in dict.fromkeys(names):
        with suppress(InputError):
            found.append(find_source(str(name), "sft" if data.format == "sft" else "auto", "data.val_path", data))
    return found


def _describe_excerpt(excerpt: Excerpt, sidecar: Sidecar | None) -> dict[str, Any]:
    file, document = excerpt.shard.origin_of(excerpt.document)
    result: dict[str, Any] = {"file": file, "document": document, "offset": excerpt.offset, "length": excerpt.length}
    if sidecar:
        parts = [Part(source.file, source.documents, source.left_out) for source in sidecar.sources]
        file, document = locate_document(parts, document)
        result["prepared_from"] = {"file": file, "document": document}
    return result


def _follow_through_clean(sources: list[dict[str, Any]]) -> None:
    """Add `cleaned_from` to each source whose document is in a shard that `clean` wrote."""
    places = [source.get("prepared_from", source) for source in sources]
    found = origins((place["file"], place["document"]) for place in places)
    for source, place in zip(sources, places, strict=True):
        if origin := found.get((place["file"], place["document"])):
            source["cleaned_from"] = origin
