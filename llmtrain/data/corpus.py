"""The `data` section, opened: each source's training samples, and the validation samples."""

from dataclasses import dataclass

from llmtrain.config.schema import DataConfig, listed
from llmtrain.console import counted, warn
from llmtrain.data import embedded
from llmtrain.data.binidx import BinIdx
from llmtrain.data.cache import TokenCache
from llmtrain.data.encoders import ExampleEncoder, TextEncoder
from llmtrain.data.order import Share
from llmtrain.data.packing import ExampleStream, split_examples
from llmtrain.data.paths import SourceFiles, find_source
from llmtrain.data.samples import Samples, every_token, split
from llmtrain.data.stream import TokenStream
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
        training = [find_source(name, config.format, "data.path") for name in listed(config.path)]
        kind = "sft" if config.format == "sft" else "auto"
        validation = [find_source(name, kind, "data.val_path") for name in listed(config.val_path)]
        return CorpusFiles(training or [SourceFiles(embedded.NAME, [], is_text=True)], validation)

    @property
    def has_text(self) -> bool:
        return any(source.is_text for source in self.training + self.validation)


def open_stream(source: SourceFiles, config: DataConfig, tokenizer: Tokenizer | None) -> TokenStream:
    if not source.is_text:
        return TokenStream(source.name, [BinIdx(file) for file in source.files])
    assert tokenizer is not None
    if config.format != "sft":
        return TokenStream(source.name, TokenCache(config.cache_dir, TextEncoder(config, tokenizer)).shards(source))
    cache = TokenCache(config.cache_dir, ExampleEncoder(config, tokenizer))
    shards = cache.shards(source)
    counts = cache.counts(shards)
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
        fraction = 0.0 if files.validation else config.val_fraction
        splits = [split_stream(open_stream(source, config, tokenizer), config, fraction) for source in files.training]
        given = [whole_stream(open_stream(source, config, tokenizer), config) for source in files.validation]
        self.training: list[Samples] = [training for training, _ in splits]
        self.validation: list[Samples] = given or [held_out for _, held_out in splits if len(held_out)]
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
