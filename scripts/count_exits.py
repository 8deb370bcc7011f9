"""Start many short two-rank runs under the `deepspeed` launcher, and count their exit statuses. All should be 0.

.venv/bin/python scripts/count_exits.py --runs 200 --at-once 2
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHORT = ["+debug=tiny", "train.steps=2", "data.seq_len=16", "eval.every=0", "checkpoint.every=1"]


def run(number: int) -> int:
    """Run one job that uses ZeRO, a background save and a final save, and return its exit status."""
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)} | os.environ
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        launcher = [str(Path(sys.executable).with_name("deepspeed")), "--num_accelerators=2"]
        job = ["--module", "llmtrain", *SHORT, f"zero=stage{1 + number % 3}", "run.dir=run"]
        command = [*launcher, f"--master_port={reserved.getsockname()[1]}", *job]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    print(f"Run {number}: status {done.returncode}", done.stderr if done.returncode else "", flush=True)
    return done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--at-once", type=int, default=2, help="the number of runs at a time; more adds load")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as threads:
        statuses = Counter(threads.map(run, range(options.runs)))
    print("Runs by exit status:", dict(statuses))
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
