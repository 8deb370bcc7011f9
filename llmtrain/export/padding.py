"""Growing a vocabulary to a tokenizer's size, with tokens that the model does not choose."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmtrain.models import build_model
from llmtrain.models.weights.base import Weights
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.log import logger

_LOGIT_MARGIN = 60.0


def padded(weights: Weights, vocab_size: int, dtype: torch.dtype | None) -> Weights:
    """A new row is the mean of the old ones, so its logit is never the highest. `dtype` is that of the export."""
    config, tensors = weights.config.with_vocab_size(vocab_size), dict(weights.tensors)
    for name, spec in build_model(config).specs.items():
        if spec.shape != (tensor := tensors[name]).shape:
            is_rwkvs_head = config.family == "rwkv" and name == "head.weight"
            shift = _lowering_row(weights, dtype or tensor.dtype) if is_rwkvs_head else torch.zeros(())
            tensors[name] = LazyTensor(spec.shape, tensor.dtype, partial(_with_more_rows, tensor, vocab_size, shift))
    return replace(weights, config=config, tensors=tensors, published=None)


def _with_more_rows(tensor: LazyTensor, rows: int, shift: Tensor) -> Tensor:
    old = tensor.read()
    row = (old.float().mean(0) + shift).to(old.dtype)
    return torch.cat([old, row.expand(rows - len(old), *row.shape)])


def _lowering_row(weights: Weights, dtype: torch.dtype) -> Tensor:
    """A `.pth` cannot list tokens to suppress, so their logits must be low whatever the input.

    The head sees `gain * x + bias`, where the entries of `x` add up to 0. So the row `1 / gain` always gives the same
    logit, and a multiple of it lowers a logit by any amount.
    """
    gain, bias = (weights.tensors[f"ln_out.{part}"].read().to(dtype).double() for part in ("weight", "bias"))
    constant, noise = (bias / gain).sum().item(), math.sqrt(len(gain))
    if not abs(constant) > noise * max(torch.finfo(dtype).eps, 1e-6):
        logger.warning(
            f"In {dtype}, this model's added tokens are unlikely but can be sampled. Train longer, or export in fp32."
        )
        return torch.zeros(())
    if abs(constant) < noise * torch.finfo(torch.bfloat16).eps:
        logger.warning(
            "Run this model in fp32: in half precision, rounding could raise the logits of its added tokens."
        )
    return (-_LOGIT_MARGIN / constant / gain).float()
