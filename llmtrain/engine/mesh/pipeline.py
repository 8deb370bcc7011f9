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
from llmtrain.models.block_model import BlockModel
from llmtrain.system.transfers import on_host, upload


class Stage(nn.Module):
    """Some consecutive blocks. The first stage also embeds the tokens, and the last one returns the result."""

    def __init__(self, model: BlockModel, plan: StagePlan) -> None:
        super().__init__()
        self.plan = plan
        self.layers = nn.ModuleList(plan.modules(model))
        self._model = [model]  # In a list, so that the other stages' parameters do not become this module's.

    def forward(self, *state: Tensor, tokens: Tensor, queries: Tensor | None = None, **rest: Any) -> Any:
        """Without `queries`, the keywords are the fields of a `Batch`."""
        model, plan = self._model[0], self.plan
        state = model.embed(tokens[:, :-1] if queries is None else tokens) if plan.is_first else state
        if queries is None:
            output = model.run_stage(plan.blocks, state, tokens, rest["weights"], rest.get("segments"))
        else:
            output = model.run_blocks(plan.blocks, state, tokens, None)
            output = model.head_scores(output[0], tokens, queries) if plan.is_last else output
        return output[None] if plan.is_last else tuple(tensor.contiguous() for tensor in output)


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
        trains: bool = False,
        output_shape: Sequence[int] = (),
    ) -> None:
        """`state` has the shapes and types of the tensors that pass between two stages."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

        self.micro_batches, self._micro_batch_size = micro_batches, len(state[0])
        self._has_first_stage, self._trains = stages[0].plan.is_first, trains
        self._rebuild = partial(Pipeline, stages, group, device, state, trains=trains)
        # With these shapes given, torch does not run an extra forward pass to find them.
        tokens, output = torch.empty(1, dtype=torch.int64, device="meta"), torch.empty(1, *output_shape, device="meta")
        wrapped = [
            PipelineStage(
                stage,
                stage.plan.index,
                stage.plan.count,
                device,
                input_args=(tokens,) if stage.plan.is_first else state,
                output_args=(output,) if stage.plan.is_last else state,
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
        losses = self._step(inputs, None if factor is None else factor.expand(self.micro_batches))
        return inputs["weights"].new_zeros(()) if losses is None else losses.detach().sum()

    def score(self, input_ids: Tensor, queries: Tensor) -> Tensor:
        """Return the scores on the last stage, and zeros on the others. The first dimension is the micro-batch."""
        scores = self._step({"tokens": input_ids.flatten(0, 1), "queries": queries.flatten(0, 1)})
        return torch.zeros_like(queries, dtype=torch.float32) if scores is None else scores

    def _step(self, inputs: dict[str, Tensor], target: Tensor | None = None) -> Tensor | None:
        placeholder = [inputs["tokens"].new_zeros(self.micro_batches)] if self._has_first_stage else []
        return self._schedule.step(*placeholder, target=target, **inputs)

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """The schedule takes one tensor and splits it again. Missing sequences are padding, of weight zero."""
        joined = torch.cat(list(tensors))
        return F.pad(joined, (0, 0, 0, self.micro_batches * self._micro_batch_size - len(joined)))


def stack_padded(tensors: Sequence[Tensor], count: int) -> Tensor:
    """Stack tensors as `count` micro-batches of one shape, padded with zeros."""
    stacked = tensors[0].new_zeros(count, *map(max, zip(*(tensor.shape for tensor in tensors), strict=True)))
    for place, tensor in zip(stacked, tensors, strict=False):
        place[: len(tensor), : tensor.shape[1]] = tensor
    return stacked


def _scaled(loss: Tensor, factor: Tensor) -> Tensor:
    return (loss * factor).sum()
