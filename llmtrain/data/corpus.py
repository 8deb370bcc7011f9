"""Opens the sources of the `data` section as training samples and validation samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from llmtrain.config.data import DataConfig
from llmtrain.data.binidx.reader import BinIdx
from llmtrain.data.binidx.sidecar import TOKEN_IDS, Sidecar, ignored_fields
from llmtrain.data.binidx.token_arrays import TokenArray
from llmtrain.data.order import Phase, Share, Split
from llmtrain.data.packing import ExampleStream, split_examples
from llmtrain.data.prepare.cache import TokenCache
from llmtrain.data.prepare.encoders import ExampleEncoder, TextEncoder, TokenIdEncoder
from llmtrain.data.recutting import RecordStream, recut_windows, repack_examples
from llmtrain.data.samples import Samples, Windows, every_token, split
from llmtrain.data.sources.corpus_files import CorpusFiles
from llmtrain.data.sources.paths import SourceFiles
from llmtrain.data.start_tokens import WithStartTokens
from llmtrain.data.stream import READ_AT_START, Shard, TokenStream
from llmtrain.errors import InputError
from llmtrain.system.console import format_count, logger
from llmtrain.tokenizers import Tokenizer

MAX_TOKENS_TO_SCAN = 1 << 31


def _token_cache(config: DataConfig, tokenizer: Tokenizer) -> TokenCache:
    return TokenCache((ExampleEncoder if config.format == "sft" else TextEncoder)(config, tokenizer))


def open_stream(source: SourceFiles, config: DataConfig, tokenizer: Tokenizer | None) -> TokenStream:
    """Open a source's tokens. Text that is not in the token cache yet is tokenised first."""
    stored: Sequence[tuple[BinIdx | TokenArray, Sidecar | None]]
    if source.kind == "binary":
        _check_binary(source, config, tokenizer)
        sidecars = dict(source.sidecars)
        stored = [(shard, sidecars.get(shard.bin_path)) for shard in source.shards]
    elif not source.is_text:
        stored = TokenCache(TokenIdEncoder(config)).shards(source)
    else:
        assert tokenizer is not None
        stored = _token_cache(config, tokenizer).shards(source)
        if config.format == "sft":
            _warn_of_long_examples(source, stored, config)
            return RecordStream(source.name, stored)
    # Only text that llmtrain tokenised gets a start token; pre-tokenised data stays as it is.
    start_ids = tokenizer.start_ids() if tokenizer and config.start_token is True else []
    shards: list[Shard] = []
    end_id = None
    for shard, sidecar in stored:
        if isinstance(shard, TokenArray) or (sidecar and TOKEN_IDS in sidecar.options):
            shards.append(shard)
            end_id = tokenizer.eod_id if tokenizer else None
        elif sidecar and start_ids:
            shards.append(WithStartTokens(shard, start_ids, may_have_them=bool(sidecar.options.get("special_tokens"))))
        else:
            shards.append(shard)
    return TokenStream(source.name, shards, ignored_fields([one for _, one in stored if one]), end_id)


def _warn_of_long_examples(source: SourceFiles, cached: list[tuple[BinIdx, Sidecar]], config: DataConfig) -> None:
    counts = sum((Counter(sidecar.counts) for _, sidecar in cached), Counter())
    if counts["cut"] or counts["no answer"]:
        logger.warning(
            f"Of {format_count(counts['examples'], 'example')} in {source.name}, {counts['cut']:,} were cut to fit "
            f"data.seq_len={config.seq_len}, and {counts['no answer']:,} with no answer in that length were left out."
        )


def _check_binary(source: SourceFiles, config: DataConfig, tokenizer: Tokenizer | None) -> None:
    for record, shard in source.tokenizers.items():
        if tokenizer and not record.agrees_with(tokenizer):
            raise InputError(
                f"{shard} was prepared with the tokenizer {record.name}, and "
                f"{config.tokenizer or 'that of the model'} has other tokens. Prepare the data again with the "
                "right tokenizer, or change data.tokenizer."
            )
    is_flat = any(isinstance(shard, TokenArray) and len(shard) == 1 for shard in source.shards)
    if config.mask_documents and is_flat and not tokenizer:
        raise InputError(
            f"data.mask_documents=true needs to know which token ends a document in {source.name}. Set data.tokenizer."
        )


def split_stream(stream: TokenStream, config: DataConfig, fraction: float | None) -> tuple[Samples, Samples]:
    if isinstance(stream, ExampleStream):
        return split_examples(stream, config.seq_len, fraction, pack=config.pack)
    return split(stream, config.seq_len, fraction)


