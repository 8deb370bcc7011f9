"""Our own launcher: it starts a rank for each local device, forwards signals, and leaves no process behind."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from llmtrain.config.compose import Job
from llmtrain.errors import Failure, InputError, Interrupted
from llmtrain.result import TrainResult
from llmtrain.system.process import STOP_SIGNALS, handling_stop_signals, raise_file_limit, usable_cores
from llmtrain.system.rank_info import NODE_VARIABLE, RankInfo, rendezvous

JOB_FILE, OUTCOME_FILE = "job.pickle", "rank-{}.pickle"  # In a temporary folder that only this user can open.
_PACKAGE_PARENT = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 10  # After a failure the other ranks exit by themselves. One that has not by then is killed.


def run_on_local_ranks(job: Job, count: int) -> TrainResult:
    node = RankInfo.from_environment()  # Under srun with one task per node, its rank is the node's index.
    # Until the rendezvous, ranks are numbered as if every node started the same number.
    infos = [RankInfo(node.rank * count + local, node.world_size * count, local, count) for local in range(count)]
    defaults = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    if node.world_size == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # Local ranks need no host name that resolves.
    if node.world_size > 1:
        defaults[NODE_VARIABLE] = f"{node.rank}/{node.world_size}"
    raise_file_limit()
    search_path = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE_PARENT)]))}

    ranks: list[subprocess.Popen] = []
    signals: list[int] = []  # Queued, since one may come before the ranks exist.
    with (
        nullcontext(rendezvous()) if node.world_size > 1 else _reserved_address() as (host, port),
        tempfile.TemporaryDirectory(prefix="llmtrain-") as folder,
        handling_stop_signals(signals.append),
    ):
        (Path(folder) / JOB_FILE).write_bytes(pickle.dumps(job))
        try:
            for info in infos:
                environment = defaults | os.environ | search_path | info.environment(host, port)
                command = [sys.executable, "-m", "llmtrain.launch", folder]
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            exited = _wait(ranks, signals)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        files = [Path(folder, OUTCOME_FILE.format(local_rank)) for local_rank in range(count)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]

    if any(-rank.returncode in STOP_SIGNALS for rank in ranks):
        raise Interrupted("Stopped by a signal outside training. Run the same command again.")
    # A rank that died without writing an outcome is the cause of whatever the others report.
    for number in exited:
        if outcomes[number] is None:
            who = f"Rank {number}" if node.world_size == 1 else f"Local rank {number} on node {socket.gethostname()}"
            status = ranks[number].returncode
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            hint = " If nobody killed it, the machine ran out of memory." if status == -signal.SIGKILL else ""
            raise Failure(f"{who} {how}.{hint} The same command resumes from the last checkpoint.")
    outcome = next((outcomes[number] for number in exited if isinstance(outcomes[number], Failure)), outcomes[0])
    if isinstance(outcome, TrainResult):
        return outcome
    raise outcome or Failure("The ranks did not exit in time.")


def _wait(ranks: list[subprocess.Popen], signals: list[int]) -> list[int]:
    """Wait for the ranks, forwarding signals. Return the ranks that exited by themselves, in the order of exit."""
    exited: list[int] = []
    deadline = None
    while len(exited) < len(ranks) and (deadline is None or time.monotonic() < deadline):
        time.sleep(0.05)
        while signals:
            received = signals.pop(0)
            for rank in ranks:
                rank.send_signal(received)
        exited += [number for number, rank in enumerate(ranks) if number not in exited and rank.poll() is not None]
        if deadline is None and any(ranks[number].returncode for number in exited):
            deadline = time.monotonic() + _GRACE_SECONDS
    return exited


@contextmanager
def _reserved_address() -> Iterator[tuple[str, int]]:
    """Reserve `MASTER_PORT` if it is set, or else any free port, so that jobs on one node never collide.

    Rank 0 listens only after its imports. While the port is bound here, the kernel gives it to no other program.
    """
    wanted = os.environ.get("MASTER_PORT") or "0"
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            reservation.bind(("127.0.0.1", int(wanted)))
        except (OSError, ValueError, OverflowError):
            raise InputError(f"MASTER_PORT={wanted} is in use or invalid. Choose another port, or unset it.") from None
        yield reservation.getsockname()
