"""The two interfaces of an engine: `Backend` checks and sizes a run before it starts, and `Engine` trains."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from llmtrain.checkpoint.state import WEIGHT
from llmtrain.config.schema import Config
from llmtrain.data.batches import Batch, BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.distributed.sharding import Box, LocalShard, Piece, Sharding
from llmtrain.distributed.world import World
from llmtrain.engine.memory import MemoryEstimate, library_bytes
from llmtrain.engine.ramp import layout_for_ramp
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions
from llmtrain.optim import optimizer
from llmtrain.optim.muon import Muon
from llmtrain.system.hardware import DTYPES


@dataclass(frozen=True)
class Traffic:
    """The communication volume of one rank's gradient reduction in one step."""

    bytes: int
    precision: str = "fp32"
    remark: str = ""


@dataclass(frozen=True)
class Transfer:
    """What one rank sends in a step for one purpose, within a group of `ranks` ranks that are `stride` apart."""

    purpose: str
    bytes: float
    messages: int
    """How many messages it sends one after another."""
    ranks: int
    stride: int = 1
    route: Literal["ring", "direct", "host"] = "ring"
    overlaps: bool = False
    """Whether it is spread over the whole step, with computation to hide behind."""

    @staticmethod
    def ring(purpose: str, size: float, count: int, ranks: int, stride: int = 1, overlaps: bool = False) -> "Transfer":
        """`count` all-gathers or reduce-scatters, of `size` bytes in all. An all-reduce is one of each."""
        return Transfer(purpose, size * (ranks - 1) / ranks, count * (ranks - 1), ranks, stride, overlaps=overlaps)


