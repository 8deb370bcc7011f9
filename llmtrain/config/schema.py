"""The keys, except `data.*` (data.py) and `model.*` (families/). They generate `--help` and docs/configuration.md."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from llmtrain.config.data import DataConfig
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.values import (
    Announced,
    BelowOne,
    ChangesLoss,
    Count,
    Fixed,
    Free,
    OneOrMany,
    Positive,
    PositiveReal,
    RampEnd,
    Ratio,
    Real,
    Text,
)

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
ScheduleName = Literal[
    "cosine",
    "linear",
    "polynomial",
    "cosine_with_restarts",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "exponential",
    "wsd",
]
"""optim/schedules.py implements these."""


@dataclass
class RunConfig:
    name: Free[str] = ""
    """The name of the run's files; by default the experiment's name, else the model's."""
    dir: Free[str] = ""
    """Where checkpoints and metrics go; by default `runs/<name>`."""
    job_id: Free[str] = ""
    """Part of each checkpoint folder's name; by default the cluster's job id, else 0."""
    seed: Fixed[Count] = 0
    """Seeds the initial weights, the order of the data and dropout."""
    devices: Free[Literal["auto"] | Positive] = "auto"
    """How many local ranks to start when no launcher has; `auto` is every visible GPU, else one CPU process."""
    hang_minutes: Free[Real] = 10.0
    """Abort a job that stalls for this many minutes, or for ten times its last step if longer; 0 turns this off."""


@dataclass
class TrainConfig:
    steps: Announced[Positive | None] = None
    """End after this many steps. The first limit reached ends the run; with none set, it is 200 steps."""
    tokens: Announced[Positive | None] = None
    """End after this many tokens."""
    epochs: Announced[PositiveReal | None] = None
    """End after this many epochs."""
    stop_at: Free[Positive | None] = None
    """Save a resumable checkpoint at this step and exit; the schedule is unchanged."""
    max_minutes: Free[PositiveReal | None] = None
    """Save and exit with status 143 before this many minutes have passed since the command started."""
    skip_batches: Free[list[tuple[Positive, Positive]]] = field(default_factory=list)
    """Ranges of batches to skip, as `[[first,last]]`; batch n is the one that step n reads when none is skipped."""
    global_batch_size: Announced[Positive] = 16
    """Sequences per optimizer step, over all devices."""
    batch_ramp: Announced[list[tuple[Positive, RampEnd]]] = field(default_factory=list)
    """Smaller batches to start with, as `[[size,until],...]`; `until` is in tokens, or is a fraction of the run."""
    micro_batch_size: Free[Positive | None] = None
    """The maximum number of sequences per forward pass on one rank; by default a size that fits the device."""
    precision: Free[Literal["auto", Precision]] = "auto"
    """Precision of the arithmetic; master weights are always fp32. `auto` picks the fastest on the device."""
    compile: Free[Literal["auto"] | bool] = "auto"
    """Use `torch.compile`; `auto` turns it on when the run is long enough to repay the compilation time."""
    tf32: Free[Literal["auto"] | bool] = "auto"
    """On a GPU, use TF32 for fp32 matrix products; `auto` turns it on unless `precision` is fp32."""
    gradient_checkpointing: Free[Count | bool | Literal["selective"]] = False
    """Recompute in the backward pass: `true` all blocks, n every n-th, `selective` all but products and attention."""
    grad_clip: Announced[Real] = 1.0
    """Clip the gradient to this norm; 0 does not clip."""
    z_loss: Announced[Real] = 0.0
    """Weight of the z-loss, which keeps the logits from drifting; 1e-4 is usual. The logged loss leaves it out."""
    deterministic: Free[bool] = False
    """Use only deterministic kernels, which a bit-for-bit resume on CUDA needs."""
    memory_check: Free[bool] = True
    """Refuse a run whose estimated memory does not fit."""

    @property
    def dtype(self) -> str:
        """The precision of activations and gradients. With fp8, only the inputs of matrix products are rounded more."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def ramp_is_in_fractions(self) -> bool:
        return any(until <= 1 for _, until in self.batch_ramp)


@dataclass
class EvalConfig:
    every: Free[Count] = 100
    """Steps between validations, with one more at the end; 0 never validates."""
    max_tokens: Free[Count] = 262_144
    """The maximum number of tokens in one validation; 0 is no limit."""
    seq_len: Free[Positive | None] = None
    """The sequence length that `llmtrain eval` uses; by default `data.seq_len`, or the base model's if longer."""
    tasks: Free[OneOrMany[Text]] = field(default_factory=list)
    """Log-likelihood tasks of lm-eval to score at each validation step, such as `[hellaswag,arc_easy]`."""
    task_dir: Free[Text | None] = None
    """A folder with your own tasks, as lm-eval's YAML files."""
    limit: Free[Positive | None] = None
    """Score only this many examples of each task."""
    num_fewshot: Free[Count | None] = None
    """Solved examples before each question; by default the task's own number."""


