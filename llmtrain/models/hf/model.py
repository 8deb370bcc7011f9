"""`model=hf`: any causal language model of transformers, run by transformers' own code."""

import json
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.hf import HfConfig
from llmtrain.errors import InputError, did_you_mean, first_line
from llmtrain.models.base import LanguageModel, gradient_only
from llmtrain.models.layers.attention import score_bytes
from llmtrain.models.layers.head import unchunked_loss
from llmtrain.models.options import RunOptions
from llmtrain.models.recompute import run_checkpointed
from llmtrain.storage import hub
from llmtrain.storage.files import read_json_object

# Our size keys, and their names in transformers' configs. A config's `attribute_map` covers most other names.
_SIZES = {
    "vocab_size": ("vocab_size",),
    "hidden_size": ("hidden_size", "word_embed_proj_dim"),
    "num_layers": ("num_hidden_layers",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads",),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_dim"),
}
# The names of a mixture's number of experts, and of how many each token uses.
_EXPERT_SIZES = ("num_local_experts", "num_experts", "n_routed_experts"), ("num_experts_per_tok", "moe_k", "moe_topk")
_AUX_LOSS_KEYS = ("router_aux_loss_coef", "aux_loss_coef")
_NOT_ARCHITECTURE = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "auto_map")


class HfModel(LanguageModel):
    config: HfConfig
    inner: Any

    def __init__(self, config: HfConfig) -> None:
        inner = _on_meta_device(config)
        settings = json.loads(inner.config.to_json_string(use_diff=False)) | {"architectures": [type(inner).__name__]}
        text = getattr(inner.config, "text_config", None) or inner.config
        sizes = {key: next((n for name in names if (n := _size(text, name))), 0) for key, names in _SIZES.items()}
        kept = {key: value for key, value in settings.items() if key not in _NOT_ARCHITECTURE}
        super().__init__(replace(config, settings=kept, **sizes))  # type: ignore[arg-type]
        # Its children become ours, so that parameters keep transformers' names, with no prefix.
        self.__dict__.update(
            inner=inner, _modules=inner._modules, _parameters=inner._parameters, _buffers=inner._buffers
        )
        self._constants = _buffers_as_parameters(inner)
        weights = (getattr(owner, key, 0) for owner in (inner, text) for key in _AUX_LOSS_KEYS)
        self._aux_loss_weight = next(filter(None, weights), 0.0)

    @classmethod
    def on_meta_device(cls, config: ModelConfig) -> Self:
        assert isinstance(config, HfConfig)
        return cls(config)

    def train(self, mode: bool = True) -> Self:
        self.inner.training = mode
        return super().train(mode)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.inner(input_ids=input_ids, use_cache=False).logits

    def loss(self, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Tensor:
        """A mixture of experts adds its auxiliary loss, over this micro-batch without its padding."""
        if not (self._aux_loss_weight and self.training and torch.is_grad_enabled()):
            return super().loss(tokens, weights, segments)
        is_real = weights.flip(1).cumsum(1).flip(1) > 0
        is_real[0, 0] = True  # A micro-batch of only padding would divide by zero.
        inputs = {"input_ids": tokens[:, :-1].contiguous(), "attention_mask": is_real.long()}
        output = self.inner(**inputs, output_router_logits=True, use_cache=False)
        aux_loss = self._aux_loss_weight * weights.sum() * output.get("aux_loss", 0.0)
        return unchunked_loss(output.logits, tokens[:, 1:], weights, z_loss=self.z_loss) + gradient_only(aux_loss)

    def idle_parameters(self) -> int:
        text = getattr(self.inner.config, "text_config", None) or self.inner.config
        count, used = (next((n for name in names if (n := _size(text, name))), 0) for names in _EXPERT_SIZES)
        stacks = (one for one in self.parameters() if one.ndim == 3 and len(one) == count)
        return sum(one.numel() for one in stacks) * (count - used) // count if count and used else 0

    def head_module(self) -> nn.Module:
        return self.inner.get_output_embeddings()

    def new_cache(self, capacity: int) -> dict[str, Any]:
        if capacity - 1 > (limit := self.position_limit() or capacity):
            raise InputError(f"This model has {limit} positions. Shorten the prompt, or lower --max-new-tokens.")
        return {"ids": [], "past": None}

    def next_logits(self, input_ids: Tensor, cache: dict[str, Any]) -> Tensor:
        if "past_key_values" not in signature(self.inner.forward).parameters:  # It has a cache type of its own.
            return super().next_logits(input_ids, cache["ids"])
        output = self.inner(input_ids=input_ids, past_key_values=cache["past"], use_cache=True)
        cache["past"] = output.past_key_values
        return output.logits[:, -1]

    @cached_property
    def _twin(self) -> Any:
        """A copy that stays on the meta device. `cached_property` does not register it as a submodule."""
        return _on_meta_device(self.config)

    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Run the architecture's own initialisation on a copy in which only this parameter is real."""
        if name in self._constants:
            return self._constants[name].float()
        twin, (*path, leaf) = self._twin, name.split(".")
        lineage = [twin.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        owner, meta = lineage[-1], getattr(lineage[-1], leaf)
        setattr(owner, leaf, nn.Parameter(torch.full(shape, torch.nan)))
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(generator.initial_seed())
            if type(owner).__module__.startswith("torch.") and hasattr(owner, "reset_parameters"):
                owner.reset_parameters()
            rules = next(module for module in reversed(lineage) if hasattr(module, "_init_weights"))
            for module in reversed(lineage):  # A parent may initialise its child's weights again.
                rules._init_weights(module)
        value = getattr(owner, leaf).detach()
        setattr(owner, leaf, meta)
        if value.isnan().any():
            raise InputError(f"transformers cannot initialise {name}. Start from weights, with model.init_from.")
        return value

    def attention_score_bytes(self, options: RunOptions) -> int:
        has_dropout = any(self.config.settings.get(key) for key in ("attention_dropout", "attn_pdrop"))
        return score_bytes(options, self.config.num_heads, has_dropout=has_dropout)

    @property
    def masks_documents(self) -> bool:
        return False

    def check_run(self, options: RunOptions) -> None:
        super().check_run(options)
        if options.seq_len > (limit := self.position_limit() or options.seq_len):
            raise InputError(f"data.seq_len={options.seq_len} exceeds this model's {limit} positions. Lower it.")
        if self._constants and options.dtype != torch.float32:
            raise InputError(
                f"Half precision would round this architecture's {min(self._constants)}. Set train.precision=fp32."
            )
        if options.checkpoint_every and not self.inner.supports_gradient_checkpointing:
            raise InputError("This architecture has no gradient checkpointing. Set train.gradient_checkpointing=false.")

    def set_up_training(self, options: RunOptions) -> str | None:
        if options.checkpoint_every:
            self.inner.gradient_checkpointing_enable({"use_reentrant": False})
            blocks = self.repeated_blocks()
            for number, block in enumerate(blocks):
                if number not in options.checkpointed_blocks(len(blocks)):
                    block.gradient_checkpointing = False  # type: ignore[assignment]
                block._gradient_checkpointing_func = run_checkpointed  # type: ignore[assignment]
        return super().set_up_training(options)

    def repeated_blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if type(module).__name__ in (self.inner._no_split_modules or ())]

    def padding_limit(self) -> float:
        text = self.config.settings.get("text_config") or self.config.settings
        rope = text.get("rope_parameters") or {}
        if rope.get("rope_type") not in ("dynamic", "longrope"):
            return super().padding_limit()
        return rope.get("original_max_position_embeddings") or text["max_position_embeddings"]

    def position_limit(self) -> int | None:
        """Only a table of learned position embeddings sets a limit; rotary positions do not."""
        has_table = sum(isinstance(module, nn.Embedding) for module in self.modules()) > 1
        return _size(self.inner.config, "max_position_embeddings") if has_table else None


def _size(config: Any, name: str) -> int:
    value = getattr(config, name, 0)
    return value if isinstance(value, int) else 0


def _buffers_as_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Checkpoints hold only parameters, so a stored buffer, such as a router's bias, becomes a frozen one."""
    stored = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    for name, buffer in buffers.items():
        if not buffer.is_floating_point():  # Such as the counter of a batch norm, whose state changes in training.
            raise InputError(f"model=hf saves only parameters, and this architecture also has state in {name}.")
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(buffer.to("meta"), requires_grad=False))
    return buffers


