"""Pretrain language models from a config. A run can resume on any number of devices.

This module is the public API. Start reading at `cli.py`; docs/architecture.md has a map of the packages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmtrain.errors import Failure, InputError
from llmtrain.result import TrainResult

if TYPE_CHECKING:
    from llmtrain.commands.runs.train import train
    from llmtrain.config.families.base import ModelConfig
    from llmtrain.data.binidx.reader import open_binidx
    from llmtrain.inference.pretrained import load_model
    from llmtrain.models.base import LanguageModel

__version__ = "0.2.0"
__all__ = ["Failure", "InputError", "LanguageModel", "ModelConfig", "TrainResult", "load_model", "open_binidx", "train"]

# Imported on first use, so that the command line can answer before torch is loaded.
_LAZY_IMPORTS = {
    "LanguageModel": "llmtrain.models.base",
    "ModelConfig": "llmtrain.config.families.base",
    "load_model": "llmtrain.inference.pretrained",
    "open_binidx": "llmtrain.data.binidx.reader",
    "train": "llmtrain.commands.runs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'llmtrain' has no attribute {name!r}")
    return getattr(import_module(_LAZY_IMPORTS[name]), name)
