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
    """Yield `count` token ids that follow `prompt`, all below `limit`. Temperature 0 is greedy decoding."""
    device = next(model.parameters()).device
    generator = torch.Generator(device).manual_seed(seed)
    cache = model.new_cache(len(prompt) + count)
    new_ids = torch.tensor([prompt], device=device)
    for _ in range(count):
        logits = model.next_logits(new_ids, cache)[:, :limit].float()
        if not logits.isfinite().all():
            raise Failure("The model's logits are not finite. In half precision, try --dtype fp32.")
        logits[:, [token for token in suppressed if token < logits.shape[1]]] = -torch.inf
        if temperature:
            probabilities = ((logits - logits.max()).double() / temperature).softmax(-1)
            new_ids = torch.multinomial(probabilities, 1, generator=generator)
        else:
            new_ids = logits.argmax(-1, keepdim=True)
        yield int(new_ids)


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
    """Yield the continuation of `prompt` in pieces, up to the end of the document or one of `stop_ids`."""
    ids = list(prompt) or [tokenizer.eod_id]
    if max(ids) >= model.config.vocab_size:
        raise InputError(
            f"The prompt has token id {max(ids)}, outside the model's vocabulary of {model.config.vocab_size}. "
            "Name the model's own tokenizer with --tokenizer."
        )
    # A token's text depends on those before it, and a character may span several tokens, so decode them together.
    shown = len(tokenizer.decode(ids))
    for token in generate_ids(model, list(ids), count, temperature, seed, tokenizer.vocab_size, suppressed):
        if token == tokenizer.eod_id or token in stop_ids:
            break
        ids.append(token)
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]
