"""Checks what has changed between a checkpoint and its resume. `OnResume` lists the rules."""

import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import Config, LoraConfig
from llmtrain.config.validation import differences, flatten, parse_config, to_plain
from llmtrain.config.values import OnResume, resume_rules
from llmtrain.data.order import Order, Phase, Share, Span
from llmtrain.errors import InputError
from llmtrain.storage import hub
from llmtrain.training import ramp
from llmtrain.training.resume.history import CheckpointInfo, History
from llmtrain.training.timeline import Timeline, finished_warmup

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value, by dotted key."""


def resume_error(changes: Changes, config: Config) -> InputError:
    return InputError(
        f"A resume cannot change {_listing(changes)}. Set it back to resume the run in {config.run.dir}. To start "
        "afresh, choose another run.name or run.dir, or move the old run aside with checkpoint.resume=never."
    )


def absolute(init_from: str | None) -> str | None:
    return hub.absolute(init_from) if init_from else None


def _changes_under(rules: Container[OnResume], saved: TrainState, config: Config) -> Changes:
    """The changed keys that have one of these rules."""

    def rule_of(key: str) -> OnResume | None:
        section, name, *_ = key.split(".")
        return resume_rules(type(getattr(config, section))).get(name)

    changed = differences(saved.config, to_plain(config))
    return {key: change for key, change in changed.items() if rule_of(key) in rules}


def refuse_fixed_keys(saved: TrainState, config: Config) -> None:
    """The architecture is compared later, once its derived sizes are known."""
    fixed = _changes_under([OnResume.FIXED], saved, config)
    refused = {key: (old, new) for key, (old, new) in fixed.items() if new is not None and not key.startswith("lora.")}
    saved_lora = LoraConfig(**saved.config["lora"])
    refused |= differences({"lora": saved_lora.fixed_settings()}, {"lora": config.lora.fixed_settings()})

    also_fixed = []
    # A LoRA's base is identified by its fingerprint, so it may move.
    may_move = config.lora.rank and saved.init_from and config.model.init_from
    if saved.init_from != absolute(config.model.init_from) and not may_move:
        also_fixed.append("model.init_from")
    if not config.checkpoint.new_data:  # These keys change the samples, but not the data's fingerprint.
        if saved.config["data"]["format"] == config.data.format == "sft":
            also_fixed += ["data.pack", "data.loss_mask"]
        if config.data.start_token != "auto":
            also_fixed.append("data.start_token")
    refused |= {key: change for key, change in differences(saved.config, to_plain(config)).items() if key in also_fixed}
    if refused:
        raise resume_error(refused, config)
    _refuse_new_context(
        differences({"data.seq_len": saved.phases[-1].seq_len}, {"data.seq_len": config.data.seq_len}), config
    )


def refuse_other_architecture(saved: ModelConfig, model: ModelConfig, config: Config) -> None:
    """Only a context extension may change the architecture, and only with `checkpoint.new_data`."""
    changes = differences({"model": saved.architecture()}, {"model": model.architecture()})
    if fixed := {key: change for key, change in changes.items() if not model.is_context_key(key)}:
        raise resume_error(fixed, config)
    _refuse_new_context(_context_differences(saved, model), config)


def _refuse_new_context(changes: Changes, config: Config) -> None:
    if changes and not config.checkpoint.new_data:
        raise InputError(
            f"A resume cannot change {_listing(changes)}, unless you add checkpoint.new_data=true. That continues the "
            f"run in {config.run.dir} with the new context and keeps its optimizer. Otherwise set it back, or start "
            "afresh with another run.name or checkpoint.resume=never."
        )


def _context_differences(saved: ModelConfig, model: ModelConfig) -> Changes:
    """Unlike `differences`, this counts a key that only one of them has."""
    old, new = (flatten({"model": to_plain(one)}) for one in (saved, model))
    pairs = {key: (old.get(key), new.get(key)) for key in old | new if model.is_context_key(key)}
    return {key: (was, now) for key, (was, now) in pairs.items() if was != now}


def _context_changes(saved: TrainState, config: Config) -> Changes:
    before = parse_config(saved.config)
    length = differences({"data.seq_len": before.data.seq_len}, {"data.seq_len": config.data.seq_len})
    return length | _context_differences(before.model, config.model)


def announcements(saved: TrainState, config: Config) -> list[str]:
    changed = _changes_under([OnResume.ANNOUNCED, OnResume.CHANGES_LOSS], saved, config)
    changed |= _context_changes(saved, config)
    return [f"{key} {_format_value(old)} -> {_format_value(new)}" for key, (old, new) in changed.items()]


def timeline_after(resumed: CheckpointInfo | None, history: History, config: Config, shares: list[Share]) -> Timeline:
    """Build the timeline of a job that resumes from `resumed`, or starts at step 0."""
    saved, newest = resumed.state if resumed else None, history.newest_state
    if not resumed:
        _refuse_new_data_from_step_0(history, config, shares)
    order = order_after(saved, config, shares, newest)
    if resumed and not history.origin:
        _refuse_to_hide_a_divergence(resumed.state, resumed.checkpoint.folder, config, shares)
    order = _with_skips(order, saved.step if saved else 0, config, history.run_state.rollbacks)
    timeline = Timeline.of(config, order, finished_warmup(saved, config) if saved else None)
    if not saved or announcements(saved, config):  # A run that has started unchanged must be able to finish.
        timeline.check_lengths()
    return timeline


def order_after(
    saved: TrainState | None, config: Config, shares: list[Share], newest: TrainState | None = None
) -> Order:
    """Return the saved order of samples, with a new phase if the batch size, its ramp or the data has changed.

    `newest` is the run's latest checkpoint. Data that it was trained on does not count as new.
    """
    batch_size, seq_len = config.train.global_batch_size, config.data.seq_len
    if saved is None:
        return ramp.first_order(config, shares)
    order = Order(config.order_seed, saved.phases, saved.skipped)
    phase = order.phases[-1]
    change = _describe_data_change(phase, seq_len, shares)
    is_known = newest and not _describe_data_change(newest.phases[-1], seq_len, shares)
    may_change = config.checkpoint.new_data or is_known
    if not may_change and (reason := explain_changed_tokens(saved, config, shares)):
        raise InputError(
            f"This run cannot resume as it is. {reason} Add checkpoint.new_data=true to continue from step "
            f"{saved.step} on the corrected tokens, start a new run.dir with model.init_from={config.run.dir}, or "
            "finish the run with the version of llmtrain that started it."
        )
    if change and not may_change:
        raise InputError(
            f"A resume cannot change {change}. Set it back, or add checkpoint.new_data=true to resume from step "
            f"{saved.step} with the new data, or start afresh with another run.name or checkpoint.resume=never."
        )
    continued = order.continued(saved.step, batch_size, shares, seq_len)
    stages = ramp.ramp_after(saved, config, continued)
    is_same = not change and (batch_size, stages) == (phase.batch_size, order.ramp_after(saved.step))
    return order if is_same else continued.with_ramp(stages)


def explain_changed_tokens(saved: TrainState, config: Config, shares: list[Share]) -> str | None:
    """If a run of an earlier release now gets different tokens from the same `data.path`, explain why."""
    is_same_path = saved.config["data"]["path"] == config.data.path
    has_same_tokens = [share.fingerprint for share in saved.phases[-1].shares] == [one.fingerprint for one in shares]
    is_recut = any(share.split for share in shares)
    if saved.format_version > 1 or has_same_tokens or is_recut or not is_same_path:
        return None
    return (
        f"{', '.join(share.name for share in shares)} no longer gives the tokens that the run trained on. Unless the "
        "files have changed, the cause is that an earlier version of llmtrain started the run, and misread some data: "
        "chat templates, fields of examples, or the files of a folder. CHANGELOG.md has the details."
    )


def _with_skips(order: Order, steps_done: int, config: Config, from_rollbacks: list[Span]) -> Order:
    """Add the batches to skip. One that the checkpoint has already trained on cannot be skipped any more."""

    def is_in_the_past(span: Span) -> bool:
        return order.skipping([span]).batch_of(steps_done) != order.batch_of(steps_done)

    for first, last in filter(is_in_the_past, config.train.skip_batches):
        raise InputError(
            f"train.skip_batches has [{first},{last}], and step {steps_done} has already trained on some of those. "
            "Go back to a checkpoint before them with checkpoint.resume=FOLDER."
        )
    return order.skipping([*config.train.skip_batches, *(span for span in from_rollbacks if not is_in_the_past(span))])


def _refuse_to_hide_a_divergence(saved: TrainState, folder: Path, config: Config, shares: list[Share]) -> None:
    """A change that alters the probe's loss would keep the detector from confirming a suspected divergence."""
    keys = list(_changes_under([OnResume.CHANGES_LOSS], saved, config) | _context_changes(saved, config))
    if saved.is_worse and (keys or _describe_data_change(saved.phases[-1], config.data.seq_len, shares)):
        raise InputError(
            f"The run may have diverged: the model in {folder} is worse than it has been. Resume without the change of "
            f"{', '.join(keys) or 'the data'} for {config.divergence.patience} steps or more, so that it can roll "
            "back. Or name the checkpoint to resume from, this one or an earlier one, with checkpoint.resume=FOLDER."
        )


