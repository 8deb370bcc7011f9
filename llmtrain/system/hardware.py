"""What this machine's devices can do, and how much memory they have."""

import platform
import re
import resource
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from llmtrain.system import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Peak dense FLOP/s. The first key that occurs in the GPU's name applies.
_HALF_PRECISION_FLOPS = {"H100 PCIe": 756e12, "NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


@dataclass(frozen=True)
class Memory:
    total: int
    available: int


@cache
def is_native_dtype(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device multiplies matrices of this type natively. Emulation can be a hundred times slower."""
    if device.type != "cuda":
        return cpu.is_native(dtype)
    is_hypothetical = not torch.cuda.is_available()  # `llmtrain plan` can describe GPUs that this machine lacks.
    return is_hypothetical or dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] >= 8


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return "CPU (1 thread)" if threads == 1 else f"CPU ({threads} threads)"


def processor_name() -> str:
    with suppress(OSError, IndexError):
        model = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
        return f"{model}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.machine()


@cache
def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Peak FLOP/s: the published figure for a known GPU in half precision, or else that of a timed matmul."""
    if device.type == "cuda" and dtype != torch.float32:
        name = torch.cuda.get_device_name(device)
        for model, flops in _HALF_PRECISION_FLOPS.items():
            if re.search(rf"\b{model}\b", name):
                return flops
    size = 4096 if device.type == "cuda" else 768
    ones = torch.ones(size, size, dtype=dtype if is_native_dtype(dtype, device) else torch.float32, device=device)
    uses_onednn = device.type == "cpu" and ones.dtype == torch.float32 and cpu.prefers_onednn()
    multiply = cpu.onednn_product if uses_onednn else torch.matmul
    times = timeit.repeat(lambda: multiply(ones, ones)[0, 0].item(), repeat=4, number=1)
    return 2 * size**3 / min(times)


@contextmanager
def using_tf32(is_on: bool, device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, is_on
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    with suppress(OSError, IndexError):  # `getrusage` would count what our parent held when it started us.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return psutil.Process().memory_info().rss


def gpu_memory(device: torch.device) -> Memory:
    free, total = torch.cuda.mem_get_info(device)
    # Memory that torch has cached, as after an earlier job of a sweep, is available too.
    return Memory(total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))


def host_memory() -> Memory:
    """Host memory within the limits of a container, a Slurm job or `ulimit -v`, which psutil ignores."""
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
                # Cached file pages count as used but are freed on demand, so count only anonymous pages.
                stats = dict(stat.split() for stat in (folder / "memory.stat").read_text().splitlines())
                limits.append(Memory(limit, limit - int(stats[used_key])))
    return limits
