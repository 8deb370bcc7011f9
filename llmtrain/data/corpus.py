"""The `data` section, opened: each source's training samples, and the validation samples."""

from collections import Counter
from dataclasses import dataclass, replace

from llmtrain.config.schema import DataConfig, listed
from llmtrain.console import counted, warn
from llmtrain.data import embedded
from llmtrain.data.converting.cache import TokenCache
from llmtrain.data.converting.encoders import TextEncoder
from llmtrain.data.converting.examples import ExampleEncoder
from llmtrain.data.order import Share
from llmtrain.data.packing import ExampleStream, split_examples
from llmtrain.data.paths import SourceFiles, find_source, looks_like_a_dataset
from llmtrain.data.samples import Samples, every_token, split
from llmtrain.data.sidecar import TokenizerRecord
from llmtrain.data.stream import READ_AT_START, TokenStream
from llmtrain.data.tokenizers import Tokenizer
from llmtrain.errors import InputError

MOST_TOKENS_TO_SCAN = 1 << 31


@dataclass(frozen=True)
class CorpusFiles:
    """The files that the config names. Finding them is quick; opening them may mean tokenising."""

    training: list[SourceFiles]
    validation: list[SourceFiles]

    @staticmethod
    def find(config: DataConfig) -> "CorpusFiles":
        def sources(paths: str | list[str] | None, key: str, split: str) -> list[SourceFiles]:
            return [find_source(name, config.format, key, config.subset, split) for name in listed(paths)]

        def of_any_kind(name: str) -> SourceFiles:
            is_alike = config.format == "sft" or (config.format == "hf" and looks_like_a_dataset(name))
            return find_source(name, config.format if is_alike else "auto", "data.val_path", config.subset)

        training = sources(config.path, "data.path", config.split)
        if config.val_split:
            validation = sources(config.val_path or config.path, "data.val_path", config.val_split)
            if validation == training:
                raise InputError(f"data.val_split={config.val_split} gives the training files. Name a dataset's split.")
        else:
            validation = list(map(of_any_kind, listed(config.val_path)))
        return CorpusFiles(training or [SourceFiles(embedded.NAME, [], is_text=True)], validation)

    @property
    def has_text(self) -> bool:
        return any(source.is_text for source in self.training + self.validation)

    @property
    def is_prepared_with_special_tokens(self) -> bool:
        return all(
            source.sidecars and all(one.options.get("special_tokens") for _, one in source.sidecars)
            for source in self.training
        ) and bool(self.training)

    def prepared_with(self) -> TokenizerRecord | None:
        """The one tokenizer that the sidecars name."""
        found = [item for source in self.training + self.validation for item in source.tokenizers.items()]
        for record, shard in found:
            if record.tokens_checksum != found[0][0].tokens_checksum:
                raise InputError(
                    f"{shard} was prepared with the tokenizer {record.name}, and {found[0][1]} with "
                    f"{found[0][0].name}, which has other tokens. Prepare one of them again."
                )
        return found[0][0] if found else None


def _token_cache(config: DataConfig, tokenizer: Tokenizer) -> TokenCache:
    return TokenCache((ExampleEncoder if config.format == "sft" else TextEncoder)(config, tokenizer))


def open_stream(source: SourceFiles, config: DataConfig, tokenizer: Tokenizer | None) -> TokenStream:
    if not source.is_text:
        for record, shard in source.tokenizers.items():
            if tokenizer and not record.agrees_with(tokenizer):
                raise InputError(
                    f"{shard} was prepared with the tokenizer {record.name}, and "
                    f"{config.tokenizer or 'that of the model'} has other tokens. Prepare the data again with the "
                    "right one, or change data.tokenizer."
                )
        return TokenStream(source.name, source.shards)
    assert tokenizer is not None
    cached = _token_cache(config, tokenizer).shards(source)
    shards = [shard for shard, _ in cached]
    if config.format != "sft":
        return TokenStream(source.name, shards)
    counts = sum((Counter(sidecar.counts) for _, sidecar in cached), Counter())
    if counts["cut"] or counts["no answer"]:
        warn(
            f"Of {counted(counts['examples'], 'example')} in {source.name}, {counts['cut']:,} were cut to fit "
            f"data.seq_len={config.seq_len}, and {counts['no answer']:,} with no answer in that length were left out."
        )
    return ExampleStream(source.name, shards)


def split_stream(stream: TokenStream, config: DataConfig, fraction: float | None) -> tuple[Samples, Samples]:
    if isinstance(stream, ExampleStream):
        return split_examples(stream, config.seq_len, fraction, pack=config.pack)
    return split(stream, config.seq_len, fraction)


def whole_stream(stream: TokenStream, config: DataConfig) -> Samples:
    """For evaluation: every token once."""
    return (
        split_stream(stream, config, 0.0)[0]
        if isinstance(stream, ExampleStream)
        else every_token(stream, config.seq_len)
    )


class Corpus:
    def __init__(self, config: DataConfig, files: CorpusFiles, tokenizer: Tokenizer | None) -> None:
        self.files = files
        texts = [source for source in files.training + files.validation if source.is_text]
        if tokenizer and len(texts) > 1:
            _token_cache(config, tokenizer).refuse_too_much(texts)
        fraction = 0.0 if files.validation else config.val_fraction
        splits = [split_stream(open_stream(source, config, tokenizer), config, fraction) for source in files.training]
        given = [whole_stream(open_stream(source, config, tokenizer), config) for source in files.validation]
        self.training: list[Samples] = [training for training, _ in splits]
        self.validation: list[Samples] = given or [held_out for _, held_out in splits if len(held_out)]
        self.is_validated_by_source = len(given or splits) > 1
        if not given and 0 < len(self.validation) < len(splits):
            small = next(training.stream.name for training, held_out in splits if not len(held_out))
            warn(f"{small} is too small to hold any of it out, so it has no validation loss. Set data.val_fraction.")
        self._streams = [samples.stream for samples in self.training + given]

        weights = config.weights or [len(samples) for samples in self.training]
        self.shares = [
            Share(
                training.stream.name, training.stream.fingerprint, len(training), len(held_out), weight / sum(weights)
            )
            for (training, held_out), weight in zip(splits, weights, strict=True)
        ]
        for number, share in enumerate(self.shares):
            if twin := next((other for other in self.shares[:number] if other.identity == share.identity), None):
                # A large source is only probed, so other files that look the same may well differ.
                is_probed, earlier = len(self._streams[number]) > READ_AT_START, files.training[:number]
                if is_probed and all(other.files != files.training[number].files for other in earlier):
                    self.shares[number] = replace(share, fingerprint=f"{share.fingerprint}-{number}")
                    continue
                raise InputError(
                    f"data.path has the same tokens twice, as {twin.name} and {share.name}. "
                    "Name them once, and use data.weights to see them more often."
                )

    def check(self, vocab_size: int) -> None:
        for stream in self._streams:
            stream.check(vocab_size)

    def scan_vocab_size(self) -> int:
        """One more than the highest id. A sample of the data would miss rare ids, so this reads all or refuses."""
        tokens = sum(len(stream) for stream in self._streams)
        if tokens > MOST_TOKENS_TO_SCAN:
            raise InputError(
                f"model.vocab_size=0 would need a scan of {tokens:,} tokens, and the limit is "
                f"{MOST_TOKENS_TO_SCAN:,}. Set model.vocab_size or data.tokenizer."
            )
        return max(0, *(stream.highest_id() for stream in self._streams)) + 1
