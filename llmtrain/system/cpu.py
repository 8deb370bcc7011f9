"""All tuning that is particular to training on a CPU. Importing this module does not import torch."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Above this many tokens, a larger micro-batch costs memory and gains almost nothing.
MAX_MICRO_BATCH_TOKENS = 4096
MEMORY_TO_FILL = 0.5  # The fraction of memory that the default micro-batch size may use.
FLOPS_WORTH_COMPILING = 2e14  # About half an hour of work.

LOSS_CHUNK_LOGITS = 1 << 22  # Few enough that malloc reuses one block for every chunk.
UPCAST_ROWS = 1024  # A half-precision matrix is converted to fp32 this many rows at a time, to stay in the cache.
ATTENTION_TILE = 128
DROPOUT_BYTES_PER_SCORE = 9  # The fused attention kernel has no dropout, so attention with dropout keeps its scores.
WKV_CHUNK = 32
# The measured memory that glibc leaves unused between activations, as a fraction of them.
HEAP_GAPS = 0.25
HEAP_GAPS_BY_RWKV_VERSION = {4: 0.05, 5: 0.25, 6: 0.25, 7: 0.35}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def is_bf16_worthwhile(hidden_size: int, tokens: int) -> bool:
    """In a narrow model the casts cancel bf16's gain, and a short run gains too little to justify the rounding."""
    return hidden_size >= 256 and tokens >= 1_000_000


def is_native(dtype: "torch.dtype") -> bool:
    """Whether this CPU has instructions that multiply matrices of this dtype."""
    import torch

    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())


def prefers_tiled_attention(seq_len: int, dtype: "torch.dtype", is_compiled: bool) -> bool:
    """The fused kernel takes 512 keys at a time, so up to that length it also computes the masked half."""
    has_fast_softmax = is_compiled or dtype.itemsize < 4
    return ATTENTION_TILE < seq_len <= 512 and has_fast_softmax and is_native(dtype)


def softmax_in_place(logits: "Tensor", targets: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Return the probabilities and the targets' log-probabilities. In fp32 this beats even the compiled softmax."""
    import torch

    below_peak = logits.gather(1, targets) - logits.amax(1, keepdim=True)
    probabilities = torch.softmax(logits, -1, out=logits)
    return probabilities, below_peak + probabilities.amax(1, keepdim=True).log()


def amd_capability() -> str | None:
    """The widest instructions of an AMD processor. MKL, which multiplies fp32 matrices in torch, is slow on those."""
    import torch

    with suppress(OSError):
        if "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
            return torch.backends.cpu.get_cpu_capability()
    return None


def disable_flight_recorder() -> None:
    """torch keeps a record of each collective. Allocated between activations, these records fragment the heap."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")


def keep_freed_memory() -> None:
    """Stop malloc from returning memory to the kernel: the next step would pay a page fault for every 4 KiB of it.

    Call this only in a process that llmtrain owns, before torch is imported. The user's own settings take precedence.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for torch's large blocks.
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(OSError, AttributeError):  # Not glibc.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 1 << 25)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    with suppress(OSError, AttributeError):  # Not glibc.
        ctypes.CDLL(None).malloc_trim(0)
