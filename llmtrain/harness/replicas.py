"""Scoring a saved model, with one copy of it on each local device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from typing import TypeVar

import torch
from tqdm import tqdm

from llmtrain.errors import Failure
from llmtrain.export.config import inherited_stop_ids
from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.harness.adapter import Adapter, Generation, Window
from llmtrain.harness.requests import Answer, Request, RequestBatch, as_answers, by_length, new_totals, request_batches
from llmtrain.harness.tasks import Tasks, TaskScores
from llmtrain.inference.generation import generate_batch
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models.base import LanguageModel
from llmtrain.models.options import RunOptions
from llmtrain.models.weights.base_files import GENERATION, ids_in
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer

Item = TypeVar("Item")

_USUAL_WINDOW = 2048  # lm-eval's, for a model that states no context.
_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 8192}
_CACHED_TOKENS_PER_BATCH = 16384
_LEAST_GENERATION_FILL = 0.5  # A step costs little more for a larger batch, so accept more padding.


def window_of(pretrained: Pretrained, seq_len: int | None) -> Window:
    tokens = seq_len or pretrained.context_length() or max(pretrained.weights.base_files().seq_len, _USUAL_WINDOW)
    return Window(tokens, "--seq-len")


def score_on_tasks(
    pretrained: Pretrained,
    tokenizer: Tokenizer,
    tasks: Tasks,
    dtype: str,
    devices: str | None,
    window: Window,
    batch_size: int | None,
) -> TaskScores:
    """`devices` is a list with commas; by default every GPU, or else the CPU."""
    base, exported = pretrained.weights.base_files(), ExportedTokenizer(tokenizer, pretrained.defaults, {})
    names = devices.split(",") if devices else [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    models = [pretrained.load(dtype, name) for name in names or ["cpu"]]
    models[0].check_run(RunOptions(next(models[0].parameters()).device, window.tokens, False))
    replicas = _Replicas(models, batch_size, ids_in(base.settings(GENERATION).get("suppress_tokens")))
    stop_ids = [*inherited_stop_ids(base, tokenizer), *exported.stop_ids]
    adapter = Adapter(exported.as_loaded, models[0].config.vocab_size, window, stop_ids)
    adapter.score, adapter.generate = replicas.score, replicas.generate
    try:
        scores = tasks.run(adapter, with_errors=True)
    except torch.OutOfMemoryError:
        raise Failure("The GPU is out of memory. Try --dtype bf16, or lower --batch-size or --seq-len.") from None
    if adapter.truncated:
        logger.warning(f"{pretrained.name} reads {window.tokens:,} tokens, so {adapter.truncated:,} prompts were cut.")
    return scores


class _Replicas:
    def __init__(self, models: list[LanguageModel], batch_size: int | None, suppressed: Sequence[int]) -> None:
        self._models, self._batch_size, self._suppressed = models, batch_size, tuple(suppressed)

    def score(self, requests: Sequence[Request]) -> list[Answer]:
        totals = new_totals(requests)

        def run(model: LanguageModel, batch: RequestBatch) -> None:
            device = next(model.parameters()).device
            batch.add_up(model.score(*(tensor.to(device) for tensor in batch.tensors())), totals)

        tokens = _TOKENS_PER_BATCH["cuda" if next(self._models[0].parameters()).is_cuda else "cpu"]
        self._for_each(run, request_batches(requests, tokens, self._batch_size, self._models[0].padding_limit()))
        if totals.isnan().any():
            raise Failure("The model's logits are not finite. In half precision, try --dtype fp32.")
        return as_answers(totals)

    def generate(self, job: Generation) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in job.prompts]
        sampling = replace(job.sampling, suppressed=self._suppressed)

        def run(model: LanguageModel, numbers: list[int]) -> None:
            unfinished, prompts = dict(enumerate(numbers)), [job.prompts[number] for number in numbers]
            for tokens in generate_batch(model, prompts, job.count, sampling, seed=numbers[0]):
                for row in tokens.keys() & unfinished.keys():
                    (answer := answers[unfinished[row]]).append(tokens[row])
                    if job.is_finished(answer):
                        del unfinished[row]
                if not unfinished:
                    break

        def length(number: int) -> int:
            return len(job.prompts[number]) + job.count

        limits = _CACHED_TOKENS_PER_BATCH, self._batch_size, _LEAST_GENERATION_FILL
        self._for_each(run, by_length(list(range(len(answers))), length, *limits))
        return answers

    def _for_each(self, run: Callable[[LanguageModel, Item], None], batches: list[Item]) -> None:
        """Give each batch to the next idle device. Threads suffice, since torch releases the GIL."""
        idle: SimpleQueue[LanguageModel] = SimpleQueue()
        for model in self._models:
            idle.put(model)

        @torch.no_grad()
        def on_idle_device(batch: Item) -> None:
            model = idle.get()
            try:
                run(model, batch)
            finally:
                idle.put(model)

        pool = ThreadPoolExecutor(len(self._models))
        try:
            for _ in tqdm(
                pool.map(on_idle_device, batches), total=len(batches), unit="batch", leave=False, disable=None
            ):
                pass
        finally:
            pool.shutdown(cancel_futures=True)
