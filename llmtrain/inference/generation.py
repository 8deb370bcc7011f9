"""Sampling a continuation, one token at a time, from a cache."""

from collections.abc import Iterator, Sequence

import torch

from llmtrain.errors import Failure, InputError
from llmtrain.models.base import LanguageModel
from llmtrain.tokenizers import Tokenizer


@torch.no_grad()
def generate_ids(
    model: LanguageModel,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    limit: int | None = None,
    suppressed: Sequence[int] = (),
) -> Iterator[int]:
    """`count` ids after `prompt`, all below `limit`. Temperature 0 always takes the likeliest."""
    device = next(model.parameters()).device
    generator = torch.Generator(device).manual_seed(seed)
    cache = model.new_cache(len(prompt) + count)
    unseen = torch.tensor([prompt], device=device)
    for _ in range(count):
        logits = model.next_logits(unseen, cache)[:, :limit].float()
        if not logits.isfinite().all():
            raise Failure("The model's logits are not finite. In half precision, try --dtype fp32.")
        logits[:, [token for token in suppressed if token < logits.shape[1]]] = -torch.inf
        if temperature:
            odds = ((logits - logits.max()).double() / temperature).softmax(-1)
            unseen = torch.multinomial(odds, 1, generator=generator)
        else:
            unseen = logits.argmax(-1, keepdim=True)
        yield int(unseen)


def generate_text(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    stop_ids: Sequence[int] = (),
    suppressed: Sequence[int] = (),
) -> Iterator[str]:
    """The continuation of `prompt` in pieces, up to the end of the document or one of `stop_ids`."""
    ids = list(prompt) or [tokenizer.eod_id]
    if max(ids) >= model.config.vocab_size:
        raise InputError(
            f"The prompt has token id {max(ids)}, outside the model's vocabulary of {model.config.vocab_size}. "
            "Name the model's own tokenizer with --tokenizer."
        )
    # A token's spelling depends on those before it, and a character may span several, so decode them together.
    shown = len(tokenizer.decode(ids))
    for token in generate_ids(model, list(ids), count, temperature, seed, tokenizer.vocab_size, suppressed):
        if token == tokenizer.eod_id or token in stop_ids:
            break
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]
