"""Reads which rank this process is from its launcher's environment. This module does not import torch."""

import os
import re
from dataclasses import dataclass

NODE_VARIABLE = "LLMTRAIN_NODE"
"""Set by our launcher until the rendezvous. For example, `2/4` means the third of four nodes."""


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The number of ranks on this node."""

    @staticmethod
    def from_environment() -> "RankInfo":
        """Return the rank that our launcher, `deepspeed`, `torchrun` or `srun` gave this process."""
        env = os.environ
        if started_as_rank():
            world_size = int(env["WORLD_SIZE"])
            local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
            return RankInfo(int(env["RANK"]), world_size, int(env.get("LOCAL_RANK", 0)), int(local_size))
        if started_by_srun():
            local_size = _tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
            tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
            return RankInfo(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), local_size)
        return RankInfo()

    def environment(self, host: str, port: int) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
        }


def rendezvous() -> tuple[str, int]:
    """Return the rendezvous host and port. Under srun, these are the step's first node and a port for each job."""
    env = os.environ
    host, port = "127.0.0.1", 29500
    if started_by_srun():
        # `gpu[03-07,11],cpu1` starts with gpu03.
        host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        port = 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", 0))) % 14000
    return env.get("MASTER_ADDR") or host, int(env.get("MASTER_PORT") or port)


def started_as_rank() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def started_by_srun() -> bool:
    # A batch script has SLURM_PROCID too, but only the tasks of a step have this.
    return "SLURM_STEP_TASKS_PER_NODE" in os.environ and "SLURM_PROCID" in os.environ


def self_launching_node() -> tuple[int, int] | None:
    """Return this node's index and the node count, if each node starts its own ranks (srun with one task per node)."""
    env = os.environ
    if NODE_VARIABLE in env:
        node, nodes = env[NODE_VARIABLE].split("/")
        return int(node), int(nodes)
    if started_by_srun() and not started_as_rank() and set(_tasks_by_node(env["SLURM_STEP_TASKS_PER_NODE"])) == {1}:
        info = RankInfo.from_environment()
        return info.rank, info.world_size
    return None


def _tasks_by_node(spec: str) -> list[int]:
    """Expand Slurm's `8(x2),4` to [8, 8, 4]."""
    return [int(tasks) for tasks, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", spec) for _ in range(int(times or 1))]
