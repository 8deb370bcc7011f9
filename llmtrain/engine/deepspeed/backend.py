"""What each ZeRO stage needs in memory and in network traffic."""

from llmtrain.data.batches import BatchLayout
from llmtrain.distributed.mesh import Mesh
from llmtrain.distributed.world import World
from llmtrain.engine.base import Backend, Engine, Traffic, Transfer
from llmtrain.engine.deepspeed.engine import Stage0Engine, ZeroEngine
from llmtrain.engine.deepspeed.settings import accumulates_in_fp32, bucket_size, check_settings, reduction_type
from llmtrain.engine.memory import MIB, MemoryEstimate, activation_bytes
from llmtrain.engine.replicated import replicated_memory
from llmtrain.errors import InputError
from llmtrain.models.base import LanguageModel
from llmtrain.optim.optimizer import state_bytes
from llmtrain.system.hardware import DTYPES


class DeepSpeedBackend(Backend):
    @property
    def stage(self) -> int:
        return self.config.zero.stage or 0

    @property
    def description(self) -> str:
        return f"ZeRO stage {self.stage}{', offloaded' * self.config.zero.offload_optimizer}"

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def benefits_from_compiling(self) -> bool:
        return self.stage != 3  # Its hooks break the graph at every layer.

    def mesh(self, rank: int = 0) -> Mesh:
        return Mesh(shard=self.world_size, rank=rank) if self.stage else super().mesh(rank)

    def check_settings(self, layout: BatchLayout) -> None:
        check_settings(self.config, layout, self.device)

    def build_engine(self, model: LanguageModel, layout: BatchLayout, world: World) -> Engine:
        return (ZeroEngine if self.stage else Stage0Engine)(model, self.config, layout, world)

    def library_bytes(self) -> int:
        return super().library_bytes() + (100 * MIB if self.device.type == "cpu" else 0)

    def gradient_traffic(self, model: LanguageModel, layout: BatchLayout) -> Traffic:
        precision, compute = reduction_type(self.config), self.config.train.dtype
        reductions = layout.accumulation_steps if self.stage >= 2 else 1
        size = super().gradient_traffic(model, layout).bytes * DTYPES[precision].itemsize // 4 * reductions
        if precision != "fp32" or compute == "fp32":
            return Traffic(size, precision)
        cheaper = f"zero.deepspeed.communication_data_type={compute}"
        return Traffic(size, precision, f"That is twice the traffic of {cheaper}, whose sum is less exact.")

    def transfers(self, model: LanguageModel, layout: BatchLayout) -> list[Transfer]:
        if not self.stage:
            return super().transfers(model, layout)
        zero, ranks, itemsize = self.config.zero, self.world_size, self.run_options.dtype.itemsize
        steps, blocks = layout.accumulation_steps, model.config.num_layers
        trained = sum(spec.size for spec in model.specs.values() if spec.trains)
        reduced, reductions = self.gradient_traffic(model, layout).bytes, blocks * (steps if self.stage > 1 else 1)
        found = [Transfer.ring("gradients", reduced, reductions, ranks, overlaps=self.stage > 1)]
        gathered = 2 * steps * itemsize * sum(spec.size for spec in model.specs.values())
        if self.stage == 3:
            found.append(Transfer.ring("weights", gathered, 2 * steps * blocks, ranks, overlaps=True))
        else:
            found.append(Transfer.ring("weights", itemsize * trained, 1, ranks))
        if zero.offload_optimizer:  # The gradients of each micro-batch go to the host, whose update reads 16 bytes.
            moved = (steps * itemsize + 16) * trained + gathered * zero.offload_parameters
            found.append(Transfer("offloading", moved / ranks, 0, 1, route="host"))
        return found

    def ranks_to_simulate(self, model: LanguageModel) -> list[int]:
        raise InputError(
            f"--simulate cannot run {self.description}, because DeepSpeed does not work on fake tensors. Leave it out "
            f"for an estimate, or add zero=none parallel.shard={self.world_size}, which shards as stage 3 does."
        )

    def estimate_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        if not self.stage:
            return replicated_memory(self, model, layout).with_overhead(model, self.device)
        step = self._step_memory(model, layout)
        # ZeRO frees and reallocates much of its state at every step.
        return step.with_overhead(model, self.device, fragmentation=step.total_on(self.device) // 16)

    def _step_memory(self, model: LanguageModel, layout: BatchLayout) -> MemoryEstimate:
        zero, stage, itemsize = self.config.zero, self.stage, self.run_options.dtype.itemsize
        sizes = [spec.size for spec in model.specs.values()]
        trained = [spec.size for spec in model.specs.values() if spec.trains]
        shard, in_fp32 = sum(trained) // self.world_size, accumulates_in_fp32(self.config, layout)
        accumulator_itemsize = 4 if in_fp32 else itemsize

        weights = itemsize * sum(sizes) // (self.world_size if stage == 3 else 1)
        gathered_weights = 2 * itemsize * max(sizes) if stage == 3 else 0
        unreduced = itemsize * (sum(trained) if stage == 1 else 2 * max(trained)) + self._buckets(max(trained))
        accumulated = accumulator_itemsize * shard if stage > 1 else 4 * sum(trained) * in_fp32
        optimizer = 4 * shard + state_bytes(model.specs.values(), self.config.optimizer) // self.world_size
        activations = activation_bytes(model, self.run_options, layout.micro_batch_size, itemsize)
        if not zero.offload_optimizer:
            fp32_copy = 4 * shard if stage < 3 and not in_fp32 else 0  # Stages 1 and 2 step on an fp32 copy.
            if stage == 3 and self.config.optimizer.name == "muon":  # It steps an eighth of the parameters at a time.
                fp32_copy = 4 * max(shard // 8, min(max(trained), shard))
            gradients = unreduced + accumulated + fp32_copy
            return MemoryEstimate(weights + gathered_weights, gradients, optimizer, activations)

        gradients, offloaded = unreduced, optimizer + 4 * shard
        if in_fp32 and stage < 3:  # These stages keep their fp32 sum on the device, even when they offload.
            gradients += accumulated
        else:
            offloaded += accumulator_itemsize * shard
        if zero.offload_parameters:
            weights, offloaded = 0, offloaded + weights
        return MemoryEstimate(weights + gathered_weights, gradients, 0, activations, offloaded)

    def _buckets(self, largest_gradient: int) -> int:
        """The bytes of two buckets, plus a copy in the reduction dtype of one bucket or of any larger gradient."""
        itemsize, sent_itemsize = self.run_options.dtype.itemsize, DTYPES[reduction_type(self.config)].itemsize
        bucket = bucket_size(self.config.model)
        converted = sent_itemsize * max(bucket, largest_gradient) if sent_itemsize != itemsize else 0
        return 2 * bucket * (sent_itemsize if self.stage == 3 else itemsize) + converted
