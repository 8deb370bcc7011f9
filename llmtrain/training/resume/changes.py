"""What may change between a checkpoint and its resume: some things freely, some announced, some never."""

import json
from pathlib import Path
from typing import Any

from llmtrain.checkpoint.state import TrainState
from llmtrain.config.schema import Config, LoraConfig
from llmtrain.config.validation import flatten, to_plain
from llmtrain.data.order import Order, Phase, Share, Span
from llmtrain.errors import InputError
from llmtrain.storage import hub

_FIXED = ("run.seed", "data.seq_len", "optimizer.name")
_CHANGING_THE_LOSS = (
    *("model.attention_dropout", "model.hidden_dropout", "lora.dropout", "model.l2wrap", "model.settings."),
    *("data.mask_documents", "data.pack", "data.loss_mask"),
)
_ANNOUNCED = (
    *_CHANGING_THE_LOSS,
    *("optimizer.", "scheduler."),
    *("train.steps", "train.tokens", "train.epochs", "train.global_batch_size", "train.grad_clip"),
)


def refusal(changes: dict[str, tuple[Any, Any]], config: Config) -> InputError:
    listing = ", ".join(f"{key} (was {_spell(old)}, now {_spell(new)})" for key, (old, new) in changes.items())
    return InputError(
        f"A resume cannot change {listing}. Set it back to go on with the run in {config.run.dir}. To start afresh, "
        "choose another run.name or run.dir, or move the old run aside with checkpoint.resume=never."
    )


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Of the dotted keys that both have."""
    old, new = flatten(old), flatten(new)
    return {key: (old[key], value) for key, value in new.items() if key in old and old[key] != value}


def absolute(init_from: str | None) -> str | None:
    return hub.absolute(init_from) if init_from else None


def refuse_fixed_keys(saved: TrainState, config: Config) -> None:
    changes = differences(saved.config, to_plain(config))
    refused = {key: change for key, change in changes.items() if key in _FIXED}
    refused |= differences({"lora": LoraConfig(**saved.config["lora"]).shape()}, {"lora": config.lora.shape()})
    if config.data.seed is not None:
        refused |= {key: change for key, change in changes.items() if key == "data.seed"}
    # A LoRA's base is known by its fingerprint, wherever it is.
    may_move = config.lora.rank and saved.init_from and config.model.init_from
    if "model.init_from" in changes and saved.init_from != absolute(config.model.init_from) and not may_move:
        refused["model.init_from"] = changes["model.init_from"]
    if saved.config["data"]["format"] == config.data.format == "sft" and not config.checkpoint.new_data:
        refused |= {key: change for key, change in changes.items() if key in ("data.pack", "data.loss_mask")}
    if config.data.start_token != "auto" and not config.checkpoint.new_data:
        refused |= {key: change for key, change in changes.items() if key == "data.start_token"}
    if refused:
        raise refusal(refused, config)


def announcements(saved: TrainState, config: Config) -> list[str]:
    changes = differences(saved.config, to_plain(config))
    return [
        f"{key} {_spell(old)} -> {_spell(new)}" for key, (old, new) in changes.items() if key.startswith(_ANNOUNCED)
    ]


def order_after(
    saved: TrainState | None, config: Config, shares: list[Share], newest: TrainState | None = None
) -> Order:
    """The order of samples: the saved one, with a new phase if the batch size or the data has changed.

    Data that `newest`, a later checkpoint of the run, was trained on is not new to the run.
    """
    batch_size = config.train.global_batch_size
    if saved is None:
        return Order(config.order_seed, [Phase(1, batch_size, tuple(shares))])
    order = Order(config.order_seed, saved.phases, saved.skipped)
    phase = order.phases[-1]
    change = _data_change(phase.shares, shares)
    may_change = config.checkpoint.new_data or (newest and not _data_change(newest.phases[-1].shares, shares))
    if not may_change and (reason := reading_change(saved, config, shares)):
        raise InputError(
            f"This run cannot resume as it is. {reason} Add checkpoint.new_data=true to continue from step "
            f"{saved.step} on the corrected tokens, start a new run.dir with model.init_from={config.run.dir}, or "
            "finish the run with the version of llmtrain that started it."
        )
    if change and not may_change:
        raise InputError(
            f"A resume cannot change {change}. Set it back, or add checkpoint.new_data=true to go on from step "
            f"{saved.step} with the new data, or start afresh with another run.name or checkpoint.resume=never."
        )
    return order.continued(saved.step, batch_size, shares) if change or batch_size != phase.batch_size else order


def reading_change(saved: TrainState, config: Config, shares: list[Share]) -> str | None:
    """Why a run of an earlier release now gets other tokens from the same `data.path`, if it does."""
    is_same_path = saved.config["data"]["path"] == config.data.path
    has_same_tokens = [share.fingerprint for share in saved.phases[-1].shares] == [one.fingerprint for one in shares]
    if saved.format_version > 1 or has_same_tokens or not is_same_path:
        return None
    return (
        f"{', '.join(share.name for share in shares)} no longer gives the tokens that the run trained on. Unless the "
        "files have changed, the cause is that an earlier version of llmtrain started the run, and misread some data: "
        "chat templates, fields of examples, or the files of a folder. CHANGELOG.md has the details."
    )


def with_skips(order: Order, steps_done: int, config: Config, of_rollbacks: list[Span]) -> Order:
    """A batch that the checkpoint has trained on cannot be skipped any more."""

    def is_behind(span: Span) -> bool:
        return order.skipping([span]).batch_of(steps_done) != order.batch_of(steps_done)

    for first, last in filter(is_behind, config.train.skip_batches):
        raise InputError(
            f"train.skip_batches has [{first},{last}], and step {steps_done} has already trained on some of those. "
            "Go back to a checkpoint before them with checkpoint.resume=FOLDER."
        )
    return order.skipping([*config.train.skip_batches, *(span for span in of_rollbacks if not is_behind(span))])


def refuse_to_hide_a_divergence(saved: TrainState, folder: Path, config: Config, shares: list[Share]) -> None:
    """After these changes the probe has other losses, so it could no longer confirm its suspicion."""
    keys = [key for key in differences(saved.config, to_plain(config)) if key.startswith(_CHANGING_THE_LOSS)]
    if saved.is_worse and (keys or _data_change(saved.phases[-1].shares, shares)):
        raise InputError(
            f"The run may have diverged: the model in {folder} is worse than it has been. Resume without the change of "
            f"{', '.join(keys) or 'the data'} for {config.divergence.patience} steps or more, so that it can roll "
            "back. Or name the checkpoint to go on from, this one or an earlier one, with checkpoint.resume=FOLDER."
        )


def refuse_new_data_from_step_0(earlier: list[Phase], config: Config, shares: list[Share]) -> None:
    """Redoing a run's steps on other data would replace it with a model that never saw the old."""
    if any(_data_change(phase.shares, shares) for phase in earlier):
        raise InputError(
            f"The data that the run went on with needs optimizer state to go on from, and {config.run.dir} has none. "
            f"Start a new run.dir from its weights, with model.init_from={config.run.dir}, or start again on its first "
            "data with checkpoint.resume=never."
        )


def first_phase_if_data_changed(order: Order) -> list[Phase]:
    first = order.phases[0]
    return [first] if any(_data_change(first.shares, list(phase.shares)) for phase in order.phases) else []


def _data_change(old: tuple[Share, ...], new: list[Share]) -> str | None:
    if [share.fingerprint for share in old] != [share.fingerprint for share in new]:
        was, now = (", ".join(share.name for share in shares) for shares in (old, new))
        return f"data.path: the tokens of {now} are not those that the run read from {was}"
    if [share.identity for share in old] != [share.identity for share in new]:
        return "data.val_fraction or data.val_path: other samples would be held out"
    if any(abs(before.weight - after.weight) > 1e-12 for before, after in zip(old, new, strict=True)):
        return f"data.weights (were {', '.join(f'{share.weight:.4g}' for share in old)})"
    return None


def _spell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