def with_special_floats(settings: dict[str, Any]) -> dict[str, Any]:
    """Decode the objects that transformers 5 writes for infinity. It decodes them itself only when it reads a file."""

    def decoded(part: dict[str, Any]) -> Any:
        return float(part["__float__"]) if part.keys() == {"__float__"} else part

    return json.loads(json.dumps(settings), object_hook=decoded)


def _on_meta_device(config: HfConfig) -> Any:
    """Build the transformers model with meta parameters. Buffers, such as rotary tables, keep their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    settings = with_special_floats(_settings(config))
    try:
        with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng([]):
            built = transformers.AutoConfig.for_model(**settings)
            return transformers.AutoModelForCausalLM.from_config(built, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # Each architecture checks its config in its own way.
        reason = " ".join(str(error).split()[:60]).partition(" Model type should")[0] or first_line(error)
        raise InputError(f"transformers cannot build a causal model from {config.config}: {reason}") from None


def _settings(config: HfConfig) -> dict[str, Any]:
    """The whole transformers config, with our sizes and the user's settings applied."""
    if "model_type" in config.settings:  # Complete already, so that a checkpoint needs nothing from elsewhere.
        settings = dict(config.settings)
    elif config.config in transformers.CONFIG_MAPPING:
        settings = {"model_type": config.config}
    else:
        path = hub.locate(config.config, ["config.json"], "model.config")
        settings = read_json_object(path / "config.json" if path.is_dir() else path)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(f"{config.config} has model_type {kind}, which transformers lacks; remote code is never run.")
    if "model_type" in config.settings:
        return settings

    usual = transformers.CONFIG_MAPPING[kind]()
    for key in config.settings:
        if key not in settings and not hasattr(usual, key):
            raise InputError(f"model.settings.{key} is not a key of {kind}.{did_you_mean(key, usual.to_dict())}")
    sizes = _changed_sizes(config, transformers.AutoConfig.for_model(**with_special_floats(settings)))
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):  # These were meant for another vocabulary.
        if isinstance(token := settings.get(key, getattr(usual, key, None)), int) and token >= config.vocab_size:
            settings[key] = None
    if config.num_layers and "layer_types" in settings:
        settings["layer_types"] = (settings["layer_types"] * config.num_layers)[: config.num_layers]
    return settings | sizes | config.settings


def _changed_sizes(config: HfConfig, given: Any) -> dict[str, int]:
    """The sizes to override. A new width also changes the heads and feed-forward size, unless those are given."""
    sizes = {key: getattr(config, key) for key in _SIZES}
    if config.hidden_size not in (0, _size(given, "hidden_size")):
        fitting = (heads for heads in range(max(config.hidden_size // 32, 1), 0, -1) if config.hidden_size % heads == 0)
        sizes["num_heads"] = config.num_heads or next(fitting)
        sizes["intermediate_size"] = config.intermediate_size or 4 * config.hidden_size
    sizes["num_kv_heads"] = config.num_kv_heads or sizes["num_heads"]
    changed = {
        name: sizes[key] for key, names in _SIZES.items() for name in names if sizes[key] and hasattr(given, name)
    }
    if sizes["num_heads"] and "head_dim" in given.to_dict():
        changed["head_dim"] = (config.hidden_size or given.hidden_size) // sizes["num_heads"]
    return {given.attribute_map.get(name, name): size for name, size in changed.items()}