@dataclass(frozen=True)
class Backend(ABC):
    """An engine's factory and cost model (not a c10d backend). Only `build_engine` allocates or communicates."""

    config: Config
    device: torch.device
    world_size: int

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def shards_weights(self) -> bool:
        return False

    @property
    def benefits_from_compiling(self) -> bool:
        return True

    @property
    def run_options(self) -> RunOptions:
        return RunOptions.of(self.config, self.device)

    def mesh(self, rank: int = 0) -> Mesh:
        return Mesh(replicate=self.world_size, rank=rank)

    def batch_layout(self, max_micro_batch_size: int) -> BatchLayout:
        """The layout of the full batch. The stages of a ramp differ from it only in their accumulation steps."""
        layout = self._even_layout(max_micro_batch_size)
        return layout_for_ramp(self.config, layout, max_micro_batch_size) if self.config.train.batch_ramp else layout

    def _even_layout(self, max_micro_batch_size: int) -> BatchLayout:
        return BatchLayout.of(self.config.train.global_batch_size, self.mesh().data_parallel.size, max_micro_batch_size)

    def preferred_micro_batch_size(self, tokens_per_rank: int) -> int:
        """The largest size worth using, if a rank should process about this many tokens at once."""
        return max(tokens_per_rank // self.config.data.seq_len, 1)

    def check_model(self, model: LanguageModel) -> None:  # noqa: B027
        """Raise `InputError` if the engine cannot spread this model over the ranks. Call it before anything else."""

    def check_settings(self, layout: BatchLayout) -> None:  # noqa: B027
        """Raise `InputError` if the engine's own settings are invalid."""

    @abstractmethod
    def estimate_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        """Estimate the peak memory of one rank, without `library_bytes`."""

    def library_bytes(self) -> int:
        """The memory that a rank uses before it has a model."""
        return library_bytes(self.config, self.device)

    def gradient_traffic(self, model: LanguageModel, layout: BatchLayout) -> Traffic:
        trained = sum(spec.size for spec in model.specs.values() if spec.trains)
        return Traffic(4 * trained if self.world_size > 1 else 0)

    def transfers(self, model: LanguageModel, layout: BatchLayout) -> list[Transfer]:
        """All that the busiest rank sends in a step."""
        size, overlaps = 2 * self.gradient_traffic(model, layout).bytes, layout.accumulation_steps == 1
        return [Transfer.ring("gradients", size, 2, self.world_size, overlaps=overlaps)]

    def busiest_share(self, model: LanguageModel) -> float:
        """The largest part of the model's layers that one rank runs."""
        return 1.0

    def pipeline_bubble(self, layout: BatchLayout) -> float:
        """The part of a step in which a rank waits for other stages."""
        return 0.0

    def ranks_to_simulate(self, model: LanguageModel) -> list[int]:
        """One of these needs the most memory. Raise `InputError` if the engine does not run on fake tensors."""
        return [0]

    def steady_state(self, model: LanguageModel, layout: BatchLayout, rank: int) -> tuple[BatchLayout, int]:
        """The shortest step that reaches the real one's peak, and the bytes kept for the micro-batches it omits."""
        return replace(layout, accumulation_steps=min(layout.accumulation_steps, 2)), 0

    def boxes_by_rank(self, model: LanguageModel) -> Iterator[dict[str, list[Box]]]:
        """The parts of the parameters that each rank holds. Simulated ranks cannot ask each other."""
        whole = {name: [Box.whole(spec.shape)] for name, spec in model.specs.items()}
        return (whole for _ in range(self.world_size))

    @abstractmethod
    def build_engine(self, model: LanguageModel, layout: BatchLayout, world: World) -> "Engine":
        """Materialise the meta-device model and return its engine. The weights are undefined until they are loaded."""


class LossModule(nn.Module):
    """A module whose forward pass returns the loss or, given queries, their scores. This is what engines wrap."""

    def __init__(self, model: LanguageModel, autocast: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.autocast = autocast

    def forward(self, tokens: Tensor, *rest: Any, queries: Tensor | None = None) -> Tensor:
        with torch.autocast(tokens.device.type, self.autocast, enabled=self.autocast != torch.float32):
            return self.model.loss(tokens, *rest) if queries is None else self.model.score(tokens, queries)


class Engine(ABC):
    """Owns the model and the optimizer, and implements `NamedState`. All ranks must call its methods together."""

    _module: nn.Module
    _optimizer: torch.optim.Optimizer
    sharding: Sharding
    expert_load: Tensor | None = None
    """For a mixture, the tokens of each expert in the last global batch, as [layers with experts, experts]."""
    _counts_batch = True
    """Of the ranks that work on the same sequences, only one counts their tokens."""

    def __init__(self, model: LanguageModel, config: Config, world: World) -> None:
        self._model, self.specs = model, model.specs
        self._world = world
        self._dtype = DTYPES[config.train.dtype]
        self._grad_clip = config.train.grad_clip
        self._optimizer_config = config.optimizer

    def forward_backward(self, micro_batches: Sequence[Batch], loss_scale: float) -> Tensor:
        """Accumulate the gradient of the global batch, and return its loss per token. The loss stays on the device."""
        batches = [batch.to(self._world.device) for batch in micro_batches]
        # Normalise by the global token count, so that the split over ranks and micro-batches cannot change the result.
        total_weight = self._world.all_reduce(torch.stack([self._weight_of(batch) for batch in batches]).sum())
        loss_sum = self._world.all_reduce(self._accumulate(batches, total_weight, loss_scale))
        if (load := self._model.pop_expert_load(self._world.device)) is not None:
            self.expert_load = self._world.all_reduce(load)
        return loss_sum / total_weight

    @abstractmethod
    def _accumulate(self, batches: Sequence[Batch], total_weight: Tensor, loss_scale: float) -> Tensor:
        """Compute the gradient of `loss_scale * loss sum / total_weight`. Return this rank's part of the loss sum."""

    @abstractmethod
    def update(self, lr: float, loss_scale: float) -> Tensor:
        """Unscale, clip and apply the gradient, unless it is not finite. Return its norm before clipping."""

    def evaluate(self, micro_batches: Iterable[Batch], *, with_dropout: bool = False) -> tuple[float, float]:
        """Return the loss sum and the weight sum over all ranks."""
        totals = torch.zeros(2, dtype=torch.float64, device=self._world.device)

        def counted_on_device() -> Iterator[Batch]:
            for on_host in micro_batches:
                batch = on_host.to(self._world.device)
                totals[1] += self._weight_of(batch)
                yield batch

        with self._evaluating(with_dropout):
            for loss in self._evaluation_losses(counted_on_device()):
                totals[0] += loss
        loss_sum, weight_sum = self._world.all_reduce(totals).tolist()
        return loss_sum, weight_sum

    def score(self, batches: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """`LanguageModel.score` of each batch. Of the ranks that share a batch, all but one return zeros."""
        device = self._world.device
        with self._evaluating():
            return list(self._scores((ids.to(device), queries.to(device)) for ids, queries in batches))

    @contextmanager
    def _evaluating(self, with_dropout: bool = False) -> Iterator[None]:
        """This runs eagerly, to avoid a second compilation."""
        self._module.eval()
        self._model.train(with_dropout)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self._module.train()
        self._model.train()

    def _evaluation_losses(self, batches: Iterator[Batch]) -> Iterator[Tensor]:
        return (self._module(*batch) for batch in batches)

    def _scores(self, batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
        return (self._module(input_ids, queries=queries) for input_ids, queries in batches)

    def _weight_of(self, batch: Batch) -> Tensor:
        return batch.weights.sum() if self._counts_batch else batch.weights.new_zeros(())

    def _set_shards(self, shards: Mapping[str, LocalShard]) -> None:
        """Every engine must say which part of each parameter this rank holds, once it has built its optimizer."""
        self.sharding = Sharding(self._world, {name: spec.shape for name, spec in self.specs.items()}, shards)
        if isinstance(self._optimizer, Muon):
            self._optimizer.sharding, self._optimizer.specs = self.sharding, self.specs

    def buffer(self, piece: Piece) -> Tensor:
        master = self.sharding.shards[piece.name].master
        return master if piece.slot == WEIGHT else self._optimizer.state[master][piece.slot]

    def finish_loading(self) -> None:  # noqa: B027
        """Update any copies of the master weights, which have just been overwritten."""

    def optimizer_slots(self, name: str) -> tuple[str, ...]:
        return optimizer.state_slots(self.specs[name], self._optimizer_config)

    def count_updates(self) -> int:
        return optimizer.count_updates(self._optimizer)

    def set_updates(self, updates: int) -> None:
        optimizer.set_updates(self._optimizer, updates)

    def close(self) -> None:  # noqa: B027
        """Release whatever would keep the model alive into the next job of a sweep."""
