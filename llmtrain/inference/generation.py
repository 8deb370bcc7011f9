"""Sampling continuations, one token at a time, from a cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llmtrain.errors import Failure, InputError
from llmtrain.models.base import LanguageModel
from llmtrain.tokenizers import Tokenizer


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """0 is greedy decoding."""
    top_k: int = 0
    top_p: float = 1.0
    suppressed: tuple[int, ...] = ()
    limit: int | None = None
    """Only ids below this are chosen."""

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        logits = logits[:, : self.limit].float()
        if not logits.isfinite().all():
            raise Failure("The model's logits are not finite. In half precision, try --dtype fp32.")
        logits[:, [token for token in self.suppressed if token < logits.shape[1]]] = -torch.inf
        if not self.temperature:
            return logits.argmax(-1)
        probabilities = ((logits - logits.amax(-1, keepdim=True)).double() / self.temperature).softmax(-1)
        if self.top_k or self.top_p < 1:
            top, ids = probabilities.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
            top *= top.cumsum(-1) - top <= self.top_p * top.sum(-1, keepdim=True)
            probabilities = torch.zeros_like(probabilities).scatter_(1, ids, top)
        return torch.multinomial(probabilities, 1, generator=generator)[:, 0]


@torch.no_grad()
def generate_batch(
    model: LanguageModel, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling, seed: int
) -> Iterator[dict[int, int]]:
    """At each step, yield the next token of each prompt that gets one, by its index. Each gets `count` in all.

    Prompts of unequal lengths are padded on the left. If the model cannot ignore padding, it starts with as many
    tokens as the shortest has, and reads the rest of the others a token at a time.
    """
    device, longest = next(model.parameters()).device, max(map(len, prompts))
    generator = torch.Generator(device).manual_seed(seed)
    padding = [longest - len(prompt) for prompt in prompts]
    cache = model.padded_cache(longest + count, torch.tensor(padding, device=device)) if any(padding) else None
    if cache is None:
        cache = model.new_cache(longest + count)
    else:
        prompts = [[0] * missing + list(prompt) for missing, prompt in zip(padding, prompts, strict=True)]
    shortest = min(map(len, prompts))
    new_ids = [list(prompt[:shortest]) for prompt in prompts]
    for at in range(shortest, longest + count):
        chosen = sampling.choose(model.next_logits(torch.tensor(new_ids, device=device), cache), generator).tolist()
        new_ids = [[prompt[at] if at < len(prompt) else chosen[row]] for row, prompt in enumerate(prompts)]
        yield {row: chosen[row] for row, prompt in enumerate(prompts) if 0 <= at - len(prompt) < count}


def generate_ids(
    model: LanguageModel,
    prompt: Sequence[int],
    count: int,
    temperature: float,
    seed: int,
    limit: int | None = None,
    suppressed: Sequence[int] = (),
) -> Iterator[int]:
    """Yield `count` token ids that follow `prompt`, all below `limit`."""
    sampling = Sampling(temperature, suppressed=tuple(suppressed), limit=limit)
    return (tokens[0] for tokens in generate_batch(model, [prompt], count, sampling, seed))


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
