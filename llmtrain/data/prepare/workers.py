"""Calls one function on many items in worker processes, and returns the results in order.

`multiprocessing` would fork a process that holds threads and a GPU, or else run the user's script a second time.
"""

import fcntl
import gc
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from typing import Any, Generic, TypeVar

from llmtrain.errors import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")

_GROUPS_AHEAD, _BYTES_AHEAD = 3, 1 << 30
# Each message interrupts a worker, so items that are quick to process are sent in groups.
_SECONDS_PER_GROUP, _BYTES_PER_GROUP = 0.1, 1 << 22
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
# A tokenizer makes random accesses to hundreds of megabytes of tables, which is quicker on huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class _Worker:
    """A worker process. It exits when its input closes, so it never outlives the parent."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_HUGE_PAGES | os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        with suppress(OSError, AttributeError):
            for pipe in (self._input, self._output):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._sender = ThreadPoolExecutor(1)
        self.send(pickle.dumps(function))

    def send(self, *pickles: bytes) -> None:
        self._sender.submit(lambda: (self._input.writelines(pickles), self._input.flush()))

    def receive(self) -> Any:
        try:
            return pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            raise Failure(
                f"A tokenising process ended with status {self._process.wait()}. If memory ran out, use fewer with "
                "data.workers=N. Run the same command again to resume."
            ) from None

    def close(self) -> None:
        self._process.kill()
        self._sender.shutdown(cancel_futures=True)
        with suppress(OSError), self._process:
            pass


class Workers(Generic[Item, Result]):
    def __init__(self, function: Callable[[Item], Result], count: int) -> None:
        """With a `count` of 0, this process does the work. Workers start when they are first needed."""
        self._function, self._count, self._started = function, count, ExitStack()
        self._turns = cycle(self._started.enter_context(closing(_Worker(function))) for _ in range(count))
        self._items_per_group = 1.0

    def map(self, items: Iterable[tuple[Any, Item]]) -> Iterator[tuple[Any, Result]]:
        """Yield the results in order. A failure of `items` or of the function is raised at its place in the order."""
        if not self._count:
            yield from ((label, self._function(item)) for label, item in items)
            return
        pending: deque[tuple[list[Any], _Worker, int]] = deque()
        failures: list[Failure] = []
        for labels, pickles in self._grouped(items, failures):
            worker = next(self._turns)
            worker.send(pickle.dumps(len(pickles)), *pickles)
            pending.append((labels, worker, sum(map(len, pickles))))
            while len(pending) >= _GROUPS_AHEAD * self._count or sum(size for *_, size in pending) >= _BYTES_AHEAD:
                yield from self._results(*pending.popleft()[:2])
        for labels, worker, _ in pending:
            yield from self._results(labels, worker)
        if failures:
            raise failures[0]

    def _grouped(self, items: Iterable[tuple[Any, Item]], failures: list[Failure]) -> Iterator[tuple[list, list]]:
        """Yield (labels, pickles). A failure of `items` ends the last group, and is added to `failures`."""
        labels, pickles, size = [], [], 0
        try:
            for label, item in items:
                labels.append(label)
                pickles.append(pickle.dumps(item))
                if (size := size + len(pickles[-1])) >= _BYTES_PER_GROUP or len(labels) >= self._items_per_group:
                    yield labels, pickles
                    labels, pickles, size = [], [], 0
        except Failure as failure:
            failures.append(failure)
        if labels:
            yield labels, pickles

    def _results(self, labels: list[Any], worker: _Worker) -> Iterator[tuple[Any, Result]]:
        results, failure, seconds = worker.receive()
        # The group size at most doubles, since a few quick items say little about the next ones.
        self._items_per_group = len(results) * _SECONDS_PER_GROUP / max(seconds, _SECONDS_PER_GROUP / 2)
        yield from zip(labels, results, strict=not failure)
        if failure:
            raise failure

    def close(self) -> None:
        self._started.close()


def _serve() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the results.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        gc.freeze()  # The collector need not walk the vocabulary again and again.
        while True:
            items = [pickle.load(sys.stdin.buffer) for _ in range(pickle.load(sys.stdin.buffer))]
            start, results, failure = time.monotonic(), [], None
            try:
                for item in items:
                    results.append(function(item))
            except Failure as error:
                failure = error
            pickle.dump((results, failure, time.monotonic() - start), output)
            output.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
