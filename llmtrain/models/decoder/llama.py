"""Reading and writing the Hugging Face folders of LLaMA and its relatives."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmtrain.config.families.architectures import ARCHITECTURES
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.validation import parse_model_config
from llmtrain.models import build_model
from llmtrain.models.decoder.settings import Unsupported, published_biases, read_settings, written_settings
from llmtrain.models.decoder.stacking import stacked, unstacked
from llmtrain.models.hf.published import HfFormat
from llmtrain.models.weights.base import Published, Tensors, Weights, are_equal, without_extras
from llmtrain.models.weights.published import PublishedFormat
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.console import logger

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class LlamaFormat(PublishedFormat):
    NAME = "llama"

    def recognises(self, settings: dict[str, Any]) -> bool:
        if (kind := settings.get("model_type")) not in list(ARCHITECTURES):
            return False
        try:
            read_settings(settings)
        except Unsupported as option:
            logger.warning(
                f"This {kind} model has {option}, which llmtrain's own decoder lacks. It runs as model=hf, which is "
                "slower, and has no document masks and no parallelism but parallel.shard."
            )
            return False
        return True

    def architecture(self, folder: Path, settings: dict[str, Any]) -> ModelConfig:
        return parse_model_config(read_settings(settings))

    def read(self, folder: Path, config: ModelConfig, source: Published) -> Weights:
        assert isinstance(config, DecoderConfig)
        tensors = stacked(source.tensors, config, folder)
        # transformers stores shared experts of width 0 when there are none.
        tensors = {name: one for name, one in tensors.items() if ".shared_experts." not in name or one.nbytes}
        return replace(read_decoder(folder, config, replace(source, tensors=tensors), "model."), published=source)

    def write(self, weights: Weights) -> Published:
        config, tensors = _as_in_transformers(weights)
        if config.model_type == "glm4_moe" and not config.shared_experts:
            width, dtype = config.hidden_size, tensors[EMBEDDING].dtype
            for layer in config.expert_layers:
                for part, shape in (("gate", (0, width)), ("up", (0, width)), ("down", (width, 0))):
                    name = f"model.layers.{layer}.mlp.shared_experts.{part}_proj.weight"
                    tensors[name] = LazyTensor.zeros(shape, dtype)
        return Published(self.NAME, unstacked(tensors, config), written_settings(config))

    def for_peft(self, base: Weights) -> tuple[ModelConfig, Tensors, ModelConfig]:
        """Adapters are trained on transformers' implementation."""
        config, tensors = _as_in_transformers(base)
        return config, tensors, HfFormat().architecture(base.path, written_settings(config) | {"pad_token_id": None})


def _as_in_transformers(weights: Weights) -> tuple[DecoderConfig, Tensors]:
    """Add zeros for the biases that the published architecture has and this model lacks."""
    assert isinstance(weights.config, DecoderConfig)
    config = weights.config.exportable()
    config, tensors = replace(config, **published_biases(config)), dict(weights.tensors)  # type: ignore[arg-type]
    for name, spec in build_model(config).specs.items():
        if name not in tensors:
            tensors[name] = LazyTensor.zeros(spec.shape, tensors[name.removesuffix("bias") + "weight"].dtype)
    return config, tensors


def read_decoder(
    folder: Path, config: ModelConfig, source: Published, prefix: str, published_name: Callable[[str], str] = str
) -> Weights:
    """Like transformers, accept names whose `prefix` is missing or doubled, and either name of a tied matrix."""
    assert isinstance(config, DecoderConfig)
    ours = {published_name(name): name for name in build_model(config.untied()).specs}
    tensors = {}
    for stored, tensor in source.tensors.items():
        others = (name for name in (prefix + stored, stored.removeprefix(prefix)) if name not in source.tensors)
        tensors[next((ours[name] for name in (stored, *others) if name in ours), stored)] = tensor
    if config.tie_embeddings and HEAD in tensors:
        if are_equal(tensors.setdefault(EMBEDDING, tensors[HEAD]), tensors[HEAD]):
            del tensors[HEAD]
        else:  # transformers trusts the tensors over the flag.
            config = config.untied()
    wanted = [name for name in ours.values() if name != HEAD or not config.tie_embeddings]
    return Weights(folder, config, without_extras(tensors, wanted, folder, published_name), source, published_name)
