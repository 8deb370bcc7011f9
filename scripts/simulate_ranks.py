"""Run the heartbeat, votes and failure reports on many lightweight ranks over loopback, and then kill one rank.

ulimit -n 1024; .venv/bin/python scripts/simulate_ranks.py --ranks 1024
"""

import argparse
import gc
import json
import os
import signal
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from llmtrain.distributed.heartbeat import Cause, Member
from llmtrain.distributed.tree import LOOPBACK, Tree

_SECONDS_TO_START = 300
_SECONDS_TO_END = 60
_VOTES = 10


class FolderStore:
    """A replacement for torch's store that keeps each key in a file."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def set(self, name: str, value: str) -> None:
        self._path(f"{name}.new").write_text(value)
        self._path(f"{name}.new").rename(self._path(name))

    def get(self, name: str) -> bytes:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not self._path(name).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self._path(name).read_bytes()

    def delete_key(self, name: str) -> None:
        self._path(name).unlink()

    def _path(self, name: str) -> Path:
        return self._folder / name.replace("/", "-")


def run_rank(rank: int, ranks: int, store: FolderStore) -> NoReturn:
    tree = Tree.join(Member(rank, f"node{rank // 8}", rank % 8), ranks, store, LOOPBACK, _SECONDS_TO_START)

    def leave(cause: Cause) -> None:
        store.set(f"cause/{rank}", cause.message)
        os._exit(cause.status)

    tree.heartbeat.on_failure = leave
    gathered: list[int] = []
    saving = threading.Thread(target=lambda: gathered.extend(tree.background.gather(rank)))
    saving.start()
    assert tree.main.first("a full disk" if rank >= ranks // 2 else None) == (ranks // 2, "a full disk")
    saving.join()
    assert gathered == list(range(ranks))
    tree.main.any()
    start = time.perf_counter()
    for vote in range(_VOTES):
        assert tree.main.any(rank == vote * 101 % ranks, False) == [True, False]
    seconds = (time.perf_counter() - start) / _VOTES
    sockets = tree.main.all_reduce(sum(file.is_socket() for file in Path("/proc/self/fd").iterdir()), max)
    if rank == 0:
        store.set("figures", json.dumps({"most_sockets": sockets, "seconds_a_vote": seconds}))
    while True:  # Half of the ranks wait in a vote. The others are stuck, as in a collective on the device.
        time.sleep(_SECONDS_TO_START * (rank % 2))
        tree.main.any(False)


def simulate(ranks: int, victim: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        store, alive = FolderStore(Path(folder)), []
        try:
            for rank in range(ranks):
                if (pid := os.fork()) == 0:
                    try:
                        run_rank(rank, ranks, store)
                    except BaseException:
                        traceback.print_exc()
                    os._exit(3)
                alive.append(pid)
            figures = json.loads(store.get("figures"))
            os.kill(alive[victim], signal.SIGKILL)
            killed_at = time.monotonic()
            while alive and time.monotonic() < killed_at + _SECONDS_TO_END:
                time.sleep(0.02)
                alive = [pid for pid in alive if not os.waitpid(pid, os.WNOHANG)[0]]
            seconds = time.monotonic() - killed_at
        finally:
            for pid in alive:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        told = sum(file.read_text().startswith(f"Rank {victim} was lost") for file in Path(folder).glob("cause-*"))
    return {"victim": victim, **figures, "seconds_to_end": seconds, "survivors": len(alive), "named_the_victim": told}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument(
        "--victims", type=int, nargs="+", help="ranks to kill; by default a leaf, an inner rank and the root"
    )
    options = parser.parse_args()
    gc.freeze()
    for victim in options.victims or (options.ranks - 1, 2, 0):
        print(json.dumps(simulate(options.ranks, victim)), flush=True)


if __name__ == "__main__":
    main()
