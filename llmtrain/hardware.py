"""What this machine's devices can do, and how much memory they have."""

import resource
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Memory:
    total: int
    available: int


@cache
def is_fast(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device multiplies matrices of this type natively. Emulation can be a hundred times slower."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


@cache
def prefers_onednn() -> bool:
    """torch's default for fp32 products, MKL, does not use AVX-512 on AMD's processors, and its oneDNN does.

    A rule rather than a measurement, which could fall either way and make two runs on one machine round differently.
    """
    with suppress(OSError, AttributeError, RuntimeError):
        if torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
            ones = torch.ones(2, 2)  # The operator is private, so see that it is still there.
            return torch.ops.mkldnn._linear_pointwise(ones, ones, None, "none", [], "").equal(2 * ones)
    return False


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)})"


def gpu_memory(device: torch.device) -> Memory:
    free, total = torch.cuda.mem_get_info(device)
    # What torch has cached, after an earlier job of a sweep, is ours to use.
    return Memory(total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))


def host_memory() -> Memory:
    """Within the limits of a container, a Slurm job or `ulimit -v`, which the machine's own figures ignore."""
    machine = psutil.virtual_memory()
    limits = [Memory(machine.total, machine.available), *_cgroup_limits()]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(Memory(address_space, address_space - psutil.Process().memory_info().vms))
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))


def _cgroup_limits(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[Memory]:
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for level in (Path(group), *Path(group).parents):
            folder = root / controllers / str(level).lstrip("/")
            with suppress(OSError, ValueError, KeyError):  # No such group here, or its limit is "max".
                limit = int((folder / limit_file).read_text())
                # Cached file pages count as used but are given back on demand, so take only the anonymous ones.
                stats = dict(stat.split() for stat in (folder / "memory.stat").read_text().splitlines())
                limits.append(Memory(limit, limit - int(stats[used_key])))
    return limits
