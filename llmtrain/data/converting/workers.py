"""Calling one function on many items in other processes, with the results in order.

`multiprocessing` would fork a process that holds threads and a GPU, or else run the user's script a second time.
"""

import fcntl
import gc
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any, Generic, TypeVar

from llmtrain.errors import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")
Label = TypeVar("Label")

_ITEMS_AHEAD, _BYTES_AHEAD = 3, 1 << 30
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
# A tokenizer jumps about in hundreds of megabytes of tables, which is quicker on huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class _Worker:
    """It ends when its input does, so it never outlives us."""

    def __init__(self, function: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_HUGE_PAGES | os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for us alone.
        )
        assert self._process.stdin and self._process.stdout
        self._input: IO[bytes] = self._process.stdin
        self._output: IO[bytes] = self._process.stdout
        with suppress(OSError, AttributeError):
            for pipe in (self._input, self._output):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
        self._sender = ThreadPoolExecutor(1)
        self.send(function)

    def send(self, message: bytes) -> None:
        self._sender.submit(lambda: (self._input.write(message), self._input.flush()))

    def receive(self) -> Any:
        try:
            result = pickle.load(self._output)
        except (EOFError, pickle.UnpicklingError):
            raise Failure(
                f"A tokenising process ended with status {self._process.wait()}. If memory ran out, use fewer with "
                "data.workers=N. The same command goes on where this stopped."
            ) from None
        if isinstance(result, Failure):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._sender.shutdown(cancel_futures=True)
        with suppress(OSError), self._process:
            pass


class Workers(Generic[Item, Result]):
    def __init__(self, function: Callable[[Item], Result], count: int) -> None:
        """With a `count` of 0, this process does the work. The others start when they are first needed."""
        self._function, self._count = function, count
        self._started: list[_Worker] = []

    def map(self, items: Iterable[tuple[Label, Item]]) -> Iterator[tuple[Label, Result]]:
        """A failure is raised in its place in the order, whether it came from `items` or from the function."""
        if not self._count:
            yield from ((label, self._function(item)) for label, item in items)
            return
        pending: deque[tuple[Label, _Worker, int]] = deque()

        def has_room() -> bool:
            return len(pending) < _ITEMS_AHEAD * self._count and sum(size for *_, size in pending) < _BYTES_AHEAD

        numbered, failure = enumerate(items), None
        while True:
            try:
                while not failure and has_room() and (entry := next(numbered, None)):
                    number, (label, item) = entry
                    if len(self._started) <= number % self._count:
                        self._started.append(_Worker(pickle.dumps(self._function)))
                    worker = self._started[number % self._count]
                    worker.send(message := pickle.dumps(item))
                    pending.append((label, worker, len(message)))
            except Failure as error:
                failure = error
            if not pending:
                break
            label, worker, _ = pending.popleft()
            yield label, worker.receive()
        if failure:
            raise failure

    def close(self) -> None:
        for worker in self._started:
            worker.close()


def _serve() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not get among the results.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        gc.freeze()  # The collector need not walk the vocabulary again and again.
        while True:
            item = pickle.load(sys.stdin.buffer)
            try:
                result = function(item)
            except Failure as failure:
                result = failure
            pickle.dump(result, output)
            output.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
