"""Pipeline parallelism, on the 1F1B and interleaved 1F1B schedules of `torch.distributed.pipelining`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.data.batches import Batch
from llmtrain.engine.mesh.partition import StagePlan
from llmtrain.models.base import BlockModel
from llmtrain.system.transfers import on_host, upload


class Stage(nn.Module):
    """Some consecutive blocks. The first stage also embeds the tokens, and the last one returns the loss."""

    def __init__(self, model: BlockModel, plan: StagePlan) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.ModuleList(plan.modules(model))
        self._model = [model]  # In a list, so that the other stages' parameters do not become this module's.

    def forward(self, *state: Tensor, tokens: Tensor, weights: Tensor, segments: Tensor | None = None) -> Any:
        model = self._model[0]
        state = model.embed(tokens[:, :-1]) if self.plan.is_first else state
        output = model.run_stage(self.plan.blocks, state, tokens, weights, segments)
        return output[None] if self.plan.is_last else tuple(tensor.contiguous() for tensor in output)


class Pipeline:
    """Runs a fixed number of micro-batches of one shape. It computes gradients only if `trains` is set."""

    def __init__(
        self,
        stages: Sequence[Stage],
        group: dist.ProcessGroup,
        device: torch.device,
        state: tuple[Tensor, ...],
        micro_batches: int,
        *,
        trains: bool,
    ) -> None:
        """`state` has the shapes and types of the tensors that pass between two stages."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        self.micro_batches, self._micro_batch_size = micro_batches, len(state[0])
        self._has_first_stage, self._trains = stages[0].plan.is_first, trains
        self._rebuild = partial(Pipeline, stages, group, device, state, trains=trains)
        # With these shapes given, torch does not run an extra forward pass to find them.
        tokens, loss = torch.empty(1, dtype=torch.int64, device="meta"), torch.empty(1, device="meta")
        wrapped = [
            PipelineStage(
                stage,
                stage.plan.index,
                stage.plan.count,
                device,
                input_args=(tokens,) if stage.plan.is_first else state,
                output_args=(loss,) if stage.plan.is_last else state,
                group=group,
            )
            for stage in stages
        ]
        # The factor already divides by the whole step's tokens, so torch must not divide by the micro-batches.
        options: dict[str, Any] = {"loss_fn": _scaled if trains else None, "scale_grads": False}
        self._schedule: Any
        if len(wrapped) == 1:
            self._schedule = Schedule1F1B(wrapped[0], micro_batches, **options)
        else:
            self._schedule = ScheduleInterleaved1F1B([*wrapped], micro_batches, **options)

    def resized(self, micro_batches: int) -> "Pipeline":
        """A schedule has a fixed length, so each stage of a batch-size ramp gets a new one."""
        return self if micro_batches == self.micro_batches else self._rebuild(micro_batches)

    def run(self, batches: Sequence[Batch], factor: Tensor | None = None) -> Tensor:
        """Return the loss sum on the last stage, and 0 on the others. The gradient is that of `factor` times it."""
        tokens, weights, segments = zip(*batches, strict=True)
        inputs = {"tokens": self._joined(tokens), "weights": self._joined(weights)}
        if segments[0] is not None:
            inputs["segments"] = upload(self._joined([on_host(one) for one in segments]), tokens[0].device)
        placeholder = [inputs["tokens"].new_zeros(self.micro_batches)] if self._has_first_stage else []
        target = None if factor is None else factor.expand(self.micro_batches)
        losses = self._schedule.step(*placeholder, target=target, **inputs)
        return inputs["weights"].new_zeros(()) if losses is None else losses.detach().sum()

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """The schedule takes one tensor and splits it again. Missing sequences are padding, of weight zero."""
        joined = torch.cat(list(tensors))
        return F.pad(joined, (0, 0, 0, self.micro_batches * self._micro_batch_size - len(joined)))


def _scaled(loss: Tensor, factor: Tensor) -> Tensor:
    return (loss * factor).sum()
