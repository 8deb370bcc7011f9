"""Shortens a recipe to a few steps, for a trial or a debug run."""

from dataclasses import replace

from llmtrain.config.schema import Config

TRIAL_STEPS = 10
TRIAL_BATCH_SIZE = 16


def shorten(config: Config, overridden_keys: list[str]) -> Config:
    """Return `config` with a trial's length, batch size and schedule. Keys given on the command line are kept."""

    def unless_overridden(section: str, **values: object) -> dict:
        return {key: value for key, value in values.items() if f"{section}.{key}" not in overridden_keys}

    train, scheduler = config.train, config.scheduler
    length_is_typed = any(
        f"train.{key}" in overridden_keys and getattr(train, key) for key in ("steps", "tokens", "epochs")
    )
    steps = None if length_is_typed else min(train.steps or TRIAL_STEPS, TRIAL_STEPS)
    batch_size = min(train.global_batch_size, TRIAL_BATCH_SIZE)
    shortened = unless_overridden("train", steps=steps, tokens=None, epochs=None, global_batch_size=batch_size)
    train = replace(train, **shortened)

    # A warm-up or decay sized for the whole recipe would keep the learning rate near 0, or never let it fall.
    warmup_is_too_long = (scheduler.warmup_steps or 0) >= min(train.steps or TRIAL_STEPS, TRIAL_STEPS)
    if warmup_is_too_long and "scheduler.warmup_steps" not in overridden_keys:
        scheduler = replace(scheduler, **unless_overridden("scheduler", warmup_steps=None, warmup_ratio=0.2))
    if scheduler.decay_steps > TRIAL_STEPS:
        scheduler = replace(scheduler, **unless_overridden("scheduler", decay_steps=0))
    return replace(config, train=train, scheduler=scheduler)
