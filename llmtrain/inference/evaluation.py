"""A model's loss on all of some data, with every token counted once."""

import math
from dataclasses import dataclass

import torch
from tqdm import tqdm

from llmtrain.data.batches import Collator
from llmtrain.data.samples import Samples
from llmtrain.models.base import LanguageModel
from llmtrain.tokenizers import Tokenizer


@dataclass(frozen=True)
class Scores:
    loss: float
    """Nats a token."""
    perplexity: float
    bits_per_byte: float | None
    tokens: int


@torch.no_grad()
def evaluate(
    model: LanguageModel, samples: Samples, collator: Collator, rows: int, tokenizer: Tokenizer | None
) -> Scores:
    device = next(model.parameters()).device
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for first in tqdm(range(0, len(samples), rows), unit="batch", leave=False, disable=None):
        chosen = [(samples, number) for number in range(first, min(first + rows, len(samples)))]
        batch = collator.batch(chosen, len(chosen)).to(device)
        totals += torch.stack([model.loss(*batch), batch.weights.sum()])
    nats, tokens = totals.tolist()
    loss = nats / tokens if tokens else math.nan
    size = _text_bytes(samples, tokenizer) if tokenizer else 0
    return Scores(
        loss, math.inf if loss > 700 else math.exp(loss), nats / math.log(2) / size if size else None, round(tokens)
    )


def _text_bytes(samples: Samples, tokenizer: Tokenizer) -> int:
    """UTF-8 bytes of the text behind the scored tokens. End tokens cost bits but have no bytes."""
    return sum(len(tokenizer.decode(ids[ids != tokenizer.eod_id].tolist()).encode()) for ids in samples.scored_ids())
