"""RWKV's `.pth`: a flat dictionary of tensors, from which the version and every size are read."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.errors import InputError
from llmtrain.models.weights.base import Published, Tensors, Weights
from llmtrain.models.weights.published import PublishedFormat
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.console import logger

_PADDING_LOGIT_MARGIN = 60.0
_COPY_MASK = "copy_mask"
# Tensors that identify each version. Either one is enough, so that an error can name the other if it is missing.
_VERSION_MARKERS = {
    7: ("r_k", "k_k"),
    6: ("time_maa_x", "time_maa_w1"),
    5: ("ln_x.weight", "gate.weight"),
    4: ("time_first", "time_decay"),
}


def _read(path: Path, source: Published) -> Weights:
    tensors = {str(name): tensor for name, tensor in source.tensors.items() if name != _COPY_MASK}
    blocks = {int(found[1]) for name in tensors if (found := re.match(r"blocks\.(\d{1,4})\.", name))}
    if not blocks:
        raise InputError(f"{path} holds no RWKV weights. For other families, name the folder that has config.json.")

    def size(pattern: str, axis: int, default: int | None = None) -> int:
        """The size that most matching tensors have, so that an error names the tensor that differs."""
        found = (t for name, t in tensors.items() if re.fullmatch(pattern, name) and isinstance(t, LazyTensor))
        sizes = Counter(tensor.shape[axis] for tensor in found if -len(tensor.shape) <= axis < len(tensor.shape))
        if not sizes and default is None:
            raise InputError(
                f"The weights in {path} are incomplete: they lack {pattern.replace(att, 'blocks.N.att.')}."
            )
        return sizes.most_common(1)[0][0] if sizes else default or 0

    att = r"blocks\.\d+\.att\."
    suffixes = {name.partition(".att.")[2] for name in tensors}
    version = next((version for version, marks in _VERSION_MARKERS.items() if suffixes & set(marks)), 4)
    if version == 5 and size(f"{att}time_decay", 1, default=1) == 1:
        raise InputError(f"{path} is RWKV-5.0 or 5.1, by the shape of att.time_decay. Of version 5, only 5.2 is read.")
    keys = {
        "family": "rwkv",
        "version": version,
        "vocab_size": size("emb.weight|head.weight", 0),
        "hidden_size": size(r".*\.ln[012].weight|ln_out.weight", 0),
        "num_layers": max(blocks) + 1,
        "num_heads": size(f"{att}(r_k|time_faaaa)", 0) if version > 4 else 0,
        "intermediate_size": size(r".*\.ffn.key.weight", 0),
        "pre_ffn": any(name.startswith("blocks.0.ffnPre.") for name in tensors),
        "head_qk": size("head_[qk].weight", 0, default=0),
        "mix_rank": size(f"{att}time_maa_w1", 1, default=0) // 5,
        "decay_rank": size(f"{att}(w1|time_decay_w1)", 1, default=0),
        "rate_rank": size(f"{att}a1", 1, default=0),
        "value_rank": size(f"{att}v1", 1, default=0),
        "gate_rank": size(f"{att}g1", 1, default=0),
    }
    config = parse_model_config(keys)
    assert isinstance(config, RwkvConfig)
    if version == 7:  # The first block mixes its values with themselves, so these have no effect and may be left out.
        width, rank = config.hidden_size, config.value_rank
        for name, shape in (("v0", (1, 1, width)), ("v1", (width, rank)), ("v2", (rank, width))):
            tensors.setdefault(f"blocks.0.att.{name}", LazyTensor.zeros(shape, torch.float32))
    return Weights(path, config, tensors, source)


class RwkvFormat(PublishedFormat):
    NAME = "pth"
    ALIASES = ()

    def read_by_shapes(self, path: Path, settings: dict[str, Any] | None, tensors: Tensors) -> Weights | None:
        # transformers' own RWKV has the same model type, but other tensor names.
        is_rwkv = settings is None or (settings.get("model_type") == "rwkv" and "emb.weight" in tensors)
        return _read(path, Published(self.NAME, tensors, None)) if is_rwkv else None

    def write(self, weights: Weights) -> Published:
        config, tensors = weights.config, dict(weights.tensors)
        assert isinstance(config, RwkvConfig)
        if config.head_qk and (length := config.context_length):
            tensors[_COPY_MASK] = LazyTensor((length, length), torch.float32, lambda: torch.ones(length, length).tril())
        return Published(self.NAME, tensors, None)

    def padding_offset(self, weights: Weights, name: str, dtype: torch.dtype) -> Tensor:
        """A `.pth` cannot list tokens to suppress, so the logits of padding tokens must be low for every input.

        The head's input is `gain * x + bias`, where the entries of `x` add up to 0. So the row `1 / gain` always gives
        the same logit, and adding a multiple of it lowers a logit by any amount.
        """
        if name != "head.weight":
            return torch.zeros(())
        gain, bias = (weights.tensors[f"ln_out.{part}"].read().to(dtype).double() for part in ("weight", "bias"))
        constant, noise = (bias / gain).sum().item(), math.sqrt(len(gain))
        if not abs(constant) > noise * max(torch.finfo(dtype).eps, 1e-6):
            logger.warning(f"In {dtype}, the added tokens are unlikely but can be sampled. Train longer, or use fp32.")
            return torch.zeros(())
        if abs(constant) < noise * torch.finfo(torch.bfloat16).eps:
            logger.warning("Run this model in fp32: half-precision rounding could raise its added tokens' logits.")
        return (-_PADDING_LOGIT_MARGIN / constant / gain).float()
