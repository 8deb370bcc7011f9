"""The router and the experts of a mixture. Routing is dropless: every token reaches all of its top-k experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.layers.grouped import grouped_linear
from llmtrain.models.layers.linear import compute_dtype
from llmtrain.models.parallel import ModelParallel

Balance = tuple[Tensor, Tensor]
"""A router's auxiliary loss, summed over the tokens like the main loss, and the number of tokens of each expert."""

# Adam divides this out again. It is small so that the bias does not affect the clipping of the real gradient.
_BIAS_GRADIENT_SCALE = 0.01


class Router(nn.Module):
    parallel = ModelParallel()

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.top_k, self.normalizes = config.experts_per_token, config.normalize_top_k
        layers = len(config.expert_layers)  # As in transformers, the losses are means over the layers.
        self.aux_loss, self.z_loss = (config.router_aux_loss or 0.0) / layers, (config.router_z_loss or 0.0) / layers
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size))
        has_bias = config.router == "sigmoid"
        self.e_score_correction_bias = nn.Parameter(torch.empty(config.num_experts)) if has_bias else None

    def forward(self, x: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Balance | None]:
        """Return each token's experts and their scores, both [batch, time, top_k]."""
        with torch.autocast(x.device.type, enabled=False):  # Half precision would turn close scores into ties.
            logits, bias = F.linear(x.float(), self.weight.float()), self.e_score_correction_bias
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        chosen = (scores if bias is None else scores + bias).detach().topk(self.top_k).indices
        top = _normalized(scores.gather(-1, chosen)) if self.normalizes else scores.gather(-1, chosen)
        return chosen, top, None if weights is None else self._balance(logits, scores, chosen, weights)

    def _balance(self, logits: Tensor, scores: Tensor, chosen: Tensor, weights: Tensor) -> Balance:
        """Each term is a sum over sequences, so it is the same for any micro-batch size and layout."""
        votes = weights[..., None].expand_as(chosen).flatten(1)
        counts = torch.zeros_like(logits[:, 0]).scatter_add(1, chosen.flatten(1), votes)
        load, loss = counts.sum(0), logits.new_zeros(())
        if self.aux_loss:  # Switch Transformer's loss: each expert's share of the tokens, times its mean probability.
            of_sequence = self.parallel.context.all_reduce(self.parallel.tensor.all_reduce(counts))
            shares = self.top_k * _normalized(of_sequence)
            probabilities = (_normalized(scores) * weights[..., None]).sum(1)
            loss = loss + self.aux_loss * len(load) * (shares * probabilities).sum()
        if self.z_loss:
            loss = loss + self.z_loss * (logits.logsumexp(-1).square() * weights).sum()
        # The bias's gradient is its expert's excess load. Every engine then sums that over the whole step, and the
        # optimizer lowers the bias of a busy expert. No other parameter is affected.
        if (bias := self.e_score_correction_bias) is not None:
            loss = loss + _BIAS_GRADIENT_SCALE / self.top_k * (bias * (load - load.mean())).sum()
        return loss, load


class Experts(nn.Module):
    """All the experts of a layer, stacked as in transformers 5. A sharding engine may flatten the stacks."""

    parallel = ModelParallel()

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.count, size, width = config.num_experts, config.expert_size, config.hidden_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.count, 2 * size, width))
        self.down_proj = nn.Parameter(torch.empty(self.count, width, size))

    def forward(self, x: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """Return the sum of each token's experts, weighted by their scores. `x` is [tokens, width]."""
        run = self._run_on_owners if self.parallel.experts.size > 1 else self._run
        return _sorted_by_expert(run, x.to(compute_dtype(x)), chosen, scores, self.count)

    def _run(self, rows: Tensor, scores: Tensor, counts: Tensor) -> Tensor:
        gate, up = grouped_linear(rows, self.gate_up_proj, counts).chunk(2, -1)
        # The scores apply before the last product, so that the backward pass does not need its output.
        hidden = (F.silu(gate) * up * scores).to(rows.dtype)
        return grouped_linear(hidden, self.down_proj, counts)

    @torch.compiler.disable  # The numbers of rows differ from batch to batch.
    def _run_on_owners(self, rows: Tensor, scores: Tensor, counts: Tensor) -> Tensor:
        """Send each row to the rank that holds its expert, and get the result back."""
        group = self.parallel.experts
        counts = counts.view(group.size, -1)
        arriving = group.exchange(counts, [1] * group.size, [1] * group.size)
        sent, received = _rows_by_rank(counts, arriving, len(rows))
        rows, scores = group.exchange(rows, sent, received), group.exchange(scores, sent, received)
        own = counts.shape[1]
        chosen = torch.repeat_interleave(arriving.flatten(), output_size=len(rows)) % own
        return group.exchange(_sorted_by_expert(self._run, rows, chosen[:, None], scores, own), received, sent)


def _rows_by_rank(leaving: Tensor, arriving: Tensor, rows: int) -> list[list[int]]:
    """The host needs these sizes for the all-to-all, so it waits for the device here."""
    return torch.stack([leaving, arriving]).sum(-1).tolist()


def _normalized(x: Tensor) -> Tensor:
    return x / x.sum(-1, keepdim=True).clamp(min=1e-20)


def _sorted_by_expert(
    run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, chosen: Tensor, scores: Tensor, experts: int
) -> Tensor:
    """Call `run` with a row for each choice of each token, sorted by expert, and add up each token's results."""
    choices = chosen.flatten()
    order = choices.argsort(stable=True)
    rows_of_token = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    indices = order // chosen.shape[1], rows_of_token.view_as(chosen)
    counts = choices.new_zeros(experts).scatter_add(0, choices, torch.ones_like(choices))
    results = run(_Dispatch.apply(x, *indices), scores.flatten().gather(0, order)[:, None], counts)
    return _Combine.apply(results, *indices)


# Each of these two is the other's gradient. Both only gather, whereas autograd's own gradients would use atomic adds.
class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return F.embedding(token_of_row, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return F.embedding(ctx.saved_tensors[0], gradient).sum(1, dtype=gradient.dtype), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return F.embedding(rows_of_token, rows).sum(1, dtype=rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return F.embedding(ctx.saved_tensors[0], gradient), None, None
