"""What this machine's devices can do, and how much memory they have."""

import platform
import re
import resource
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from llmtrain.system import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Gpu:
    """A type of GPU, by its maker's figures."""

    pattern: str
    """Matches the name that the driver gives it."""
    flops: float
    """Peak dense FLOP/s in half precision."""
    memory_gb: int
    link: float
    """Bytes per second, in one direction, to the other GPUs of its node."""


# The first whose pattern matches applies.
GPUS = {
    "h100-pcie": Gpu("H100 PCIe", 756e12, 80, 64e9),
    "h100-nvl": Gpu("H100 NVL", 835e12, 94, 64e9),
    "h200-nvl": Gpu("H200 NVL", 835e12, 141, 64e9),
    "h100": Gpu("H100", 989e12, 80, 450e9),
    "h200": Gpu("H200", 989e12, 141, 450e9),
    "a100-40gb": Gpu("A100.*40GB", 312e12, 40, 300e9),
    "a100": Gpu("A100", 312e12, 80, 300e9),
}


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


def gpu_type(device: torch.device) -> str | None:
    """The device's key in `GPUS`, if it has one."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((key for key, gpu in GPUS.items() if re.search(gpu.pattern, name)), None)


def processor_name() -> str:
    with suppress(OSError, IndexError):
        model = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip(":\t ")
        return f"{model}, {torch.backends.cpu.get_cpu_capability()}"
    return platform.machine()


@cache
def peak_flops(dtype: torch.dtype, device: torch.device, matmul: Callable[..., torch.Tensor] | None = None) -> float:
    """Peak FLOP/s: the published figure for a known GPU in half precision, or else that of a timed matmul."""
    if dtype != torch.float32 and (known := gpu_type(device)):
        return GPUS[known].flops
    size = 4096 if device.type == "cuda" else 768
    ones = torch.ones(size, size, dtype=dtype if is_native_dtype(dtype, device) else torch.float32, device=device)
    multiply = matmul or torch.matmul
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
