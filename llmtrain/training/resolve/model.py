"""What is trained: the architecture, the tokenizer and where the first weights come from."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from llmtrain.checkpoint.load import read_architecture, read_tokenizer
from llmtrain.config.compose import Job
from llmtrain.config.families import family_named
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.schema import Config, DataConfig
from llmtrain.data.binidx.sidecar import TokenizerRecord
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.errors import InputError
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models import build_model
from llmtrain.models.base import LanguageModel
from llmtrain.models.lora import Adapters, add_adapters
from llmtrain.models.options import RunOptions
from llmtrain.run_dir.state import RunState
from llmtrain.system.log import logger
from llmtrain.tokenizers import Tokenizer, load_tokenizer
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.base_model import BaseModel, adopted_architecture
from llmtrain.training.resolve.text_format import resolve_text_format
from llmtrain.training.resume.changes import differences, refusal
from llmtrain.training.resume.history import CheckpointInfo
from llmtrain.training.seeds import derived_seed

# A larger vocabulary was meant for a real tokenizer, and training it on bytes would be an expensive slip.
_LARGEST_VOCABULARY_FOR_BYTES = 1024


class ModelSpec(NamedTuple):
    config: Config
    """With its architecture, template, precision and rate settled."""
    model: LanguageModel
    """On the meta device."""
    adapters: Adapters | None
    open_corpus: Callable[[], Corpus]
    """Its first call may tokenise."""


@dataclass(frozen=True)
class ModelResolver:
    """On a resume, the checkpoint stands in for `model.init_from`, which only a LoRA still needs."""

    job: Job
    saved: CheckpointInfo | None
    init_from: BaseModel | None
    """Without it, the job's own architecture and tokenizer stand in for those of `model.init_from`."""

    @staticmethod
    def of_new_run(job: Job) -> "ModelResolver":
        return ModelResolver(job, None, BaseModel(job.config, None, RunState(), verify=False))

    @property
    def base(self) -> Pretrained | None:
        return self.init_from.pretrained if self.init_from and not self.saved else None

    def draft(self, files: CorpusFiles, tokenizer: Tokenizer | None, device: torch.device) -> ModelSpec:
        config = self._with_seed_and_window(replace(self.job.config, data=self._text_format(tokenizer)))
        if files.is_prepared_with_special_tokens:  # So that text is given to this model as its data was.
            config = replace(config, data=replace(config.data, special_tokens=True))
        open_corpus = cache(partial(Corpus, config.data, files, tokenizer))
        config = replace(config, model=self._architecture(tokenizer, files, open_corpus))
        config = auto.with_precision_and_lr(config, self.saved.state if self.saved else None, device)
        model = build_model(config.model)
        model.check_run(RunOptions.of(config, device))
        return ModelSpec(config, model, add_adapters(model, config.lora) if config.lora.rank else None, open_corpus)

    def _with_seed_and_window(self, config: Config) -> Config:
        """Resolve `data.seed` and `eval.seq_len`, which follow the base."""
        seed, window = config.run.seed, config.data.seq_len
        if self.saved:
            seed, window = self.saved.state.config["data"]["seed"], self.saved.state.config["eval"]["seq_len"]
        elif self.base:
            defaults = self.base.defaults
            window = max(window, (defaults or InferenceDefaults.of_published(None)).eval_seq_len)
            # The order that the base was trained in must not come again. A bare `.pth` does not say whose it is.
            if defaults or self.base.weights.path.is_file():
                seed = derived_seed(seed, defaults.seed if defaults else self.base.weights.quick_fingerprint())
        data = replace(config.data, seed=seed if config.data.seed is None else config.data.seed)
        return replace(config, data=data, eval=replace(config.eval, seq_len=config.eval.seq_len or window))

    def _text_format(self, tokenizer: Tokenizer | None) -> DataConfig:
        config, base, saved = self.job.config, None, None
        family = config.model
        if self.saved:
            family, saved = read_architecture(self.saved.checkpoint), self.saved.state.config
        elif self.base:
            family, base = self.base.weights.config, self.base.defaults or InferenceDefaults.of_published(tokenizer)
            if config.data.tokenizer and tokenizer and self._brings_another_template(tokenizer):
                base = replace(base, template="auto")
        return resolve_text_format(config.data, tokenizer, family_named(family.family), base, saved)

    def _brings_another_template(self, tokenizer: Tokenizer) -> bool:
        own = None
        with suppress(InputError):
            own = self.base.tokenizer() if self.base else None
        return bool(tokenizer.chat_templates) and tokenizer.chat_templates != (own.chat_templates if own else None)

    def tokenizer(self, files: CorpusFiles) -> Tokenizer | None:
        config, data, has_text, prepared = self.job.config, self.job.config.data, files.has_text, files.prepared_with()
        if data.split_pattern and not data.tokenizer:
            raise InputError("data.split_pattern belongs to a .tiktoken file. Name that with data.tokenizer.")
        if data.tokenizer:
            tokenizer: Tokenizer | None = load_tokenizer(data.tokenizer, data.eod_token, data.split_pattern)
        elif self.saved:
            tokenizer = read_tokenizer(self.saved.checkpoint, data.eod_token)
        elif self.base:
            tokenizer = self.base.tokenizer(data.eod_token) or _tokenizer_of(prepared)
        elif prepared:
            tokenizer = _tokenizer_of(prepared)
        elif has_text and (data.path is None or config.model.vocab_size <= _LARGEST_VOCABULARY_FOR_BYTES):
            tokenizer = load_tokenizer("bytes", data.eod_token)
        else:
            tokenizer = None

        if self.saved and self.saved.state.tokenizer != (tokenizer.fingerprint if tokenizer else None):
            if tokenizer and self.saved.state.tokenizer == tokenizer.fingerprint_without_added_tokens:
                raise InputError(
                    f"An earlier version of llmtrain started this run, and did not read the added tokens of "
                    f"{data.tokenizer}. They would change its ids. To resume with the ids that it has trained on, set "
                    f"data.tokenizer={self.saved.checkpoint.folder}, or leave data.tokenizer out."
                )
            old = self.saved.state.config["data"]["tokenizer"] or "the one in the checkpoint"
            raise refusal(
                {"data.tokenizer": (old, f"{data.tokenizer or 'it'} with other tokens or data.eod_token")}, config
            )
        if tokenizer is None and has_text:
            owner = (
                f"{config.model.init_from} brings none" if config.model.init_from else "none is guessed for this model"
            )
            raise InputError(
                f"Reading text needs a tokenizer, and {owner}. Set data.tokenizer to bytes, rwkv_world, a hub name, "
                "a folder or a tokenizer file."
            )
        with suppress(InputError):  # The base's own tokenizer is not needed, so it need not load.
            own = self.base.tokenizer() if self.base and data.tokenizer else None
            if own and tokenizer and own.token_strings() != tokenizer.token_strings():
                logger.warning(
                    f"data.tokenizer={data.tokenizer} has other tokens than that of {config.model.init_from}."
                )
        return tokenizer

    def _architecture(
        self, tokenizer: Tokenizer | None, files: CorpusFiles, open_corpus: Callable[[], Corpus]
    ) -> ModelConfig:
        """Complete, with a vocabulary: no parameter will have size zero."""
        wanted = self.job.config.model
        existing = read_architecture(self.saved.checkpoint) if self.saved else self.base and self.base.weights.config
        if existing and wanted.init_from:
            return adopted_architecture(existing, wanted, self.job.typed_keys)
        # With the tokenizer unchanged, a vocabulary that is left open is the one that the run has.
        vocab_size = wanted.vocab_size or (existing.vocab_size if existing else tokenizer and tokenizer.vocab_size)
        if not vocab_size:
            vocab_size = prepared.vocab_size if (prepared := files.prepared_with()) else open_corpus().scan_vocab_size()
        model = build_model(replace(wanted, vocab_size=vocab_size)).config
        if existing and (changes := differences({"model": existing.architecture()}, {"model": model.architecture()})):
            raise refusal(changes, self.job.config)
        return model


def _tokenizer_of(prepared: TokenizerRecord | None) -> Tokenizer | None:
    """The one that prepared data names, so that the checkpoints can read and write text."""
    if prepared is None:
        return None
    with suppress(InputError):
        if prepared.agrees_with(tokenizer := load_tokenizer(prepared.name, prepared.eod_token, prepared.split_pattern)):
            return tokenizer
    logger.warning(
        f"The data's tokenizer, {prepared.name}, is gone or has changed, so the checkpoints will have none. "
        "data.tokenizer says where it is now."
    )
    return None
