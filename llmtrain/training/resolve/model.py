"""Resolves what is trained: the architecture, the tokenizer, and the settings that follow the base model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from llmtrain.checkpoint.load import read_architecture, read_base_files, read_tokenizer
from llmtrain.config.compose import Job
from llmtrain.config.data import DataConfig
from llmtrain.config.families import family_of
from llmtrain.config.families.base import ModelConfig
from llmtrain.config.families.llama import DecoderConfig
from llmtrain.config.families.rwkv import RwkvConfig
from llmtrain.config.schema import Config, LoraConfig
from llmtrain.data.binidx.sidecar import TokenizerRecord
from llmtrain.data.corpus import Corpus, CorpusFiles
from llmtrain.errors import InputError
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models import build_model
from llmtrain.models.base import LanguageModel
from llmtrain.models.lora import Adapters, add_adapters
from llmtrain.models.options import RunOptions
from llmtrain.models.weights.base import Weights
from llmtrain.models.weights.vocabulary import grown
from llmtrain.run_dir.state import RunState
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer, load_tokenizer
from llmtrain.training.resolve import auto
from llmtrain.training.resolve.base_model import BaseModelLocator, adopted_architecture
from llmtrain.training.resolve.text_format import resolve_text_format
from llmtrain.training.resolve.vocabulary import NewTokens, new_tokens
from llmtrain.training.resume.changes import refuse_other_architecture, resume_error
from llmtrain.training.resume.history import CheckpointInfo
from llmtrain.training.seeds import derived_seed

# A larger vocabulary is meant for a real tokenizer, so falling back to bytes would be an expensive mistake.
_LARGEST_VOCABULARY_FOR_BYTES = 1024


@dataclass(frozen=True)
class ModelSpec:
    model: LanguageModel
    """The model stays on the meta device until an engine allocates it."""
    tokenizer: Tokenizer | None
    adapters: Adapters | None
    flops_per_token: float
    new_tokens: NewTokens | None
    """What the tokenizer adds to that of `model.init_from`, in a job that starts from it."""


@dataclass(frozen=True)
class ModelResolver:
    """On a resume, the architecture and the tokenizer come from the checkpoint instead of `model.init_from`."""

    job: Job
    saved: CheckpointInfo | None
    init_from: BaseModelLocator | None
    """If this is None, `model.init_from` is not opened, and the job's own architecture and tokenizer are used."""

    @staticmethod
    def of_new_run(job: Job) -> "ModelResolver":
        return ModelResolver(job, None, BaseModelLocator(job.config, None, RunState(), verify=False))

    @property
    def base(self) -> Pretrained | None:
        return self.init_from.pretrained if self.init_from and not self.saved else None

    def resolve(
        self, files: CorpusFiles, tokenizer: Tokenizer | None, device: torch.device
    ) -> tuple[Config, ModelSpec, Callable[[], Corpus]]:
        """Return the config so far, the model, and a function that opens the corpus, tokenising it if need be."""
        config = self._with_data_seed_and_eval_length(replace(self.job.config, data=self._text_format(tokenizer)))
        if files.is_prepared_with_special_tokens:  # Inference must then encode text in the same way.
            config = replace(config, data=replace(config.data, special_tokens=True))
        phases = self.saved.state.phases if self.saved else []
        open_corpus = cache(partial(Corpus, config.data, files, tokenizer, phases))
        name = config.data.tokenizer
        added = new_tokens(self.base, tokenizer, name) if self.base and tokenizer and name else None
        architecture = self._architecture(tokenizer, files, open_corpus, added).completed().exportable()
        config = replace(config, model=architecture, lora=self._lora(added))
        config = auto.with_precision_and_lr(config, self.saved.state if self.saved else None, device)
        model = build_model(config.model)
        model.check_run(RunOptions.of(config, device))
        adapters = add_adapters(model, config.lora) if config.lora.rank else None
        spec = ModelSpec(model, tokenizer, adapters, model.flops_per_token(config.data.seq_len), added)
        return config, spec, open_corpus

    def with_new_tokens(self, weights: Weights, spec: ModelSpec) -> Weights:
        """Return the base's weights with a row for each token of the run."""
        added, name = spec.new_tokens, self.job.config.data.tokenizer or "the run's own"
        if self.saved and self.init_from and self.init_from.pretrained and spec.tokenizer:  # It starts over.
            added = new_tokens(self.init_from.pretrained, spec.tokenizer, name)
        if added is None:
            return weights
        logger.info(f"The tokenizer has {len(added.pieces):,} new tokens. Each starts from the mean of its old pieces.")
        return grown(weights, spec.model.config.vocab_size, added.first_id, added.pieces)

    def _lora(self, added: NewTokens | None) -> LoraConfig:
        lora = self.job.config.lora
        if self.saved:
            return replace(lora, train_tokens_from=self.saved.state.config["lora"].get("train_tokens_from"))
        is_unset = lora.rank and lora.train_tokens_from is None
        return replace(lora, train_tokens_from=added.first_id) if added and is_unset else lora

    def _with_data_seed_and_eval_length(self, config: Config) -> Config:
        """Resolve `data.seed` and `eval.seq_len`, whose defaults depend on the base model."""
        seed, eval_length = config.run.seed, config.data.seq_len
        if self.saved:
            seed, eval_length = self.saved.state.config["data"]["seed"], self.saved.state.config["eval"]["seq_len"]
            if config.data.seq_len != self.saved.state.phases[-1].seq_len:
                eval_length = max(eval_length, config.data.seq_len)
        elif self.base:
            defaults = self.base.defaults
            eval_length = max(eval_length, (defaults or InferenceDefaults.for_external_model(None)).eval_seq_len)
            # Never repeat the order that the base was trained in. A bare `.pth` may be one of our exports.
            if defaults or self.base.weights.path.is_file():
                seed = derived_seed(seed, defaults.seed if defaults else self.base.weights.quick_fingerprint())
        data = replace(config.data, seed=seed if config.data.seed is None else config.data.seed)
        return replace(config, data=data, eval=replace(config.eval, seq_len=config.eval.seq_len or eval_length))

    def _text_format(self, tokenizer: Tokenizer | None) -> DataConfig:
        config, base, saved = self.job.config, None, None
        model = config.model
        if self.saved:
            model, saved = read_architecture(self.saved.checkpoint), self.saved.state.config
        elif self.base:
            model, base = (
                self.base.weights.config,
                self.base.defaults or InferenceDefaults.for_external_model(tokenizer),
            )
            if config.data.tokenizer and tokenizer and self._differs_in_template(tokenizer):
                base = replace(base, template="auto")
        return resolve_text_format(config.data, tokenizer, family_of(model), base, saved)

    def _differs_in_template(self, tokenizer: Tokenizer) -> bool:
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
            raise resume_error(
                {"data.tokenizer": (old, f"{data.tokenizer or 'it'} with other tokens or data.eod_token")}, config
            )
        if tokenizer is None and has_text:
            owner = f"{config.model.init_from} has none" if config.model.init_from else "this model has no default one"
            raise InputError(
                f"Reading text needs a tokenizer, and {owner}. Set data.tokenizer to bytes, rwkv_world, a hub name, "
                "a folder or a tokenizer file."
            )
        return tokenizer

    def _architecture(
        self,
        tokenizer: Tokenizer | None,
        files: CorpusFiles,
        open_corpus: Callable[[], Corpus],
        added: NewTokens | None,
    ) -> ModelConfig:
        """Return the architecture with every size filled in, including the vocabulary."""
        wanted = self.job.config.model
        existing = read_architecture(self.saved.checkpoint) if self.saved else self.base and self.base.weights.config
        if isinstance(existing, DecoderConfig) and isinstance(wanted, DecoderConfig):
            existing = existing.before_stretching(wanted, self._trained_length)
        if existing and wanted.init_from:
            if added:
                padded_to = wanted.vocab_size * ("model.vocab_size" in self.job.overridden_keys + self.job.recipe_keys)
                existing = existing.with_vocab_size(max(existing.vocab_size, added.end, padded_to))
            if isinstance(existing, RwkvConfig) and (existing.context_length or 0) < self.job.config.data.seq_len:
                existing = replace(existing, context_length=None)  # It follows `data.seq_len`, unless it is given.
            model = adopted_architecture(existing, wanted, self.job.overridden_keys, self.job.recipe_keys)
            if self.saved:
                refuse_other_architecture(existing, model.completed(), self.job.config)
            return model
        if existing and existing.family == wanted.family:  # Rotary scaling takes its defaults from the earlier context.
            given = {key: value for key, value in vars(wanted).items() if key in wanted.CONTEXT_KEYS}
            extended = existing.with_context(given)
            wanted = replace(wanted, **{key: getattr(extended, key) for key in given})
        # With the tokenizer unchanged, an unset vocabulary size is the one that the run already has.
        vocab_size = wanted.vocab_size or (existing.vocab_size if existing else tokenizer and tokenizer.vocab_size)
        if not vocab_size:
            vocab_size = prepared.vocab_size if (prepared := files.prepared_with()) else open_corpus().scan_vocab_size()
        model = build_model(replace(wanted, vocab_size=vocab_size)).config.exportable()
        if existing:
            refuse_other_architecture(existing, model, self.job.config)
        return model

    def _trained_length(self) -> int:
        """The longest sequences that llmtrain has trained the weights on, or 0."""
        if self.saved:
            return read_base_files(self.saved.checkpoint).seq_len
        assert self.base
        return max(self.base.weights.base_files().seq_len, self.base.defaults.seq_len if self.base.defaults else 0)


def _tokenizer_of(prepared: TokenizerRecord | None) -> Tokenizer | None:
    """Load the tokenizer that the data was prepared with, so that the checkpoints can include it."""
    if prepared is None:
        return None
    with suppress(InputError):
        if prepared.agrees_with(tokenizer := load_tokenizer(prepared.name, prepared.eod_token, prepared.split_pattern)):
            return tokenizer
    logger.warning(
        f"The data's tokenizer, {prepared.name}, is gone or has changed, so the checkpoints will have none. "
        "Set data.tokenizer to where it is now."
    )
    return None
