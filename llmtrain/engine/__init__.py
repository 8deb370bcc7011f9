"""Running the model and the optimizer: one small protocol, with plain PyTorch or DeepSpeed behind it."""

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.engine.deepspeed.engine import Stage0Engine, ZeroEngine
from llmtrain.engine.replicated import ReplicatedEngine
from llmtrain.models.base import LanguageModel


def build_engine(model: LanguageModel, config: Config, layout: BatchLayout, world: World) -> Engine:
    """Takes a model on the meta device and a config with no `auto` left. The weights are unset until written."""
    if config.zero.stage is None:
        return ReplicatedEngine(model, config, world)
    return (ZeroEngine if config.zero.stage else Stage0Engine)(model, config, layout, world)
