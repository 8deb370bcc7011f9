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
from contextlib import suppress
from typing import IO, Any, Generic, TypeVar

from llmtrain.errors import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")
Label = TypeVar("Label")

_GROUPS_AHEAD, _BYTES_AHEAD = 3, 1 << 30
# Each message interrupts a worker, so items that are quick to process are sent in groups.
_SECONDS_PER_GROUP, _BYTES_PER_GROUP = 0.1, 1 << 22
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
# A tokenizer makes random accesses to hundreds of megabytes of tables, which is quicker on huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class _Worker:
    """A worker process. It exits when its input closes, so it never outlives the parent."""

    def __init__(self, function: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_HUGE_PAGES | os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )
        assert self._process.stdin and self._process.stdout
        self._input: IO[bytes] = self._process.stdin
        self._output: IO[bytes] = self._process.stdout
        with suppress(OSError, AttributeError):
            for pipe in (self._input, self._output):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._sender = ThreadPoolExecutor(1)
        self.send(function)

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
        self._function, self._count = function, count
        self._started: list[_Worker] = []
        self._items_per_group = 1.0

    def map(self, items: Iterable[tuple[Label, Item]]) -> Iterator[tuple[Label, Result]]:
        """Yield the results in order. A failure of `items` or of the function is raised at its place in the order."""
        if not self._count:
            yield from ((label, self._function(item)) for label, item in items)
            return
        pending: deque[tuple[list[Label], _Worker, int]] = deque()

        def has_room() -> bool:
            return len(pending) < _GROUPS_AHEAD * self._count and sum(size for *_, size in pending) < _BYTES_AHEAD

        numbered, failure = enumerate(self._grouped(items)), None
        while True:
            try:
                while not failure and has_room() and (entry := next(numbered, None)):
                    number, (labels, pickles) = entry
                    if len(self._started) <= number % self._count:
                        self._started.append(_Worker(pickle.dumps(self._function)))
                    worker = self._started[number % self._count]
                    worker.send(pickle.dumps(len(pickles)), *pickles)
                    pending.append((labels, worker, sum(map(len, pickles))))
            except Failure as error:
                failure = error
            if not pending:
                break
            labels, worker, _ = pending.popleft()
            yield from zip(labels, self._results_from(worker), strict=True)
        if failure:
            raise failure

    def _grouped(self, items: Iterable[tuple[Label, Item]]) -> Iterator[tuple[list[Label], list[bytes]]]:
        labels, pickles, size = [], [], 0
        try:
            for label, item in items:
                labels.append(label)
                pickles.append(pickle.dumps(item))
                if (size := size + len(pickles[-1])) >= _BYTES_PER_GROUP or len(labels) >= self._items_per_group:
                    yield labels, pickles
                    labels, pickles, size = [], [], 0
        except Failure:
            if labels:
                yield labels, pickles
            raise
        if labels:
            yield labels, pickles

    def _results_from(self, worker: _Worker) -> Iterator[Result]:
        results, seconds = worker.receive()
        # The group size at most doubles, since a few quick items say little about the next ones.
        self._items_per_group = len(results) * _SECONDS_PER_GROUP / max(seconds, _SECONDS_PER_GROUP / 2)
        for result in results:
            if isinstance(result, Failure):
                raise result
            yield result

    def close(self) -> None:
        for worker in self._started:
            worker.close()


def _result_or_failure(function: Callable[[Item], Result], item: Item) -> Result | Failure:
    try:
        return function(item)
    except Failure as failure:
        return failure


def _serve() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the results.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        gc.freeze()  # The collector need not walk the vocabulary again and again.
        while True:
            items = [pickle.load(sys.stdin.buffer) for _ in range(pickle.load(sys.stdin.buffer))]
            start = time.monotonic()
            results = [_result_or_failure(function, item) for item in items]
            pickle.dump((results, time.monotonic() - start), output)
            output.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
