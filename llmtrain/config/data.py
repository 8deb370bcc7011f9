"""The keys of the `data` section."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from llmtrain.config.families import CHAT_TEMPLATES
from llmtrain.config.values import (
    BelowOne,
    ChangesLoss,
    Count,
    FieldNames,
    Fixed,
    Free,
    OneOrMany,
    Positive,
    Real,
    SelectsData,
    Text,
    one_of,
)

Template = Annotated[str, one_of("auto", "tokenizer", *CHAT_TEMPLATES, "plain")]


@dataclass
class DataConfig:
    format: SelectsData[Literal["auto", "binidx", "jsonl", "sft", "hf"]] = "auto"
    """How `path` is read; set by `data=`. `jsonl` covers text and Parquet too, and `auto` looks at the files."""
    path: SelectsData[Text | list[Text] | None] = None
    """A file, binidx prefix, glob, folder or hub dataset, or a list to blend; by default the embedded corpus."""
    weights: SelectsData[OneOrMany[Real] | None] = None
    """Each source's share of the tokens; by default in proportion to their sizes."""
    tokenizer: SelectsData[Text | None] = None
    """`bytes`, `rwkv_world`, a hub name, a folder or a file; by default the tokenizer of `init_from` or the data."""
    eod_token: SelectsData[Text | None] = None
    """The end-of-document token, if the tokenizer does not define one."""
    split_pattern: SelectsData[Text | None] = None
    """For a `.tiktoken` file: the pre-tokenisation regular expression, or a name such as `cl100k_base`."""
    start_token: SelectsData[Literal["auto"] | bool] = "auto"
    """Put the start (BOS) token before each document; `auto` turns this on if `init_from` was trained with it."""
    seq_len: SelectsData[Positive] = 128
    """The sequence length, in tokens."""
    seed: Fixed[Count | None] = None
    """Seeds the order of samples; by default `run.seed`, altered so as not to repeat the order of `init_from`."""
    text_field: SelectsData[Text | None] = None
    """The JSON field that holds the text; by default `text` or `content`."""
    encoding: SelectsData[Text | None] = None
    """Encoding of text files that have no byte order mark; by default UTF-8."""
    text_split: SelectsData[Literal["none", "paragraphs", "lines"]] = "none"
    """How to split a plain text file into documents: not at all, at blank lines, or at every line."""
    dtype: SelectsData[Text | None] = None
    """The integer type of a flat `.bin` file of token ids, such as `uint16`."""
    skip_bad: SelectsData[bool] = False
    """Skip broken records, and report them."""
    special_tokens: SelectsData[bool] = False
    """Encode a special token that occurs in a text as that token, instead of as plain text."""
    subset: SelectsData[Text | None] = None
    """`hf`: the dataset's configuration."""
    split: SelectsData[Text] = "train"
    """`hf`: the split to train on."""
    val_split: SelectsData[Text | None] = None
    """`hf`: a split to validate on; with it, nothing is held out of the training data."""
    revisions: SelectsData[dict[str, Text]] = field(default_factory=dict)
    """Maps each hub dataset's name to a revision. A run pins any other dataset to its newest commit at the start."""
    workers: Free[Count] = 0
    """The number of processes that tokenise; 0 starts up to one per core."""
    tokenize_limit_gb: Free[Real] = 5.0
    """With several ranks, refuse to tokenise more GB of text than this at start-up; 0 is no limit."""
    cache_dir: Free[Text | None] = None
    """Where tokenised text is kept; by default `$XDG_CACHE_HOME/llmtrain` or `~/.cache/llmtrain`."""
    mask_documents: ChangesLoss[bool] = False
    """Tokens attend only to their own document or example; on for `data=sft`."""
    template: SelectsData[Template] = "auto"
    """`sft`: the chat template. `auto` is the one that the family requires, else the tokenizer's, else a built-in."""
    template_date: SelectsData[Text | None] = None
    """`sft`: the date, as 2025-01-31, for a chat template that prints one; by default the day that the run started."""
    fields: SelectsData[FieldNames] = field(default_factory=dict)
    """`sft`: your own names for the fields of a record, as in `data.fields.prompt=Frage`."""
    ignore_fields: SelectsData[OneOrMany[Text]] = field(default_factory=list)
    """`sft`: fields to leave out, which would otherwise be read or refused."""
    loss_mask: ChangesLoss[bool] = True
    """`sft`: compute the loss only on the answers; false trains on every token."""
    pack: ChangesLoss[bool] = True
    """`sft`: pack several examples into a sequence; false puts one example in each sequence."""
    val_path: SelectsData[Text | list[Text] | None] = None
    """Validation data, given like `path`; with it, nothing is held out of the training data."""
    val_fraction: SelectsData[BelowOne | None] = None
    """Fraction of each source held out for validation; by default 1%, up to 4,194,304 tokens or 1,000 examples."""

    @property
    def needs_segments(self) -> bool:
        return self.mask_documents and (self.pack or self.format != "sft")


def listed(paths: str | list[str] | None) -> list[str]:
    """`data.path` or `data.val_path` as a list of sources."""
    return [paths] if isinstance(paths, str) else paths or []
