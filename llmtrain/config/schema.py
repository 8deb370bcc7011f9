"""Every key, with its type, default and description. `--help` and docs/configuration.md are made from this."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from llmtrain.config.families import CHAT_TEMPLATES
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.values import (
    BelowOne,
    Count,
    FieldNames,
    OneOrMany,
    Positive,
    PositiveReal,
    Ratio,
    Real,
    Text,
    one_of,
)

Precision = Literal["fp32", "bf16", "fp16"]
Template = Annotated[str, one_of("auto", "tokenizer", *CHAT_TEMPLATES, "plain")]


@dataclass
class RunConfig:
    name: str = ""
    """Names the run's files; by default the experiment's name, else the model's."""
    dir: str = ""
    """Where checkpoints and metrics go; by default `runs/<name>`."""
    job_id: str = ""
    """Part of each checkpoint folder's name; by default the cluster's job id, else 0."""
    seed: Count = 0
    """Seeds the initial weights, the order of the data and dropout."""
    devices: Literal["auto"] | Positive = "auto"
    """Local ranks to start when no launcher did; `auto` is every visible GPU, else one CPU process."""
    hang_minutes: Real = 10.0
    """End a job that makes no progress for this long, or for ten times its last step; 0 never does."""


@dataclass
class DataConfig:
    format: Literal["auto", "binidx", "jsonl", "sft", "hf"] = "auto"
    """How `path` is read; set by `data=`. `jsonl` covers text and Parquet too, and `auto` looks at the files."""
    path: Text | list[Text] | None = None
    """A file, binidx prefix, glob or folder, or a list of them to blend; unset is the embedded corpus."""
    weights: Annotated[list[Real], OneOrMany] | None = None
    """Each source's share of the tokens; unset is in proportion to their sizes."""
    tokenizer: Text | None = None
    """`bytes`, `rwkv_world`, a hub name, a folder or a tokenizer file; unset is that of `init_from` or the data."""
    eod_token: Text | None = None
    """The token that ends a document, for a tokenizer that does not say."""
    split_pattern: Text | None = None
    """For a `.tiktoken` file: the regular expression that splits a text before merging, or the name of a known one."""
    start_token: Literal["auto"] | bool = "auto"
    """Put the tokenizer's start token before each document; `auto` does if `init_from` was trained with it."""
    seq_len: Positive = 128
    """Tokens that one sample predicts."""
    seed: Count | None = None
    """Seeds the order of samples; unset is `run.seed`, but never the order that `init_from` was trained in."""
    text_field: Text | None = None
    """The JSON field that holds the text; unset finds `text` or `content`."""
    encoding: Text | None = None
    """Encoding of text files that have no byte order mark; unset is UTF-8."""
    text_split: Literal["none", "paragraphs", "lines"] = "none"
    """What makes a document in a plain text file: all of it, the lines between blank ones, or each line."""
    dtype: Text | None = None
    """The integer type of a flat `.bin` file of token ids, such as `uint16`."""
    skip_bad: bool = False
    """Leave out broken records, and report them."""
    special_tokens: bool = False
    """A special token that a text spells out becomes that token, instead of staying text."""
    subset: Text | None = None
    """`hf`: the dataset's configuration."""
    split: Text = "train"
    """`hf`: the split to train on."""
    val_split: Text | None = None
    """`hf`: a split to validate on; with it, nothing is held out of the training data."""
    revisions: dict[str, Text] = field(default_factory=dict)
    """The revision of each hub dataset, by its name. A run pins those that are missing when it starts."""
    workers: Count = 0
    """Processes that tokenise; 0 is one a core."""
    tokenize_limit_gb: Real = 5.0
    """With several ranks, refuse to tokenise more text than this while they wait; 0 is no limit."""
    cache_dir: Text | None = None
    """Where tokenised text is kept; unset is `$XDG_CACHE_HOME/llmtrain` or `~/.cache/llmtrain`."""
    mask_documents: bool = False
    """Tokens see only their own document or example; on for `data=sft`."""
    template: Template = "auto"
    """`sft`: the chat template. `auto` is the one that the family requires, else the tokenizer's, else a built-in."""
    template_date: Text | None = None
    """`sft`: the date, as 2025-01-31, for a chat template that prints one; unset is the day that the run started."""
    fields: FieldNames = field(default_factory=dict)
    """`sft`: your own names for the fields of a record, as in `data.fields.prompt=Frage`."""
    ignore_fields: Annotated[list[Text], OneOrMany] = field(default_factory=list)
    """`sft`: fields to leave out, which would otherwise be read or refused."""
    loss_mask: bool = True
    """`sft`: the loss falls only on the answers; false trains on every token."""
    pack: bool = True
    """`sft`: examples share rows; false gives each its own."""
    val_path: Text | list[Text] | None = None
    """Validation data, given like `path`; with it, nothing is held out of the training data."""
    val_fraction: BelowOne | None = None
    """Share of each source to hold out; 0 is none, and unset is 1% but at most 4,194,304 tokens or 1,000 examples."""

    @property
    def needs_segments(self) -> bool:
        return self.mask_documents and (self.pack or self.format != "sft")


