"""How much disk a run's checkpoints take."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from llmtrain.checkpoint.layout import step_of
from llmtrain.checkpoint.retention import TIMED_SAVES_KEPT
from llmtrain.config.schema import Config
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.optim.optimizer import state_bytes
from llmtrain.storage.files import safe_glob, size_or_zero
from llmtrain.system.console import format_bytes, logger


@dataclass(frozen=True)
class CheckpointSize:
    model: int
    optimizer: int
    is_in_parts: bool

    @staticmethod
    def of(model: LanguageModel, config: Config) -> "CheckpointSize":
        specs, leaves_out_base = model.specs.values(), config.lora.rank and config.model.init_from
        weights = sum(4 * spec.size for spec in specs if spec.trains or not leaves_out_base)
        return CheckpointSize(weights, state_bytes(specs, config.optimizer), weights > config.checkpoint.shard_gb * 1e9)

    def snapshot_bytes(self, world_size: int, ranks: int) -> int:
        """The host memory that a background save takes on rank 0 and the next `ranks - 1` ranks together."""
        weights = self.model * ranks // world_size if self.is_in_parts else self.model
        return weights + self.optimizer * ranks // world_size

    def peak_on_disk(self, config: Config, steps: int) -> int:
        """The size of the checkpoints that retention keeps, and of one more that is being written."""
        saving = config.checkpoint
        by_steps = (steps - 1) // saving.every if saving.every else 0
        timed = TIMED_SAVES_KEPT + 1 if saving.every_minutes else 0
        milestones = sum(step <= steps for step in set(saving.milestones)) + (config.scheduler.name == "wsd")
        models = (min(by_steps, saving.keep) if saving.keep else by_steps) + 1 + timed
        optimizers = min(by_steps + timed + saving.final_optimizer, max(saving.keep_optimizer, 1) + 1, models)
        return (models + milestones) * self.model + (optimizers + milestones) * self.optimizer


def nearest_existing_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.is_dir())


def room_for_checkpoints(run_dir: Path) -> int:
    """The free space, plus the space that the run's checkpoints already take."""
    own = [path for path in run_dir.glob("*") if step_of(path) is not None]
    taken = sum(size_or_zero(file) for path in own for file in ([path] if path.is_file() else safe_glob(path, "*")))
    return shutil.disk_usage(nearest_existing_folder(run_dir)).free + taken


def describe_shortage(size: CheckpointSize, config: Config, steps: int) -> str | None:
    needed, room = size.peak_on_disk(config, steps), room_for_checkpoints(Path(config.run.dir))
    if needed <= room:
        return None
    return (
        f"The checkpoints will take up to {format_bytes(needed)}, and run.dir has room for {format_bytes(room)}. "
        "Lower checkpoint.keep or checkpoint.keep_optimizer, save less often, or choose a larger disk."
    )


def check_room(size: CheckpointSize, config: Config, steps: int) -> None:
    """Refuse a run whose first save must fail, and warn of one whose later saves may."""
    saves_optimizer = 0 < config.checkpoint.every < steps or config.train.stop_at or config.checkpoint.final_optimizer
    first, room = size.model + size.optimizer * bool(saves_optimizer), room_for_checkpoints(Path(config.run.dir))
    if first > room:
        raise InputError(
            f"One checkpoint takes {format_bytes(first)}, and run.dir={config.run.dir} has room for "
            f"{format_bytes(room)}. Make room, or choose a run.dir on a larger disk."
        )
    if problem := describe_shortage(size, config, steps):
        logger.warning(problem)
