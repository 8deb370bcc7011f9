"""RWKV 6 and 7 as llama.cpp's `rwkv6` and `rwkv7`."""

import torch

from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.export.gguf.model import GgufModel, refuse, transformed
from llmtrain.models.weights.base import Weights
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.console import logger

_CONTEXT = 1 << 20  # An RNN has no limit, and its state does not grow with this.
_KERNEL_WIDTH = 64  # llama.cpp's RWKV-7 kernels take this many channels at a time, on a GPU or with AVX-512.
_OUTER_NAMES = {"emb": "token_embd", "blocks.0.ln0": "token_embd_norm", "ln_out": "output_norm", "head": "output"}
_MODULE_NAMES = {
    "ln1": "attn_norm",
    "ln2": "attn_norm_2",
    "att.ln_x": "time_mix_ln",
    **{f"att.{part}": f"time_mix_{part}" for part in ("receptance", "key", "value", "gate", "output")},
    **{f"ffn.{part}": f"channel_mix_{part}" for part in ("receptance", "key", "value")},
}
_PARAMETER_NAMES = {
    "att.time_maa_x": "time_mix_lerp_x",
    "att.time_maa_w1": "time_mix_w1",
    "att.time_maa_w2": "time_mix_w2",
    "att.time_faaaa": "time_mix_first",
    **{f"att.time_decay{part}": f"time_mix_decay{part}" for part in ("", "_w1", "_w2")},
    **{f"att.{part}": f"time_mix_{part}" for part in "w0 w1 w2 a0 a1 a2 v0 v1 v2 g1 g2 k_k k_a r_k".split()},  # noqa: SIM905
    "ffn.time_maa_k": "channel_mix_lerp_k",
    "ffn.time_maa_r": "channel_mix_lerp_r",
    "ffn.x_k": "channel_mix_lerp_k",
}
# By version, the token shift's weights that llama.cpp keeps in one tensor.
_FUSED = {6: [f"time_maa_{channel}" for channel in "wkvrg"], 7: [f"x_{channel}" for channel in "rwkvag"]}


def convert_rwkv(weights: Weights) -> GgufModel:
    config, ours = weights.config, dict(weights.tensors)
    assert isinstance(config, RwkvConfig)
    if config.version not in _FUSED:
        refuse(f"RWKV-{config.version}, only RWKV-6 and RWKV-7")
    if config.version == 7 and config.head_size % (_KERNEL_WIDTH // 2):
        refuse(f"RWKV-7 with heads of {config.head_size} channels, only of {_KERNEL_WIDTH}")
    if config.head_size % _KERNEL_WIDTH:
        logger.warning(
            f"llama.cpp's kernels for GPUs and AVX-512 need heads of {_KERNEL_WIDTH} channels, and this model's have "
            f"{config.head_size}. Run the file on another CPU build."
        )
    model = GgufModel(f"rwkv{config.version}", _settings(config), {})
    for block in range(config.num_layers):
        name = f"blk.{block}.time_mix_lerp_fused.weight"
        model.tensors[name] = _joined([ours.pop(f"blocks.{block}.att.{part}") for part in _FUSED[config.version]])
        model.exact.add(name)
    for name, tensor in ours.items():
        module, _, leaf = name.rpartition(".")
        layer, _, part = name.removeprefix("blocks.").partition(".")
        if module in _OUTER_NAMES:
            model.tensors[f"{_OUTER_NAMES[module]}.{leaf}"] = tensor
        elif part in _PARAMETER_NAMES:
            theirs = f"blk.{layer}.{_PARAMETER_NAMES[part]}.weight"
            model.exact.add(theirs)
            # Ours multiply from the right, and llama.cpp's from the left.
            change = (lambda x: x.mT) if part.endswith(("1", "2")) else torch.flatten
            model.tensors[theirs] = tensor if leaf == "time_faaaa" else transformed(tensor, change)
        else:
            model.tensors[f"blk.{layer}.{_MODULE_NAMES[part.rpartition('.')[0]]}.{leaf}"] = tensor
    if config.version == 7:  # The first block's are unused, but llama.cpp expects them in the shapes of these.
        model.tensors.update(
            {f"blk.0.time_mix_v{n}.weight": model.tensors[f"blk.0.time_mix_a{n}.weight"] for n in "012"}
        )
    return model


def _joined(parts: list[LazyTensor]) -> LazyTensor:
    return LazyTensor((len(parts), *parts[0].shape), parts[0].dtype, lambda: torch.stack([one.read() for one in parts]))


def _settings(config: RwkvConfig) -> dict:
    ranks = {"time_mix_extra_dim": config.mix_rank, "time_decay_extra_dim": config.decay_rank}
    if config.version == 7:
        ranks = {
            "attention.decay_lora_rank": config.decay_rank,
            "attention.iclr_lora_rank": config.rate_rank,
            "attention.value_residual_mix_lora_rank": config.value_rank,
            "attention.gate_lora_rank": config.gate_rank,
        }
    return ranks | {
        "context_length": _CONTEXT,
        "block_count": config.num_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "wkv.head_size": config.head_size,
        "attention.head_count": 0,
        "attention.layer_norm_epsilon": 1e-5,
    }