@dataclass
class TrainConfig:
    steps: Positive | None = None
    """End after this many steps. The first limit reached ends the run; with none set, it is 200 steps."""
    tokens: Positive | None = None
    """End after this many tokens."""
    epochs: PositiveReal | None = None
    """End after this many passes over the data."""
    stop_at: Positive | None = None
    """Save a resumable checkpoint at this step and exit; the schedule is unchanged."""
    max_minutes: PositiveReal | None = None
    """Save and exit 143 in time for this limit on the wall clock, counted from the command's start."""
    skip_batches: list[tuple[Positive, Positive]] = field(default_factory=list)
    """Batches that are never trained on, as `[[first,last]]`; a batch's number is its step, if none was skipped."""
    global_batch_size: Positive = 16
    """Sequences a step, over all devices."""
    micro_batch_size: Positive | None = None
    """The most sequences in one forward pass; unset picks a size that fits the device."""
    precision: Literal["auto", Precision] = "auto"
    """Precision of the arithmetic; master weights are always fp32. `auto` takes the fastest on the device."""
    compile: Literal["auto"] | bool = "auto"
    """Use `torch.compile`; `auto` does when the run is long enough to earn the wait back."""
    tf32: Literal["auto"] | bool = "auto"
    """On a GPU, make fp32 products in TF32; `auto` does unless `precision` is fp32."""
    gradient_checkpointing: Count | bool = False
    """Recompute blocks in the backward pass, to save memory: `true` all, a number n every n-th."""
    grad_clip: Real = 1.0
    """Largest gradient norm; 0 does not clip."""
    deterministic: bool = False
    """Use only deterministic kernels, which a bit-for-bit resume on CUDA needs."""
    memory_check: bool = True
    """Refuse a run whose estimated memory does not fit."""


@dataclass
class EvalConfig:
    every: Count = 100
    """Steps between validations, with one more at the end; 0 never validates."""
    max_tokens: Count = 262_144
    """The most tokens in one validation; 0 takes all."""
    seq_len: Positive | None = None
    """The default window of `llmtrain eval` for this model; unset is `data.seq_len`, or its base's if longer."""


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "muon"] = "adamw"
    """The kind of optimizer; set by `optimizer=`."""
    lr: Real | None = None
    """Peak learning rate; unset is 0.4 / width (at most 0.003), a tenth of that with `init_from`, 3e-4 with LoRA."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """Decay of Adam's first and second moments."""
    eps: PositiveReal = 1e-8
    """Adam's epsilon."""
    weight_decay: Real = 0.1
    """Decoupled weight decay; biases and norm weights get none."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum; `betas` and `eps` apply to what it leaves to AdamW."""


@dataclass
class SchedulerConfig:
    name: Literal[
        "cosine",
        "linear",
        "polynomial",
        "cosine_with_restarts",
        "constant",
        "constant_with_warmup",
        "inverse_sqrt",
        "exponential",
        "wsd",
    ] = "cosine"
    """The shape of the schedule; set by `scheduler=`."""
    warmup_steps: Count | None = None
    """Steps of linear warm-up; where not 0 it wins over the ratio. With neither set, 5% of the run."""
    warmup_ratio: Ratio | None = None
    """Warm-up as a share of the run."""
    warmup_start_lr: Real = 0.0
    """The rate at the first step of the warm-up."""
    decay_steps: Count = 0
    """The step at which the rate reaches `min_lr` (`wsd`: the final decay's length); where not 0 it wins."""
    decay_ratio: Ratio = 1.0
    """The same, as a share of the run. With both 0, `wsd` does not decay, and the others do to the end."""
    min_lr: Real = 0.0
    """The rate at the end of the decay and after it."""
    power: PositiveReal = 1.0
    """The exponent of `polynomial`."""
    cycles: Positive = 1
    """The number of cosines in `cosine_with_restarts`."""


