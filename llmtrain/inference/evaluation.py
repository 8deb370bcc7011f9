"""A model's loss on a whole dataset, with every token counted once."""

import math
from dataclasses import dataclass, replace

import torch
from tqdm import tqdm

from llmtrain.config.data import DataConfig
from llmtrain.data.batches import Collator
from llmtrain.data.readers.chunks import first_record
from llmtrain.data.readers.documents import is_example
from llmtrain.data.samples import Samples
from llmtrain.data.sources.paths import SourceFiles
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions
from llmtrain.tokenizers import Tokenizer

_TOKENS_PER_BATCH = 4096


@dataclass(frozen=True)
class Scores:
    loss: float
    """In nats per token."""
    perplexity: float
    bits_per_byte: float | None
    tokens: int

    def as_json(self) -> dict[str, float | None]:
        return {key: value if value is None or math.isfinite(value) else None for key, value in vars(self).items()}

    def as_cells(self) -> tuple[str, ...]:
        bits = "unknown without a tokenizer" if self.bits_per_byte is None else f"{self.bits_per_byte:.4f}"
        return f"{self.tokens:,}", f"{self.loss:.4f}", f"{self.perplexity:,.2f}", bits


def data_config(
    pretrained: Pretrained, given: DataConfig, tokenizer: Tokenizer | None, source: SourceFiles, may_be_examples: bool
) -> DataConfig:
    """Return `given` with the text format that the model was trained on, and detect fine-tuning examples."""
    config = (pretrained.defaults or InferenceDefaults.for_external_model(tokenizer)).applied_to(given)
    sft = replace(config, format="sft", pack=False)
    if tokenizer and (config.format == "sft" or (may_be_examples and is_example(first_record(source.files[0], sft)))):
        return replace(sft, template=pretrained.template(tokenizer))
    return config


@torch.no_grad()
def evaluate(
    model: LanguageModel, samples: Samples, data: DataConfig, batch_size: int | None, tokenizer: Tokenizer | None
) -> Scores:
    device = next(model.parameters()).device
    model.check_run(RunOptions(device, data.seq_len, data.needs_segments))
    collator = Collator(data.seq_len, model.config.vocab_size, masked=False, pads=False)
    batch_size = batch_size or max(_TOKENS_PER_BATCH // data.seq_len, 1)
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for first in tqdm(range(0, len(samples), batch_size), unit="batch", leave=False, disable=None):
        chosen = [(samples, number) for number in range(first, min(first + batch_size, len(samples)))]
        batch = collator.batch(chosen, len(chosen)).to(device)
        totals += torch.stack([model.loss(*batch), batch.weights.sum()])
    nats, tokens = totals.tolist()
    loss = nats / tokens if tokens else math.nan
    perplexity = math.inf if loss > 700 else math.exp(loss)
    size = 0
    if tokenizer:  # End tokens cost bits but have no bytes.
        texts = (tokenizer.decode(ids[ids != tokenizer.eod_id].tolist()) for ids in samples.scored_ids())
        size = sum(len(text.encode()) for text in texts)
    return Scores(loss, perplexity, nats / math.log(2) / size if size else None, round(tokens))
