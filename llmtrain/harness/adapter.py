"""A model as lm-eval sees it. Tokens, truncation and stopping follow lm-eval's `hf` model, run on our export."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from llmtrain.errors import InputError
from llmtrain.harness.requests import Answer, Request
from llmtrain.inference.generation import Sampling
from llmtrain.tokenizers.subword import JsonTokenizer


@dataclass(frozen=True)
class Generation:
    prompts: list[list[int]]
    count: int
    sampling: Sampling
    is_finished: Callable[[list[int]], bool]


@dataclass(frozen=True)
class Window:
    """The most tokens that the model reads at once, and the setting that changes that."""

    tokens: int
    key: str


class Adapter(TemplateLM):
    score: Callable[[Sequence[Request]], list[Answer]]
    generate: Callable[[Generation], list[list[int]]]

    def __init__(self, tokenizer: JsonTokenizer, vocab_size: int, window: Window, stop_ids: Sequence[int] = ()) -> None:
        """Set `score`, and for generation tasks `generate`, before the adapter is used."""
        super().__init__()
        self._tokenizer, self._vocab_size, self._window = tokenizer, vocab_size, window
        named = {role: tokenizer.backend.token_to_id(token) for role, token in tokenizer.named_tokens.items()}
        self._end_id = named.get("eos_token", tokenizer.eod_id)
        self._prefix_id = named.get("bos_token", self._end_id)
        self._prefix, self._start_ids = tokenizer.decode([self._prefix_id]), tokenizer.start_ids()
        self._stop_ids = {self._end_id, *stop_ids}
        self._encode = cache(self._checked_ids)  # Choices share a context, and a run asks the same at each validation.
        self.truncated = 0
        """How many prompts have lost their beginning."""

    @property
    def eot_token_id(self) -> int:
        return self._end_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        adds_start = not string.startswith(self._prefix) if add_special_tokens is None else add_special_tokens
        return (self._start_ids if adds_start else []) + self._encode(string)

    def _checked_ids(self, text: str) -> list[int]:
        ids = list(self._tokenizer.encode_with_special([text])[0])
        if (largest := max([*ids, self._prefix_id])) >= self._vocab_size:
            raise InputError(
                f"A prompt has token id {largest}, outside the model's vocabulary of {self._vocab_size}. "
                "Use the model's own tokenizer."
            )
        return ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[Answer]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Answer]:
        return self.score([self._request(context, continuation) for _, context, continuation in requests])

    def _request(self, context: list[int], continuation: list[int]) -> Request:
        limit = self._window.tokens
        if len(continuation) > limit:
            raise InputError(
                f"A task scores an answer of {len(continuation)} tokens, and the model reads {limit} at once. "
                f"Raise {self._window.key}."
            )
        tokens = (context or [self._prefix_id]) + continuation
        self.truncated += len(tokens) > limit + 1
        return Request(tuple(tokens[-limit - 1 :]), len(continuation))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        by_document = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(ids, self._prefix_id, self._window.tokens, context_len=1)
            by_document.append([self._request(*make_disjoint_window(window)) for window in windows])
        answers = iter(self.score([window for windows in by_document for window in windows]))
        return [sum(answer[0] for answer in islice(answers, len(windows))) for windows in by_document]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_task = defaultdict(list)
        texts: dict[int, str] = {}
        for number, request in enumerate(requests):
            by_task[request.task_name, repr(request.args[1])].append(number)
        for (task, _), numbers in by_task.items():
            prompts = [requests[number].args[0] for number in numbers]
            texts |= dict(zip(numbers, self._continued(task, prompts, requests[numbers[0]].args[1]), strict=True))
        return [texts[number] for number in range(len(requests))]

    def _continued(self, task: str, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        until, count, sampling = generation_settings(task, settings, self._window)
        room = self._window.tokens - count
        ids = [self.tok_encode(prompt) or [self._prefix_id] for prompt in prompts]
        self.truncated += sum(len(prompt) > room for prompt in ids)

        def is_finished(new: list[int]) -> bool:
            text = self._tokenizer.decode(new)
            return new[-1] in self._stop_ids or any(stop in text for stop in until)

        answers = self.generate(Generation([prompt[-room:] for prompt in ids], count, sampling, is_finished))
        return [postprocess_generated_text(text, until, None) for text in self._tokenizer.backend.decode_batch(answers)]


def generation_settings(task: str, given: dict[str, Any], window: Window) -> tuple[list[str], int, Sampling]:
    """Return a task's stop strings, its most new tokens, and its sampling."""
    settings = dict(normalize_gen_kwargs(given))
    until, count = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
    if count >= window.tokens:
        raise InputError(
            f"The task {task} generates up to {count} tokens, and the model reads {window.tokens} at once. "
            f"Raise {window.key}."
        )
    neutral = {"num_beams": 1, "repetition_penalty": 1.0}
    for key, value in settings.items():
        if key not in ("do_sample", "temperature", "top_k", "top_p") and value not in (None, neutral.get(key)):
            raise InputError(
                f"The task {task} sets {key} in its generation_kwargs, which llmtrain's decoding lacks. "
                "Export the model, and run lm-eval on that."
            )
    temperature = float(settings.get("temperature", 1.0)) if settings["do_sample"] else 0.0
    return until, count, Sampling(temperature, max(settings.get("top_k") or 0, 0), settings.get("top_p") or 1.0)
