"""wandb and TensorBoard. Neither can stall or end a run."""

import math
import os
import threading
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from llmtrain.config.schema import Config, LogConfig
from llmtrain.config.validation import to_plain
from llmtrain.errors import InputError, first_line
from llmtrain.system.console import logger

_CONNECT_SECONDS = 15
_FINISH_SECONDS = 10
_CLOSE_SECONDS = 30
_MAX_QUEUED_LINES = 100_000
_MAX_DELETED_RUNS = 20
# Match the text, because servers send it with status 400, 409 or 410, and 409 has other causes too.
_DELETED_RUN_MESSAGE = "previously created and deleted"


def check_trackers(config: LogConfig) -> None:
    if config.tensorboard and find_spec("tensorboard") is None:
        raise InputError("log.tensorboard=true needs TensorBoard. Run `pip install tensorboard`.")


class Wandb:
    """Logs to wandb from a background thread, which is abandoned if it hangs."""

    def __init__(self, config: Config, run_id: str) -> None:
        self._config, self._first_id, self._had_outage = config, run_id, False
        self._replacements = 0
        self._lines: SimpleQueue[dict[str, float] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send_all, name="llmtrain-wandb", daemon=True)
        self._thread.start()

    def write(self, line: dict[str, float]) -> None:
        if self._thread.is_alive() and self._lines.qsize() < _MAX_QUEUED_LINES:
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            logger.warning("wandb does not answer, so llmtrain stops waiting for it. metrics.jsonl has every line.")
        if self._thread.is_alive() or self._had_outage:
            _disown_service()

    def _send_all(self) -> None:
        try:
            import wandb

            run = self._start(wandb)
            # wandb drops steps below its last one, as after a resume or rollback. A custom step axis keeps them.
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            while (line := self._lines.get()) is not None:
                run.log(line)
            run.finish()
        except Exception as error:  # Whatever it is, training continues.
            self._had_outage = True
            logger.warning(f"wandb failed ({first_line(error)}). Training continues, and metrics.jsonl has every line.")

    def _start(self, wandb: Any) -> Any:
        folder = Path(self._config.run.dir, "wandb")
        # Find the latest replacement id from wandb's folder names. Asking the server gives the same id, but slowly.
        suffixes = (path.name.rpartition("-")[2] for path in folder.glob(f"*run-*-{self._first_id}-*"))
        self._replacements = max(map(int, filter(str.isdecimal, suffixes)), default=0)
        if self._config.wandb.mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Offline means that nothing leaves the machine.
            return self._init(wandb, "offline")
        try:
            run = self._start_online(wandb)
        except Exception as error:  # An outage has many error types.
            self._had_outage = True
            logger.warning(f"wandb logs offline ({first_line(error)}). Upload with `wandb sync {folder}/offline-*`.")
            wandb.teardown()  # Its service keeps the id of a run that failed to start.
            return self._init(wandb, "offline")
        logger.info(f"wandb: {run.url}")
        return run

    def _start_online(self, wandb: Any) -> Any:
        """Start an online run. The server never accepts a deleted run's id again, so use ID-1, then ID-2."""
        if not wandb.login(prompt=False, verify=False):
            raise PermissionError("there is no key: run `wandb login`, or set WANDB_API_KEY")
        for _ in range(_MAX_DELETED_RUNS):
            try:
                return self._init(wandb, "online")
            except wandb.Error as error:
                if _DELETED_RUN_MESSAGE not in str(error):
                    raise
            deleted = self._run_id
            self._replacements += 1
            logger.warning(f"The wandb run {deleted} was deleted on the server. Logging to the run {self._run_id}.")
        return self._init(wandb, "online")

    @property
    def _run_id(self) -> str:
        return f"{self._first_id}-{self._replacements}" if self._replacements else self._first_id

    def _init(self, wandb: Any, mode: str) -> Any:
        config, timeouts = self._config, {"init_timeout": _CONNECT_SECONDS, "finish_timeout": _FINISH_SECONDS}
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


def _disown_service() -> None:
    """Remove wandb's exit hook, which would wait for its service. The service ends by itself after we exit."""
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
            logger.warning(f"TensorBoard's log cannot be written: {first_line(error)}.")

    def write(self, line: dict[str, float]) -> None:
        try:
            for key, value in line.items():
                if self._writer and key != "step" and math.isfinite(value):
                    self._writer.add_scalar(key, value, line["step"])
        except OSError as error:
            logger.warning(f"TensorBoard's log ends here: {first_line(error)}.")
            self._writer = None

    def close(self) -> None:
        with suppress(OSError):
            if self._writer:
                self._writer.close()