@dataclass
class ZeroConfig:
    stage: Literal[0, 1, 2, 3] | None = None
    """DeepSpeed's ZeRO stage; set by `zero=`. Unset is plain PyTorch."""
    offload_optimizer: bool = False
    """Keep the master weights and optimizer state in host memory, and update them there."""
    offload_parameters: bool = False
    """Keep the parameters in host memory too; needs stage 3."""
    deepspeed: dict[str, Any] = field(default_factory=dict)
    """Further DeepSpeed settings, nested as in its JSON config; one that contradicts ours is an error."""


@dataclass
class LoraConfig:
    rank: Count = 0
    """Rank of the adapters; 0 is no LoRA."""
    alpha: PositiveReal | None = None
    """Scale of the adapters, over the rank; unset is twice the rank."""
    dropout: BelowOne = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[list[Text], OneOrMany] = field(default_factory=list)
    """The layers that get adapters, by a part of their name such as `q_proj`; empty is all but the head."""
    also_train: Annotated[list[Text], OneOrMany] = field(default_factory=list)
    """What trains beside the adapters: `biases`, `norms`, `embeddings`, `head`, or a part of a name."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    def shape(self) -> dict[str, Any]:
        """The keys that cannot change once there are adapters, spelt so that equal settings compare equal."""
        if not self.rank:
            return {"rank": 0}
        names = {key: sorted({part.strip(".") for part in getattr(self, key)}) for key in ("targets", "also_train")}
        return {"rank": self.rank, "alpha": self.effective_alpha} | names


@dataclass
class CheckpointConfig:
    every: Count = 0
    """Steps between saves; 0 does not save by steps."""
    every_minutes: Real = 30.0
    """Minutes between saves, of which only the newest two stay; 0 does not save by time."""
    keep: Count | None = None
    """How many of the newest model folders stay; unset or 0 keeps all."""
    keep_optimizer: Count = 5
    """How many of the newest sets of `.opt` files stay; the newest always does."""
    milestones: Annotated[list[Positive], OneOrMany] = field(default_factory=list)
    """Steps that are saved and always keep both their model and their optimizer."""
    final_optimizer: bool = False
    """Save the optimizer at the last step too, so that the run can be extended from there."""
    background: Literal["auto"] | bool = "auto"
    """Write from a copy in host memory while training goes on; `auto` does where that memory is free."""
    resume: Text = "auto"
    """`auto` goes on from the newest checkpoint, `never` moves the old run aside, a path starts from there."""
    new_data: bool = False
    """Let a resume go on with other sources or weights."""


@dataclass
class DivergenceConfig:
    rollback: bool = True
    """After a divergence, go back and skip the batches concerned; off in a sweep."""
    max_rollbacks: Count = 5
    """A divergence after this many ends the run."""
    patience: Positive = 10
    """Steps that a symptom must last to be a divergence; the skip reaches as far again on each side."""
    spike: Real = 0.5
    """The run has diverged if its loss on a fixed batch stays this much higher than it was; 0 ignores spikes."""


@dataclass
class LogConfig:
    every: Positive = 1
    """Steps between lines of `metrics.jsonl`; the last step is always logged."""
    tensorboard: bool = False
    """Also log to `tensorboard/` in `run.dir`."""
    profile: Annotated[list[Positive], OneOrMany] = field(default_factory=list)
    """Steps of which a `torch.profiler` trace is written, to `profiles/` in `run.dir`."""


@dataclass
class WandbConfig:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Whether to log to Weights & Biases."""
    project: Text = "llmtrain"
    """The wandb project."""
    entity: Text | None = None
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
    lora: LoraConfig = field(default_factory=LoraConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    divergence: DivergenceConfig = field(default_factory=DivergenceConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def order_seed(self) -> int:
        return self.run.seed if self.data.seed is None else self.data.seed


def listed(paths: str | list[str] | None) -> list[str]:
    """`data.path` or `data.val_path` as a list of sources."""
    return [paths] if isinstance(paths, str) else paths or []
