"""The results of `scripts/gpu_report`. Both of its files are rewritten after each measurement."""

import json
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.support.gpu_packages import is_installed

Result = dict[str, Any]


class Report:
    def __init__(self, folder: Path, machine: str) -> None:
        """Earlier results in `folder` are kept if they come from the same kind of machine."""
        self.folder, self._machine = folder, machine
        self._part, self._deadline, self.has_failures = "", 0.0, False
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "results.json"
        stored: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"machine": machine}
        if stored["machine"] != machine:
            raise SystemExit(f"{folder} has results from another machine: {stored['machine']} Choose another --output.")
        self._results: list[Result] = stored.get("results", [])

    def begin(self, part: str, deadline: float) -> None:
        self._part, self._deadline = part, deadline
        self._results = [result for result in self._results if result["part"] != part]

    def measure(self, name: str, needs: Sequence[str], work: Callable[[], Result]) -> None:
        """Record what `work` returns, or why it could not. Whatever happens, the next measurement still runs."""
        if missing := [module for module in needs if not is_installed(module)]:
            self._add(name, {"problem": f"skipped, because {' and '.join(missing)} could not be found"})
            return
        try:
            with _time_limit(self._deadline - time.monotonic()):
                result = work()
        except TimeoutError:
            result = {"problem": "not finished within the part's time"}
        except (Exception, SystemExit) as error:  # The benchmark exits with the output of a trainer that has failed.
            with (self.folder / "errors.log").open("a") as log:
                print(f"== {self._part}: {name}\n{error}\n", file=log)
            last_line = (str(error).strip() or repr(error)).splitlines()[-1]
            result = {"problem": f"failed, see errors.log: {last_line[:200]}"}
        self.has_failures |= "problem" in result
        self._add(name, result)

    def as_markdown(self) -> str:
        speeds = [one for one in self._results if "mfu" in one and "loss" not in one]
        precisions = {one["name"]: one for one in self._results if "loss" in one}
        tables = [
            _table(
                "Speed",
                ["Run", "Tokens/s", "Against the fastest peer", "MFU", "Memory, GiB"],
                [_speed_row(one, speeds) for one in speeds],
            ),
            _table(
                "fp8",
                ["Precision", "Tokens/s", "Against bf16", "Final loss", "Against bf16", "Memory, GiB"],
                [_precision_row(one, precisions.get("bf16")) for one in precisions.values()],
            ),
            _table(
                "Tests",
                ["Part", "Passed", "Failed", "Skipped"],
                [
                    [one["name"], one["passed"], one["failed"], one["skipped"]]
                    for one in self._results
                    if "passed" in one
                ],
            ),
            _table(
                "Planned and measured memory",
                ["Run", "Planned, GiB", "Measured, GiB", "Error"],
                [_memory_row(one) for one in self._results if "planned_bytes" in one],
            ),
        ]
        problems = [f"- {one['name']}: {one['problem']}\n" for one in self._results if "problem" in one]
        notes = f"## Problems\n\n{''.join(problems)}" if problems else ""
        return "\n".join(filter(None, [f"# GPU report\n\n{self._machine}\n", *tables, notes]))

    def _add(self, name: str, result: Result) -> None:
        print(f"  {name}: {result.get('problem') or json.dumps(result)}")
        self._results.append({"part": self._part, "name": name} | result)
        (self.folder / "results.json").write_text(json.dumps({"machine": self._machine, "results": self._results}))
        (self.folder / "report.md").write_text(self.as_markdown())


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError

    if seconds <= 0:
        expire()
    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _table(title: str, header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) if rows else ""


def _speed_row(result: Result, everyone: list[Result]) -> list[str]:
    peers = [one["tokens_per_s"] for one in everyone if one["is_peer"] and one["shape"] == result["shape"]]
    speed = result["tokens_per_s"]
    ratio = f"{speed / max(peers):.2f}" if peers else "no peer"
    return [result["name"], f"{speed:,.0f}", ratio, f"{result['mfu']:.1%}", _gib(result["bytes"])]


def _precision_row(result: Result, bf16: Result | None) -> list[str]:
    speed, loss = result["tokens_per_s"], result["loss"]
    faster, worse = (f"{speed / bf16['tokens_per_s']:.2f}", f"{loss / bf16['loss'] - 1:+.2%}") if bf16 else ("", "")
    return [result["name"], f"{speed:,.0f}", faster, f"{loss:.4f}", worse, _gib(result["bytes"])]


def _memory_row(result: Result) -> list[str]:
    planned, measured = result["planned_bytes"], result["bytes"]
    return [f"`{result['name']}`", _gib(planned), _gib(measured), f"{planned / measured - 1:+.0%}"]


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f}"