@dataclass
class OptimizerConfig:
    name: Fixed[Literal["adamw", "muon"]] = "adamw"
    """The kind of optimizer; set by `optimizer=`."""
    lr: Announced[Real | None] = None
    """Peak learning rate; by default 0.4 / width (at most 0.003), a tenth of it with `init_from`, 3e-4 with LoRA."""
    betas: Announced[tuple[BelowOne, BelowOne]] = (0.9, 0.95)
    """Decay rates of Adam's first and second moments."""
    eps: Announced[PositiveReal] = 1e-8
    """Adam's epsilon."""
    weight_decay: Announced[Real] = 0.1
    """Decoupled weight decay; biases and norm weights get none."""
    embedding_lr_factor: Announced[Real] = 1.0
    """The embedding's learning rate, as a multiple of `lr`."""
    momentum: Announced[BelowOne] = 0.95
    """Muon's Nesterov momentum; `betas` and `eps` apply to the other parameters, which AdamW trains."""


@dataclass
class SchedulerConfig:
    name: Announced[ScheduleName] = "cosine"
    """The shape of the schedule; set by `scheduler=`."""
    warmup_tokens: Announced[Count | None] = None
    """Tokens of linear warm-up. Unless 0, it overrides `warmup_steps` and `warmup_ratio`."""
    warmup_steps: Announced[Count | None] = None
    """Steps of linear warm-up. Unless 0, it overrides `warmup_ratio`. With none set, 5% of the run warms up."""
    warmup_ratio: Announced[Ratio | None] = None
    """The length of the warm-up as a fraction of the run."""
    warmup_start_lr: Announced[Real] = 0.0
    """The learning rate at the first step of the warm-up."""
    decay_tokens: Announced[Count] = 0
    """`decay_steps` in tokens. Unless 0, it overrides `decay_steps` and `decay_ratio`."""
    decay_steps: Announced[Count] = 0
    """The step at which the decay ends (`wsd`: the length of the decay). Unless 0, it overrides `decay_ratio`."""
    decay_ratio: Announced[Ratio] = 1.0
    """`decay_steps` as a fraction of the run. If both are 0, `wsd` does not decay, and the others decay to the end."""
    min_lr: Announced[Real] = 0.0
    """The learning rate at the end of the decay and after it."""
    power: Announced[PositiveReal] = 1.0
    """The exponent of `polynomial`."""
    cycles: Announced[Positive] = 1
    """The number of cycles in `cosine_with_restarts`."""

    @property
    def warmup_lengths(self) -> dict[str, float | None]:
        """The keys that set the length of the warm-up. The first that is neither unset nor 0 applies."""
        return {key: getattr(self, key) for key in ("warmup_tokens", "warmup_steps", "warmup_ratio")}


@dataclass
class ZeroConfig:
    stage: Free[Literal[0, 1, 2, 3] | None] = None
    """DeepSpeed's ZeRO stage; set by `zero=`. Without one, DeepSpeed is not used."""
    offload_optimizer: Free[bool] = False
    """Keep the master weights and optimizer state in host memory, and update them there."""
    offload_parameters: Free[bool] = False
    """Keep the parameters in host memory too; needs stage 3."""
    deepspeed: Free[dict[str, Any]] = field(default_factory=dict)
    """Further DeepSpeed settings, nested as in its JSON config; one that conflicts with llmtrain's is an error."""


