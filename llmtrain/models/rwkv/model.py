"""The model structure that all RWKV versions share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.models.block_model import BlockModel, State, empty_embedding
from llmtrain.models.layers.attention import visibility
from llmtrain.models.layers.cpu.matmul import faster_matmul
from llmtrain.models.layers.head import Head, unchunked_loss
from llmtrain.models.layers.scores import at_queries
from llmtrain.models.options import RunOptions
from llmtrain.models.rwkv.cpu.operators import head_padding
from llmtrain.models.rwkv.initialisation import initial_value
from llmtrain.models.rwkv.layers import TIME_MIXES, ChannelMix, Context, TimeMix
from llmtrain.models.rwkv.operator import Wkv, why_no_cpu_kernels
from llmtrain.optim.parameters import ParameterSpec
from llmtrain.system import cpu

_LR_MULTIPLIERS = {"time_decay": 2.0, "w0": 2.0, "time_first": 3.0}
# By version, the activations that time mixing keeps per token and channel: in the compute dtype, and in fp32.
_ACTIVATIONS = {4: (8, 1), 5: (11, 23), 6: (20, 25), 7: (20, 11)}
# In the versions that have C++ kernels, the further fp32 activations that the chunked form keeps.
_CHUNKED_ACTIVATIONS = {4: 17, 7: 20}

Memory = dict[str, dict[str, Tensor]]


class Block(nn.Module):
    def __init__(self, config: RwkvConfig, wkv: Wkv, *, is_first: bool) -> None:
        super().__init__()
        if is_first:  # It normalises the embedding, but the published files keep it here.
            self.ln0 = nn.LayerNorm(config.hidden_size)
        self.ln1, self.ln2 = nn.LayerNorm(config.hidden_size), nn.LayerNorm(config.hidden_size)
        self.ffnPre = ChannelMix(config) if is_first and config.pre_ffn else None
        self.att = None if self.ffnPre else TIME_MIXES[config.version](config, wkv)
        self.ffn = ChannelMix(config)

    def forward(
        self, x: Tensor, first_values: Tensor | None, starts: Tensor | None, memory: Memory | None
    ) -> tuple[Tensor, Tensor | None]:
        before, after = (Context(starts, None if memory is None else memory[part]) for part in ("att", "ffn"))
        if self.att is not None:
            mixed, first_values = self.att(self.ln1(x), first_values, before)
        elif self.ffnPre is not None:
            mixed = self.ffnPre(self.ln1(x), before)
        x = x + mixed
        return x + self.ffn(self.ln2(x), after), first_values


class Rwkv(BlockModel):
    INIT_MEMORY_FACTOR = 8  # Orthogonal initialisation runs a QR factorisation in fp64.

    config: RwkvConfig

    def __init__(self, config: RwkvConfig) -> None:
        super().__init__(config)
        self.wkv = Wkv(config.version)
        self.state_size = 2 if config.version == 7 else 1  # Version 7 hands the first block's values up the stack.
        self.emb = empty_embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config, self.wkv, is_first=not number) for number in range(config.num_layers))
        self.ln_out = nn.LayerNorm(config.hidden_size)
        self.head = Head(config.hidden_size, config.vocab_size, peak_penalty=config.l2wrap)
        if config.head_qk:
            self.head_q = nn.Linear(config.hidden_size, config.head_qk, bias=False)
            self.head_k = nn.Linear(config.hidden_size, config.head_qk, bias=False)

    def embed(self, input_ids: Tensor) -> State:
        return (self.get_submodule("blocks.0.ln0")(self.emb(input_ids)),)

    def run_blocks(
        self, blocks: range, state: State, input_ids: Tensor, segments: Tensor | None, cache: Any = None
    ) -> State:
        starts = None if segments is None else F.pad(segments[:, 1:] != segments[:, :-1], (1, 0))
        x, first_values = state[0], state[1] if len(state) > 1 else None
        for number in blocks:
            memory = cache[number] if cache else None
            x, first_values = self.run_block(self.blocks[number], x, first_values, starts, memory)
        return (x,) if first_values is None else (x, first_values)

    def head_loss(self, x: Tensor, tokens: Tensor, weights: Tensor, segments: Tensor | None) -> Tensor:
        if not self.config.head_qk:
            return self.head(self.ln_out(x), tokens[:, 1:], weights)
        logits = self._logits_with_copies(self.ln_out(x), tokens[:, :-1], segments)
        return unchunked_loss(logits, tokens[:, 1:], weights, self.config.l2wrap if self.training else 0.0, self.z_loss)

    def head_logits(self, x: Tensor, input_ids: Tensor, cache: Any = None) -> Tensor:
        if not self.config.head_qk:
            return self.head(self.ln_out(x)[:, -1] if cache else self.ln_out(x))
        logits = self._logits_with_copies(self.ln_out(x), input_ids, None, cache)
        return logits[:, -1] if cache else logits

    def head_scores(self, x: Tensor, input_ids: Tensor, queries: Tensor) -> Tensor:
        if self.config.head_qk:
            return super().head_scores(x, input_ids, queries)
        return self.head(self.ln_out(at_queries(x, queries)), queries[..., 1])

    def _logits_with_copies(self, hidden: Tensor, ids: Tensor, segments: Tensor | None, cache: Any = None) -> Tensor:
        """`head_qk` is a copy mechanism: it adds the query-key score of each earlier token to that token's logit."""
        keys = self.head_k(hidden)
        if cache:
            seen = cache[0]["head_qk"]
            ids = seen["ids"] = torch.cat([seen.get("ids", ids[:, :0]), ids], 1)
            keys = seen["keys"] = torch.cat([seen.get("keys", keys[:, :0]), keys], 1)
        matches = (self.head_q(hidden) @ keys.mT / self.config.head_qk).tril(keys.shape[1] - hidden.shape[1])
        if segments is not None:
            matches = matches * visibility(segments)
        return self.head(hidden).scatter_add(2, ids[:, None].expand_as(matches), matches)

    def head_module(self) -> Head:
        return self.head

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.blocks)

    def sharding_units(self) -> Sequence[nn.Module]:
        return [self.get_submodule("blocks.0.ln0"), *self.blocks]  # `ln0` runs outside its block.

    def modules_before_blocks(self) -> list[nn.Module]:
        return [self.emb]

    def modules_after_blocks(self) -> list[nn.Module]:
        return [self.ln_out, self.head, *([self.head_q, self.head_k] if self.config.head_qk else [])]

    def new_cache(self, capacity: int) -> list[Memory]:
        return [defaultdict(dict) for _ in self.blocks]

    def initial_value(self, name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return initial_value(self.config, name, shape, generator)

    def parameter_specs(self) -> dict[str, ParameterSpec]:
        """Follow the authors: low-rank matrices get no weight decay, and time decays get a higher learning rate."""
        return {
            name: replace(
                spec,
                decays=spec.decays and name.endswith(".weight"),
                is_hidden_matrix=spec.is_hidden_matrix and name.endswith(".weight"),
                lr_multiplier=_LR_MULTIPLIERS.get(name.rpartition(".")[2], 1.0),
            )
            for name, spec in super().parameter_specs().items()
        }

    def set_up_training(self, options: RunOptions) -> str | None:
        super().set_up_training(options)
        self.wkv.kernel_device = options.device
        if options.device.type == "cpu":
            for module in self.modules():
                if isinstance(module, TimeMix):
                    module.matmul = faster_matmul(options.dtype, self.config.hidden_size)
            reason = self.wkv.use_cpu_kernels()
            return f"WKV runs in its chunked PyTorch form ({reason})." if reason else "WKV runs on C++ kernels."
        dtype, heads = options.dtype, self.config.num_heads or 1
        if dtype == torch.float32 or options.is_packed or options.deterministic:
            reason = "the kernels are not used in fp32, on packed documents or in a deterministic run"
        else:
            reason = self.wkv.use_kernels(heads, self.config.hidden_size // heads, dtype, options.device)
        return f"WKV runs in its chunked PyTorch form ({reason})." if reason else "WKV runs on fla-core's kernels."

    def flops_per_token(self, seq_len: int) -> float:
        config = self.config
        matrices = sum(p.numel() for name, p in self.named_parameters() if p.ndim > 1 and name != "emb.weight")
        state = config.num_layers * config.hidden_size * (config.head_size if config.num_heads else 1)
        return 6 * (matrices + (4 if config.version == 7 else 2) * state)

    def block_activation_bytes(self, itemsize: int) -> int:
        computed, exact = _ACTIVATIONS[self.config.version]
        per_channel = itemsize * (computed + 6) + 4 * exact
        return per_channel * self.config.hidden_size + 2 * itemsize * self.config.intermediate_size

    def attention_score_bytes(self, options: RunOptions) -> int:
        config = self.config
        if options.device.type != "cpu" or why_no_cpu_kernels(config.version):
            return 4 * _CHUNKED_ACTIVATIONS.get(config.version, 0) * config.hidden_size
        padding = head_padding(config.head_size) if config.version == 7 else 0
        return 4 * 8 * padding * config.num_heads  # The kernel's six inputs and two results are padded.

    @property
    def heap_gaps(self) -> float:  # type: ignore[override]
        version = self.config.version
        return cpu.HEAP_GAPS_BY_RWKV_VERSION[version] if why_no_cpu_kernels(version) else cpu.HEAP_GAPS

    def logit_bytes(self, tokens: int, itemsize: int, device: torch.device) -> int:
        if self.config.head_qk:
            return 16 * tokens * self.config.vocab_size
        return super().logit_bytes(tokens, itemsize, device)
