"""What a checkpoint holds: named tensors, and the state of the train loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from llmtrain.checkpoint.layout import FORMAT_VERSION
from llmtrain.config.validation import migrate_config
from llmtrain.data.order import Phase, Span
from llmtrain.distributed.sharding import Piece, Sharding
from llmtrain.optim.parameters import ParameterSpec

WEIGHT = "weight"


class NamedState(Protocol):
    """The training state, by parameter name and slot. A slot is `weight` or one of the optimizer's tensors."""

    @property
    def specs(self) -> Mapping[str, ParameterSpec]: ...

    @property
    def sharding(self) -> Sharding: ...

    def buffer(self, piece: Piece) -> Tensor: ...

    def finish_loading(self) -> None: ...

    def optimizer_slots(self, name: str) -> tuple[str, ...]: ...

    def count_updates(self) -> int: ...

    def set_updates(self, updates: int) -> None: ...


@dataclass(frozen=True)
class BaseReference:
    """The weights that a run started from, which a LoRA's checkpoints leave out."""

    name: str
    """An absolute path, or a hub name."""
    fingerprint: str
    kept: str | None = None
    """A folder that holds exactly these weights, even if `name` changes later."""


@dataclass(frozen=True)
class TrainState:
    """The content of `.data` and `.data.json`."""

    step: int
    tokens: int
    loss: float | None
    phases: list[Phase]
    config: dict[str, Any]
    """The resolved configuration, against which a resume is checked."""
    device: str
    """The kind of device for which `auto` settings were chosen."""
    tokenizer: str | None
    """The tokenizer's fingerprint."""
    init_from: str | None
    """`model.init_from`, as an absolute path or a hub name."""
    origin: dict[str, str] | None
    """The path and weights' checksum of the checkpoint that `checkpoint.resume=PATH` started this run from."""
    loss_scale: dict[str, float] | None
    skipped: list[Span] = field(default_factory=list)
    """The batches that have been skipped so far."""
    divergence: dict[str, Any] | None = None
    """The state of the divergence detector."""
    is_worse: bool = False
    """Whether this model's loss on the fixed probe batch has spiked, which a noisy training loss can hide."""
    run_state: dict[str, Any] = field(default_factory=dict)
    """A copy of `run_state.json`."""
    warmup_steps: float | None = None
    """The length of the warm-up in steps, even if it was given in tokens or as a ratio."""
    first_save: int = 0
    """The step of the run's first checkpoint."""
    format_version: int = FORMAT_VERSION

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "TrainState":
        phases = [Phase.from_plain(phase, plain["config"]["data"]["seq_len"]) for phase in plain["phases"]]
        return replace(TrainState(**plain), phases=phases, config=migrate_config(plain["config"]))
