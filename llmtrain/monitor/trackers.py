"""wandb and TensorBoard. Neither can stall or end a run."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain
from llmtrain.console import say, warn
from llmtrain.errors import InputError, first_line

_SECONDS_TO_CONNECT = 15
_SECONDS_TO_FINISH = 10
_SECONDS_AT_THE_END = 30
_MOST_WAITING_LINES = 100_000


def check_trackers(config: Config) -> None:
    if config.log.tensorboard and find_spec("tensorboard") is None:
        raise InputError("log.tensorboard=true needs TensorBoard. Run `pip install tensorboard`.")


class Wandb:
    """Every call into wandb is made by a thread of our own, which is left behind if it is stuck."""

    def __init__(self, config: Config, run_id: str) -> None:
        self._config, self._run_id, self._had_outage = config, run_id, False
        self._lines: SimpleQueue[dict[str, float] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_all, name="llmtrain-wandb", daemon=True)
        self._thread.start()

    def write(self, line: dict[str, float]) -> None:
        if self._thread.is_alive() and self._lines.qsize() < _MOST_WAITING_LINES:
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_SECONDS_AT_THE_END)
        if self._thread.is_alive():
            warn("wandb does not answer, and is left behind. metrics.jsonl has every line.")
        if self._thread.is_alive() or self._had_outage:
            _disown_service()

    def _send_all(self) -> None:
        try:
            import wandb

            run = self._start(wandb)
            # wandb drops a step below its last one, as a resume's and a rollback's are. An axis of our own keeps them.
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            lines: Iterator[dict[str, float] | None] = iter(self._lines.get, None)
            for line in lines:
                run.log(line)
            run.finish()
        except Exception as error:  # Whatever it is, training goes on.
            warn(f"wandb failed ({first_line(error)}). The run goes on, and metrics.jsonl has every line.")

    def _start(self, wandb: Any) -> Any:
        config = self._config

        def start(mode: str) -> Any:
            timeouts = {"init_timeout": _SECONDS_TO_CONNECT, "finish_timeout": _SECONDS_TO_FINISH}
            return wandb.init(
                mode=mode,
                id=self._run_id,
                resume="allow" if mode == "online" else None,
                name=config.run.name,
                project=config.wandb.project,
                entity=config.wandb.entity,
                dir=config.run.dir,
                config=to_plain(config),
                allow_val_change=True,
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True, **timeouts),
            )

        if config.wandb.mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline means that nothing leaves the machine.
            return start("offline")
        try:
            if not wandb.login(prompt=False, verify=False):
                raise PermissionError("there is no key: run `wandb login`, or set WANDB_API_KEY")
            run = start("online")
        except Exception as error:  # An outage has many error types.
            self._had_outage = True
            folder = Path(config.run.dir, "wandb")
            warn(f"wandb logs offline ({first_line(error)}). Upload later with `wandb sync {folder}/offline-*`.")
            wandb.teardown()  # Its service holds on to the id of a run that failed to start.
            return start("offline")
        say(f"wandb: {run.url}")
        return run


def _disown_service() -> None:
    """wandb's own exit hook would wait for its service, which ends by itself once we are gone."""
    with suppress(ImportError, AttributeError):
        from wandb.sdk import wandb_setup

        wandb_setup.singleton()._connection._cleanup()


class TensorBoard:
    def __init__(self, run_dir: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = None
        try:
            self._writer = SummaryWriter(run_dir / "tensorboard", purge_step=steps_done + 1)
        except OSError as error:
            warn(f"TensorBoard's log cannot be written: {first_line(error)}.")

    def write(self, line: dict[str, float]) -> None:
        try:
            for key, value in line.items():
                if self._writer and key != "step" and math.isfinite(value):
                    self._writer.add_scalar(key, value, line["step"])
        except OSError as error:
            warn(f"TensorBoard's log ends here: {first_line(error)}.")
            self._writer = None

    def close(self) -> None:
        with suppress(OSError):
            if self._writer:
                self._writer.close()