def evaluation_samples(stream: TokenStream, config: DataConfig) -> Samples:
    """Return samples that cover every token once, for evaluation."""
    if isinstance(stream, ExampleStream):
        return split_stream(stream, config, 0.0)[0]
    return every_token(stream, config.seq_len)


def _split_source(
    source: SourceFiles, config: DataConfig, tokenizer: Tokenizer | None, earlier: Sequence[Phase]
) -> tuple[Samples, Samples, Split | None]:
    """Return the training and the held-out samples, and the split that they keep if it was made at another length."""
    stream = open_stream(source, config, tokenizer)

    @cache
    def stream_at(seq_len: int) -> TokenStream:
        if seq_len == config.seq_len or not (tokenizer and isinstance(stream, RecordStream)):
            return stream
        return RecordStream(source.name, _token_cache(replace(config, seq_len=seq_len), tokenizer).shards(source))

    lengths = (
        share.split.seq_len if share.split else phase.seq_len
        for phase in reversed(earlier)
        for share in phase.shares
        if share.fingerprint.startswith(stream_at(phase.seq_len).fingerprint)  # `Corpus` may have added a number.
    )
    length = next(lengths, config.seq_len)
    training, held_out = split_stream(stream_at(length), replace(config, seq_len=length), config.val_fraction)
    if length == config.seq_len:
        return training, held_out, None
    kept = Split(length, training.stream.fingerprint, len(training), len(held_out))
    if isinstance(stream, RecordStream):
        return *repack_examples(stream, held_out, config.seq_len, pack=config.pack), kept
    assert isinstance(training, Windows) and isinstance(held_out, Windows)
    return *recut_windows(training, held_out, config.seq_len), kept


class Corpus:
    def __init__(
        self, config: DataConfig, files: CorpusFiles, tokenizer: Tokenizer | None, earlier: Sequence[Phase] = ()
    ) -> None:
        """A source that the run has read in one of its `earlier` phases keeps its held-out tokens at any length."""
        self.files = files
        texts = [source for source in files.training + files.validation if source.is_text]
        if tokenizer and len(texts) > 1:
            _token_cache(config, tokenizer).check_uncached_size(texts)
        config = replace(config, val_fraction=0.0) if files.validation else config
        splits = [_split_source(source, config, tokenizer, earlier) for source in files.training]
        explicit = [evaluation_samples(open_stream(source, config, tokenizer), config) for source in files.validation]
        self.training: list[Samples] = [training for training, _, _ in splits]
        self.validation: list[Samples] = explicit or [held_out for _, held_out, _ in splits if len(held_out)]
        self.has_per_source_validation = len(explicit or splits) > 1
        if not explicit and 0 < len(self.validation) < len(splits):
            small = next(training.stream.name for training, held_out, _ in splits if not len(held_out))
            logger.warning(
                f"{small} is too small to hold any of it out, so it has no validation loss. Set data.val_fraction."
            )
        self._streams = [samples.stream for samples in self.training + explicit]

        weights = config.weights or [len(samples) for samples in self.training]
        self.shares = [
            Share(one.stream.name, one.stream.fingerprint, len(one), len(held_out), weight / sum(weights), split=kept)
            for (one, held_out, kept), weight in zip(splits, weights, strict=True)
        ]
        for number, share in enumerate(self.shares):
            if twin := next((other for other in self.shares[:number] if other.identity == share.identity), None):
                # A large source's fingerprint covers only some of its tokens, so two equal ones can be other data.
                is_probed, before = len(self._streams[number]) > READ_AT_START, files.training[:number]
                if is_probed and all(other.files != files.training[number].files for other in before):
                    kept = share.split and replace(share.split, fingerprint=f"{share.split.fingerprint}-{number}")
                    self.shares[number] = replace(share, fingerprint=f"{share.fingerprint}-{number}", split=kept)
                    continue
                raise InputError(
                    f"data.path has the same tokens twice, as {twin.name} and {share.name}. "
                    "Name them once, and use data.weights to see them more often."
                )

    @property
    def ignored_fields(self) -> list[str]:
        return sorted({name for stream in self._streams for name in stream.ignored})

    def check(self, vocab_size: int) -> None:
        for stream in self._streams:
            stream.check(vocab_size)

    def scan_vocab_size(self) -> int:
        """Return the highest id plus 1. Sampling would miss rare ids, so this reads all the data or refuses."""
        tokens = sum(len(stream) for stream in self._streams)
        if tokens > MAX_TOKENS_TO_SCAN:
            raise InputError(
                f"model.vocab_size=0 would need a scan of {tokens:,} tokens, and the limit is "
                f"{MAX_TOKENS_TO_SCAN:,}. Set model.vocab_size or data.tokenizer."
            )
        return max(0, *(stream.highest_id() for stream in self._streams)) + 1
