"""All tuning that is particular to training on a CPU. Importing this module does not import torch."""

import ctypes
import os
from contextlib import suppress

# Above this many tokens, a larger micro-batch costs memory and gains almost nothing.
MAX_MICRO_BATCH_TOKENS = 4096
MEMORY_TO_FILL = 0.5
FLOPS_WORTH_COMPILING = 2e14  # About half an hour of work.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def is_bf16_worthwhile(hidden_size: int, tokens: int) -> bool:
    """In a narrow model the casts cost what the products gain, and a short run gains too little for the rounding."""
    return hidden_size >= 256 and tokens >= 1_000_000


def disable_flight_recorder() -> None:
    """torch keeps a record of each collective. Left among the activations, these fragment the heap."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")


def keep_freed_memory() -> None:
    """Each step frees what the next allocates, and handing it back to the kernel costs a page fault for every 4 KiB.

    For a process of our own, before torch is imported. The user's own settings win.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for torch's large blocks.
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(OSError, AttributeError):  # Not glibc.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 1 << 25)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Hand the pages of the heap's gaps back to the kernel."""
    with suppress(OSError, AttributeError):  # Not glibc.
        ctypes.CDLL(None).malloc_trim(0)
