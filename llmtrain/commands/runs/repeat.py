import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from llmtrain import launch
from llmtrain.commands.arguments import Parser, positive
from llmtrain.config.compose import Job
from llmtrain.config.schema import Config, ParallelConfig
from llmtrain.config.validation import flatten, migrate_config, parse_config
from llmtrain.errors import InputError, Interrupted
from llmtrain.monitor.events import Event, effective_starts, in_working_directory, read_events, run_folder
from llmtrain.system.console import logger


def main(arguments: list[str]) -> int:
    parser = Parser(
        "repeat",
        "Reproduce a run from its events.jsonl in a new folder, and warn if software, hardware or data differ.\n"
        "Settings that were changed at a resume are changed at the same step.",
        "llmtrain repeat runs/llama2_tiny",
    )
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("--output", type=Path, metavar="DIR", help="the new run.dir; by default RUN-repeat")
    parser.add_argument("--devices", type=positive, metavar="N", help="local ranks; by default the original's")
    options = parser.parse_args(arguments)
    original = run_folder(options.run).resolve()
    output = (options.output or original.with_name(f"{original.name}-repeat")).expanduser().resolve()
    if not (starts := effective_starts(read_events(original))):
        raise InputError(f"{options.run} has no record of a start in events.jsonl, so it cannot be repeated.")
    if output == original or any(start["repeats"] != starts[0]["run_id"] for start in read_events(output, "start")):
        raise InputError(f"{output} holds a run that is not a repeat of this one. Choose a new folder with --output.")

    stages = list(_stages(starts, output, options.devices))
    for number, ((start, config), next_stage) in enumerate(zip_longest(stages, stages[1:])):
        config["train"]["stop_at"] = next_stage[0]["step"] if next_stage else starts[-1]["config"]["train"]["stop_at"]
        _use_starting_points(config, original, start if number == 0 else None)
        if next_stage and any(event["step"] >= next_stage[0]["step"] for event in read_events(output, "save")):
            continue  # An earlier call got past this stage.
        job = Job(_on_its_devices(parse_config(config)), [], arguments=["repeat", *arguments], repeats=start)
        job = replace(job, recipe_keys=list(flatten({"model": config["model"]})))
        with in_working_directory(start):
            result = launch.run(job, owns_process=True)
        if result.interrupted or not (result.finished or result.step == job.config.train.stop_at):
            return Interrupted.status if result.interrupted else 0
    return 0


def _on_its_devices(config: Config) -> Config:
    """Replace a layout that `--devices` does not suit. Sharding suits any number, and gives the same curve."""
    devices = int(config.run.devices)
    if devices % config.parallel.devices == 0:
        return config
    logger.info(f"--devices {devices} does not suit the run's layout, so the repeat uses parallel.shard={devices}.")
    return replace(config, parallel=ParallelConfig(shard=devices))


def _use_starting_points(config: dict[str, Any], original: Path, first_start: Event | None) -> None:
    """Point the config at the original run's kept starting weights, since their source may have changed or moved."""
    from llmtrain.checkpoint.starting_points import kept_folder, locate_base
    from llmtrain.run_dir.state import RunState

    if (state := RunState.read(original)) and state.base:
        config["model"]["init_from"] = locate_base(state.base, original / "checkpoint")
    if first_start and first_start["step"]:
        origin = first_start["origin"]
        candidates = [kept_folder(original, origin["weights"]), Path(origin["folder"])] if origin else [original]
        config["checkpoint"]["resume"] = str(next(filter(Path.is_dir, candidates), candidates[-1]))


def _stages(starts: list[Event], output: Path, devices: int | None) -> Iterator[tuple[Event, dict[str, Any]]]:
    """Yield the start events at which a setting changed, each with the config that repeats it."""
    previous = None
    for start in starts:
        config = copy.deepcopy(migrate_config(start["config"]))
        config["run"] |= {"dir": str(output), "job_id": "0", "devices": devices or start["hardware"]["ranks"]}
        config["train"] |= {"stop_at": None, "max_minutes": None, "skip_batches": starts[-1]["skipped"]}
        config["checkpoint"] |= {"resume": "auto", "new_data": True}
        config["wandb"]["mode"] = "disabled"
        if config != previous:
            previous = copy.deepcopy(config)
            yield start, config
