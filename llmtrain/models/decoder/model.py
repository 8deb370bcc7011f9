"""The transformer decoder. Its parameters have the names and shapes that they have in transformers."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from llmtrain.config.families.llama import DecoderConfig
from llmtrain.models.base import gradient_only
from llmtrain.models.block_model import BlockModel, State, empty_embedding
from llmtrain.models.decoder import costs
from llmtrain.models.decoder.block import Attention, Block, FeedForward, QKNorm
from llmtrain.models.decoder.cache import DecoderCache
from llmtrain.models.decoder.experts import Experts, Router
from llmtrain.models.decoder.rope import rotation
from llmtrain.models.layers.attention import Documents, score_bytes, uses_tiles
from llmtrain.models.layers.head import Head
from llmtrain.models.layers.linear import Linear
from llmtrain.models.layers.scores import at_queries
from llmtrain.models.options import RunOptions
from llmtrain.models.parallel import ModelParallel
from llmtrain.optim.parameters import ParameterSpec

# A LoRA's matrix is split if it has the dimension that its layer is split along.
_SPLIT_BY_OUTPUT = re.compile(r"(embed_tokens|lm_head|\.(q|k|v|kv|gate|up)_proj)(\.lora_B)?\.(weight|bias)$")
_SPLIT_BY_INPUT = re.compile(r"\.(o|down)_proj(\.lora_A)?\.weight$")

# A tied head cannot have muP's smaller weights, so the norm before it has them. An export needs no extra multiplier.
_FINAL_NORM = "model.norm.weight"


class Trunk(nn.Module):
    """The embedding, blocks and final norm, which are `LlamaModel` in transformers and have the prefix `model.`."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = empty_embedding(config.vocab_size, config.hidden_size)
        self.embed_tokens.padding_idx = config.padding_id
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)


