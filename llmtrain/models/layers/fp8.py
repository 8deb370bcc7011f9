"""Matrix products in fp8, through torchao. Without a GPU that has them, torchao emulates their rounding."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from llmtrain.errors import InputError

ALIGNMENT = 16  # The kernels need both dimensions of a weight to be multiples of this.
_FIRST_CAPABILITY = (8, 9)


def check_available(device: torch.device) -> None:
    if not find_spec("torchao"):
        raise InputError("train.precision=fp8 needs torchao. Install it with pip install 'llmtrain[fp8]', or use bf16.")
    is_real_gpu = device.type == "cuda" and torch.cuda.is_available()  # `plan` can describe GPUs that are elsewhere.
    if is_real_gpu and torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        raise InputError("This GPU has no fp8, which needs compute capability 8.9. Set train.precision=bf16.")


def linear_function(*, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Return `F.linear` without a bias, with all three of its products in fp8."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    # One scale per tensor is the fastest. As a power of two, it changes the rounding only of values that nearly
    # underflow, so the result hardly depends on which sequences share a micro-batch.
    config = Float8LinearConfig(emulate=emulate, round_scales_to_power_of_2=True, pad_inner_dim=True)
    kernels = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
    return lambda x, weight: matmul_with_hp_or_float8_args.apply(x, weight.T, kernels, config)