@dataclass
class ParallelConfig:
    shard: Free[Positive] = 1
    """Data-parallel ranks that shard the weights, gradients and optimizer state (FSDP). Other ranks are replicas."""
    tensor: Free[Positive] = 1
    """Ranks that split each layer's matrices, with sequence parallelism. It must divide the key and value heads."""
    context: Free[Positive] = 1
    """Ranks that split each sequence. Multiplied by `tensor`, it must divide the heads."""
    pipeline: Free[Positive] = 1
    """Ranks that split the blocks into consecutive stages."""
    virtual_stages: Free[Positive] = 1
    """Stages on each pipeline rank. 1 uses the 1F1B schedule, and more use interleaved 1F1B."""
    expert: Free[Positive] = 1
    """Ranks of `shard` that each run a part of a mixture's experts, instead of gathering them all."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"shard": self.shard, "tensor": self.tensor, "context": self.context, "pipeline": self.pipeline}

    @property
    def devices(self) -> int:
        """The number of ranks that one replica of the model is spread over."""
        return math.prod(self.sizes.values())

    def overrides(self, current: "ParallelConfig | None" = None) -> list[str]:
        """The overrides that give this layout, starting from `current` or the defaults."""
        old = asdict(current or ParallelConfig())
        return [f"parallel.{key}={size}" for key, size in asdict(self).items() if size > 1 or old[key] > 1]


@dataclass
class LoraConfig:
    rank: Fixed[Count] = 0
    """Rank of the adapters; 0 is no LoRA."""
    alpha: Fixed[PositiveReal | None] = None
    """The adapters' output is scaled by alpha / rank; by default alpha is twice the rank."""
    dropout: ChangesLoss[BelowOne] = 0.0
    """Dropout on the adapters' input."""
    targets: Fixed[OneOrMany[Text]] = field(default_factory=list)
    """The layers to adapt, by a part of their name such as `q_proj`; by default every linear layer but the head."""
    also_train: Fixed[OneOrMany[Text]] = field(default_factory=list)
    """Parameters to train as well as the adapters: `biases`, `norms`, `embeddings`, `head`, or a part of a name."""
    train_tokens_from: Fixed[Count | None] = None
    """Also train the embedding's and the head's rows from this id on; by default those that `data.tokenizer` adds."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    def fixed_settings(self) -> dict[str, Any]:
        """The keys that a resume cannot change, normalised so that equivalent settings compare equal."""
        if not self.rank:
            return {"rank": 0}
        names = {key: sorted({part.strip(".") for part in getattr(self, key)}) for key in ("targets", "also_train")}
        given = {} if self.train_tokens_from is None else {"train_tokens_from": self.train_tokens_from}
        return {"rank": self.rank, "alpha": self.effective_alpha} | names | given


@dataclass
class CheckpointConfig:
    every: Free[Count] = 0
    """Steps between saves; 0 turns these saves off."""
    every_minutes: Free[Real] = 30.0
    """Minutes between timed saves; 0 turns them off. Only the newest two timed or interruption saves are kept."""
    keep: Free[Count | None] = None
    """How many of the newest checkpoints to keep, not counting timed saves and milestones; unset or 0 keeps all."""
    keep_optimizer: Free[Count] = 5
    """How many of the newest checkpoints keep their optimizer state (`.opt` files); the newest always does."""
    milestones: Free[OneOrMany[Positive]] = field(default_factory=list)
    """Steps at which to save a checkpoint that is never removed, with its optimizer state."""
    final_optimizer: Free[bool] = False
    """Save the optimizer at the last step too, so that the run can be extended from there."""
    background: Free[Literal["auto"] | bool] = "auto"
    """Save asynchronously, from a copy in host memory; `auto` turns it on if there is room for the copy."""
    shard_gb: Free[Real] = 32.0
    """Weights up to this many GB are saved as one `.pt` file. Larger ones are saved in equal parts by all ranks."""
    resume: Free[Text] = "auto"
    """`auto` resumes from the newest checkpoint, `never` moves the old run aside, and a path starts from there."""
    new_data: Free[bool] = False
    """Allow a resume to continue on other data sources or blend weights, or with another context length."""


@dataclass
class DivergenceConfig:
    rollback: Free[bool] = True
    """After a divergence, roll back to a checkpoint and skip the batches concerned; off in a sweep."""
    max_rollbacks: Free[Count] = 5
    """After this many rollbacks, the next divergence ends the run."""
    patience: Free[Positive] = 10
    """How many high-loss or non-finite steps suggest a divergence. A rollback skips as many more on either side."""
    spike: Free[Real] = 0.5
    """The run has diverged if its loss on a fixed batch stays this many nats above its best; 0 ignores spikes."""


@dataclass
class LogConfig:
    every: Free[Positive] = 1
    """Steps between lines of `metrics.jsonl`; the last step is always logged."""
    tensorboard: Free[bool] = False
    """Also log to `tensorboard/` in `run.dir`."""
    profile: Free[OneOrMany[Positive]] = field(default_factory=list)
    """Steps to profile. Their `torch.profiler` traces go to `profiles/` in `run.dir`."""


@dataclass
class WandbConfig:
    mode: Free[Literal["disabled", "offline", "online"]] = "disabled"
    """Whether to log to Weights & Biases."""
    project: Free[Text] = "llmtrain"
    """The wandb project."""
    entity: Free[Text | None] = None
    """The wandb user or team."""


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=DecoderConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    zero: ZeroConfig = field(default_factory=ZeroConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    divergence: DivergenceConfig = field(default_factory=DivergenceConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def order_seed(self) -> int:
        return self.run.seed if self.data.seed is None else self.data.seed