class Decoder(BlockModel):
    """With experts, the state's second tensor is the sum of the routers' auxiliary losses so far."""

    PARALLEL_AXES = ("shard", "tensor", "context", "pipeline")
    config: DecoderConfig

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = Trunk(config)
        self.lm_head = Head(config.hidden_size, config.vocab_size)
        if config.tie_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self._expert_load: dict[int, Tensor] = {}

    def state_like(self, residual: Tensor) -> State:
        if not self.config.num_experts:
            return (residual,)
        return residual, torch.zeros(1, device=residual.device, requires_grad=residual.requires_grad)

    def embed(self, input_ids: Tensor) -> State:
        parallel, table = self.parallel, self.model.embed_tokens
        ids = parallel.own_context(input_ids)
        if parallel.tensor.size == 1:
            return self.state_like(table(ids))
        ids, is_mine = parallel.tensor.own_rows(ids, self.config.vocab_size)
        return self.state_like(parallel.reduce_scatter_sequence(table(ids) * is_mine[..., None]))

    def run_blocks(
        self,
        blocks: range,
        state: State,
        input_ids: Tensor,
        segments: Tensor | None,
        cache: Any = None,
        weights: Tensor | None = None,
    ) -> State:
        start = cache.layers[0].length if cache else 0
        end = start + input_ids.shape[1]
        positions, documents = torch.arange(start, end, device=input_ids.device)[None], None
        if segments is not None:
            positions = positions - torch.searchsorted(segments, segments)
            documents = Documents.of(segments, self.parallel.pad)
        if cache and cache.padding is not None:
            positions = positions - cache.padding[:, None]
        rope = rotation(self.parallel.own_context(positions), self.config, end)
        x, aux_losses = state[0], list(state[1:])
        for layer in blocks:
            past = cache.layers[layer] if cache else None
            x, balance = self.run_block(self.model.layers[layer], x, rope, documents, past, weights)
            if balance:
                aux_losses.append(balance[0])
                self._expert_load[layer] = self._expert_load.get(layer, 0) + balance[1].detach()
        return (x, sum(aux_losses, torch.zeros(1, device=x.device))) if aux_losses else (x,)

    def run_stage(self, blocks: range, state: State, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Any:
        is_balancing = self.config.num_experts and self.training and torch.is_grad_enabled()
        own_weights = self.parallel.own_slice(weights).contiguous() if is_balancing else None
        state = self.run_blocks(blocks, state, tokens[:, :-1], segments, weights=own_weights)
        if blocks.stop < self.config.num_layers:
            return state
        loss = self.head_loss(state[0], tokens, weights, segments)
        return loss + gradient_only(state[1].sum()) if is_balancing else loss

    def head_loss(self, x: Tensor, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
        own = self.parallel.own_context
        return self.lm_head(self.parallel.gather_sequence(self.model.norm(x)), own(tokens[:, 1:]), own(weights))

    def head_logits(self, x: Tensor, input_ids: Tensor, cache: Any = None) -> Tensor:
        return self.lm_head(self.model.norm(x[:, -1] if cache else x))

    def head_scores(self, x: Tensor, input_ids: Tensor, queries: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(at_queries(x, queries, self.parallel)), queries[..., 1])

    def next_logits(self, input_ids: Tensor, cache: Any) -> Tensor:
        return super().next_logits(cache.ids_to_run(input_ids, self.config), cache)

    def pop_expert_load(self, device: torch.device) -> Tensor | None:
        if not self.config.num_experts:
            return None
        of_other_stages = torch.zeros(self.config.num_experts, device=device)
        return torch.stack([self._expert_load.pop(layer, of_other_stages) for layer in self.config.expert_layers])

    def modules_before_blocks(self) -> list[nn.Module]:
        return [self.model.embed_tokens]

    def modules_after_blocks(self) -> list[nn.Module]:
        return [self.model.norm, self.lm_head]

    def parameter_specs(self) -> dict[str, ParameterSpec]:
        specs, experts = super().parameter_specs(), self.config.num_experts
        ratio = self.config.width_ratio
        for name, spec in specs.items():
            if len(spec.shape) > 1 and not spec.is_embedding and ".lora_" not in name:
                spec = specs[name] = replace(spec, width_ratio=ratio)
            if name == _FINAL_NORM and self.config.tie_embeddings:
                specs[name] = replace(spec, lr_multiplier=1 / ratio)
            elif ".experts." in name:
                matrices = 2 * experts if name.endswith("gate_up_proj") else experts
                specs[name] = replace(spec, is_hidden_matrix=True, stacked_matrices=matrices)
            elif name.endswith("gate.weight"):  # A router is an output layer, like the head.
                specs[name] = replace(spec, is_hidden_matrix=False)
            elif name.endswith("correction_bias"):  # It has to outpace the router, or the experts collapse.
                specs[name] = replace(spec, lr_multiplier=10.0)
        return specs

    def tensor_parallel_dim(self, name: str) -> int | None:
        """As in Megatron, a layer's first projections are split by output and its last by input."""
        is_norm_of_all_heads = self.config.qk_norm == "all_heads" and name.endswith(("q_norm.weight", "k_norm.weight"))
        if _SPLIT_BY_OUTPUT.search(name) or is_norm_of_all_heads:
            return 0
        return 1 if _SPLIT_BY_INPUT.search(name) else None

    def parallelize(self, parallel: ModelParallel) -> None:
        self.lm_head.vocabulary_group = parallel.tensor
        rows, padding = parallel.tensor.span(self.config.vocab_size), self.config.padding_id
        self.model.embed_tokens.padding_idx = rows.index(padding) if padding is not None and padding in rows else None
        for name, module in self.named_modules():
            if isinstance(module, Decoder | Attention | QKNorm | FeedForward | Router | Experts):
                module.parallel = parallel
            if isinstance(module, Linear) and name.removesuffix(".base_layer").endswith(("o_proj", "down_proj")):
                module.adds_bias = parallel.tensor.rank == 0  # The ranks' outputs are summed.

    def head_module(self) -> Head:
        return self.lm_head

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def selective_units(self) -> Sequence[nn.Module]:
        if self.parallel.experts.size == 1:
            return self.repeated_blocks()
        return [module for module in self.modules() if isinstance(module, Attention | FeedForward | Experts)]

    def new_cache(self, capacity: int) -> DecoderCache:
        return DecoderCache(self.config.num_layers)

    def padded_cache(self, capacity: int, padding: Tensor) -> DecoderCache | None:
        return None if capacity > self.padding_limit() else DecoderCache(self.config.num_layers, padding)

    def padding_limit(self) -> float:
        config = self.config
        return math.inf if config.rotary(2 * config.context_length) == config.rotary(1) else config.context_length

    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        config = self.config
        if name == _FINAL_NORM and config.tie_embeddings:
            return torch.ones(shape) / config.width_ratio
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        deviation = config.init_std / math.sqrt(config.width_ratio)
        if name.endswith("embed_tokens.weight"):
            deviation = config.embedding_init_std or config.init_std
        elif name == "lm_head.weight":
            deviation = config.init_std / config.width_ratio
        elif name.removesuffix(".weight").endswith(("o_proj", "down_proj")):
            deviation /= math.sqrt(2 * config.num_layers)
        return torch.empty(shape).normal_(std=deviation, generator=generator)

    def set_up_training(self, options: RunOptions) -> str | None:
        for module in self.modules():
            if isinstance(module, Attention):
                module.trains_in_tiles = uses_tiles(options) and not 0 < module.window < options.seq_len
        return super().set_up_training(options)

    def flops_per_token(self, seq_len: int) -> float:
        return costs.flops_per_token(self.config, seq_len)

    def idle_parameters(self) -> int:
        return costs.idle_parameters(self.config)

    def block_activation_bytes(self, itemsize: int) -> int:
        return costs.block_activation_bytes(self.config, itemsize)

    def block_product_bytes(self, itemsize: int) -> int:
        return costs.block_product_bytes(self.config, itemsize)

    def attention_score_bytes(self, options: RunOptions) -> int:
        has_dropout = bool(self.config.attention_dropout)
        return score_bytes(options, self.config.num_heads, has_dropout=has_dropout, may_tile=True)
