"""A simple model of how long a step takes. Its constants are assumptions: none has been measured on several GPUs."""

from collections import defaultdict
from dataclasses import dataclass

from llmtrain.config.schema import Config
from llmtrain.data.batches import BatchLayout
from llmtrain.engine.base import Backend, Transfer
from llmtrain.models.base import LanguageModel
from llmtrain.sizing.memory import Cluster
from llmtrain.system.console import format_count
from llmtrain.system.hardware import GPUS

_ASSUMED_GPU = "h100"
_ASSUMED_NETWORK_GBPS = 1600
_ASSUMED_CPU_FLOPS, _ASSUMED_CPU_LINK = 1e11, 2e9
_FP32_SLOWDOWN, _TF32_SLOWDOWN = 16, 2
_COMPUTE_EFFICIENCY = 0.55
_TOKENS_FOR_HALF_SPEED = 128
_UNCOMPILED_SLOWDOWN = 1.15
_LINK_EFFICIENCY = 0.7
_LATENCY_IN_NODE, _LATENCY_BETWEEN_NODES = 2e-6, 10e-6
_OVERLAP = 0.8
_HOST_BANDWIDTH = 10e9


@dataclass(frozen=True)
class StepCost:
    seconds: float
    mfu: float
    bubble: float
    sent_bytes: dict[str, int]
    """What the busiest rank sends, by purpose."""


@dataclass(frozen=True)
class CostModel:
    model: LanguageModel
    cluster: Cluster
    flops_per_token: float
    peak_flops: float
    link: float
    """Bytes per second between two devices of a node."""

    @staticmethod
    def of(model: LanguageModel, config: Config, cluster: Cluster) -> "CostModel":
        flops_per_token = model.flops_per_token(config.data.seq_len)
        if cluster.device.type != "cuda":
            return CostModel(model, cluster, flops_per_token, _ASSUMED_CPU_FLOPS, _ASSUMED_CPU_LINK)
        gpu, train = GPUS[cluster.gpu_type or _ASSUMED_GPU], config.train
        slowdown = 1 if train.precision != "fp32" else _TF32_SLOWDOWN if train.tf32 is True else _FP32_SLOWDOWN
        return CostModel(model, cluster, flops_per_token, gpu.flops / slowdown, gpu.link)

    def of_step(self, backend: Backend, layout: BatchLayout) -> StepCost:
        compute, bubble = self._compute_seconds(backend, layout), backend.pipeline_bubble(layout)
        waiting = overlapping = 0.0
        sent: dict[str, int] = defaultdict(int)
        for transfer in backend.transfers(self.model, layout):
            if transfer.bytes:
                sent[transfer.purpose] += round(transfer.bytes)
                seconds = self._transfer_seconds(transfer, backend.world_size)
                overlapping += seconds * transfer.overlaps
                waiting += seconds * (not transfer.overlaps)
        hidden = _OVERLAP * min(overlapping, compute)
        seconds = (compute + waiting + overlapping - hidden) / (1 - bubble)
        flops = self.flops_per_token * layout.global_batch_size * backend.config.data.seq_len
        return StepCost(seconds, flops / (seconds * backend.world_size * self.peak_flops), bubble, dict(sent))

    def assumptions(self) -> list[str]:
        cluster = self.cluster
        device = "CPU rank" if cluster.device.type != "cuda" else (cluster.gpu_type or _ASSUMED_GPU).upper()
        return [
            f"Each {device} peaks at {self.peak_flops / 1e12:.3g} TFLOP/s, and reaches {_COMPUTE_EFFICIENCY:.0%} "
            f"of that on large micro-batches and half as much at {_TOKENS_FOR_HALF_SPEED} tokens per device.",
            f"A recomputed block costs a third more, and an uncompiled model {_UNCOMPILED_SLOWDOWN - 1:.0%} more.",
            f"A node has {format_count(cluster.ranks_per_node, 'device')}, linked at {self.link / 1e9:g} GB/s, and "
            f"{self._network_gbps:g} Gbit/s of network. Transfers reach {_LINK_EFFICIENCY:.0%} of that, and offloading "
            f"{_HOST_BANDWIDTH / 1e9:g} GB/s.",
            f"A message takes {_LATENCY_IN_NODE * 1e6:g} microseconds in a node, and {_LATENCY_BETWEEN_NODES * 1e6:g} "
            "between nodes.",
            f"Computation hides {_OVERLAP:.0%} of the weights and gradients sent for every micro-batch, "
            "and no other traffic.",
            "The optimizer's update on the device, validation, saves and failures take no time.",
        ]

    @property
    def _network_gbps(self) -> float:
        return self.cluster.network_gbps or _ASSUMED_NETWORK_GBPS

    def _compute_seconds(self, backend: Backend, layout: BatchLayout) -> float:
        """Padding costs as much as real sequences."""
        mesh, options, layers = backend.mesh(), backend.run_options, max(self.model.config.num_layers, 1)
        tokens = layout.micro_batch_size * options.seq_len / (mesh.tensor * mesh.context)
        flops = self.flops_per_token * backend.busiest_share(self.model) * tokens * layout.accumulation_steps
        flops *= 1 + len(options.checkpointed_blocks(layers)) / layers / 3
        efficiency = _COMPUTE_EFFICIENCY * tokens / (tokens + _TOKENS_FOR_HALF_SPEED)
        slowdown = 1 if options.compile and backend.benefits_from_compiling else _UNCOMPILED_SLOWDOWN
        return slowdown * flops / (efficiency * self.peak_flops)

    def _transfer_seconds(self, transfer: Transfer, devices: int) -> float:
        if transfer.route == "host":
            return transfer.bytes / _HOST_BANDWIDTH
        per_node, bandwidth, latency = self.cluster.ranks_per_node, self.link, _LATENCY_IN_NODE
        if devices > per_node and per_node % (transfer.ranks * transfer.stride):
            neighbours = min(max(per_node // transfer.stride, 1), transfer.ranks - 1)  # The group's ranks on one node.
            # A ring leaves a node once for all of them. Direct messages leave it unless they are for one of them.
            gain = neighbours if transfer.route == "ring" else (transfer.ranks - 1) / (transfer.ranks - neighbours)
            bandwidth = min(bandwidth, gain * self._network_gbps * 1e9 / 8 / per_node)
            latency += (_LATENCY_BETWEEN_NODES - latency) / gain
        return transfer.bytes / (_LINK_EFFICIENCY * bandwidth) + transfer.messages * latency