def _refuse_new_data_from_step_0(history: History, config: Config, shares: list[Share]) -> None:
    """Redoing a run's steps on other data would replace its model with one that never saw the first data."""
    newest = history.newest_state
    earlier = newest.phases if newest else history.run_state.first_phase
    has_new_context = newest and _context_changes(newest, config)
    if has_new_context or any(_describe_data_change(phase, config.data.seq_len, shares) for phase in earlier):
        what = "context" if has_new_context else "data"
        raise InputError(
            f"The run has changed its {what}, so it needs optimizer state to resume, and {config.run.dir} has none. "
            f"Start a new run.dir from its weights, with model.init_from={config.run.dir}, or start again on its first "
            f"{what} with checkpoint.resume=never."
        )


def first_phase_if_data_changed(order: Order) -> list[Phase]:
    first = order.phases[0]
    return [first] if any(_describe_data_change(first, one.seq_len, one.shares) for one in order.phases) else []


def _describe_data_change(phase: Phase, seq_len: int, new: Sequence[Share]) -> str | None:
    old = phase.shares
    if phase.seq_len not in (0, seq_len):
        return f"data.seq_len (was {phase.seq_len}, now {seq_len})"
    if [share.fingerprint for share in old] != [share.fingerprint for share in new]:
        was, now = (", ".join(share.name for share in shares) for shares in (old, new))
        return f"data.path: the tokens of {now} are not those that the run read from {was}"
    if [share.identity for share in old] != [share.identity for share in new]:
        return "data.val_fraction or data.val_path: other samples would be held out"
    if any(abs(before.weight - after.weight) > 1e-12 for before, after in zip(old, new, strict=True)):
        return f"data.weights (were {', '.join(f'{share.weight:.4g}' for share in old)})"
    return None


def _listing(changes: Changes) -> str:
    return ", ".join(
        f"{key} (was {_format_value(old)}, now {_format_value(new)})" for key, (old, new) in changes.items()
    )


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
