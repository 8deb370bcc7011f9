"""`eval.tasks`: log-likelihood benchmarks during a run. Rank 0 runs lm-eval, and all ranks score its requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmtrain.config.schema import Config
from llmtrain.config.validation import to_plain
from llmtrain.distributed.mesh import Axis
from llmtrain.distributed.world import World
from llmtrain.engine.base import Engine
from llmtrain.errors import InputError
from llmtrain.export.tokenizer import ExportedTokenizer
from llmtrain.harness import check_installed
from llmtrain.harness.requests import Answer, Request, RequestBatch, as_answers, new_totals, request_batches
from llmtrain.inference.defaults import InferenceDefaults
from llmtrain.monitor.metrics import TASK_PREFIX
from llmtrain.system.console import format_count, logger
from llmtrain.tokenizers import Tokenizer
from llmtrain.training.recovery.watchdog import Watchdog

if TYPE_CHECKING:
    from llmtrain.harness.adapter import Adapter
    from llmtrain.harness.tasks import Tasks

_ANY_ANSWER = -1.0, False


@dataclass(frozen=True)
class Benchmarks:
    requests: list[Request]
    """They are the same at every validation."""
    harness: "tuple[Tasks, Adapter] | None"
    """Only rank 0 has it, so only that rank needs the datasets."""

    @staticmethod
    def load(config: Config, tokenizer: Tokenizer | None, world: World) -> "Benchmarks":
        """Collective. Run the tasks once on made-up answers, which finds their requests and any error in them."""
        requests: dict[Request, None] = {}

        def record(asked: Sequence[Request]) -> list[Answer]:
            requests.update(dict.fromkeys(asked))
            return [_ANY_ANSWER] * len(asked)

        harness = None
        with world.fail_together():
            if world.is_rank0:
                tasks, adapter = harness = _load_harness(config, tokenizer)
                adapter.score = record
                tasks.run(adapter, with_errors=False)
                if adapter.truncated:
                    prompts = format_count(adapter.truncated, "prompt")
                    logger.warning(f"eval.tasks has {prompts} longer than data.seq_len, whose beginning is cut off.")
        return Benchmarks(world.run_on_rank0(lambda: list(requests)), harness)

    def check_padding(self, config: Config, limit: float) -> None:
        """A pipeline pads its micro-batches to one length, which beyond `limit` would change the scores."""
        if config.parallel.pipeline > 1 and any(len(request.tokens) - 1 > limit for request in self.requests):
            raise InputError(
                f"eval.tasks has prompts of over {limit} tokens, where this model's RoPE follows the length, and "
                "parallel.pipeline would pad them. Remove that task, and score a checkpoint with `llmtrain eval`."
            )


class Scorer:
    def __init__(
        self,
        benchmarks: Benchmarks,
        engine: Engine,
        world: World,
        data_parallel: Axis,
        tokens: int,
        padding_limit: float,
    ) -> None:
        """`tokens` is the size of a training micro-batch, so the memory suffices."""
        self._benchmarks, self._engine, self._world = benchmarks, engine, world
        batches = request_batches(benchmarks.requests, tokens, padding_limit=padding_limit)
        batches += [RequestBatch([], [])] * (-len(batches) % data_parallel.size)
        self._batches = batches[data_parallel.rank :: data_parallel.size]

    def metrics(self, watchdog: Watchdog) -> dict[str, float]:
        """Collective. Return the scores under their keys in the metrics file."""
        totals = new_totals(self._benchmarks.requests)
        scores = self._engine.score(batch.tensors() for batch in watchdog.tracking(self._batches))
        for batch, of_batch in zip(self._batches, scores, strict=True):
            batch.add_up(of_batch, totals)
        answers = as_answers(self._world.all_reduce(totals.to(self._world.device)))
        with watchdog.allowing_slow_work():
            return self._world.run_on_rank0(lambda: self._metrics_from(answers))

    def _metrics_from(self, answers: list[Answer]) -> dict[str, float]:
        assert self._benchmarks.harness
        tasks, adapter = self._benchmarks.harness
        known = dict(zip(self._benchmarks.requests, answers, strict=True))
        adapter.score = lambda asked: [known[request] for request in asked]
        try:
            scores = tasks.run(adapter, with_errors=False)
        except Exception as error:  # A perplexity can overflow, for example. That must not end the run.
            logger.warning(f"eval.tasks has no scores at this step. {error}")
            return {}
        return {
            f"{TASK_PREFIX}{task}/{name}": value
            for task, metrics in scores.items()
            for name, value in metrics.items()
            if value is not None
        }


def _load_harness(config: Config, tokenizer: Tokenizer | None) -> "tuple[Tasks, Adapter]":
    if tokenizer is None:
        raise InputError("eval.tasks needs a tokenizer, and this run has none. Name the data's with data.tokenizer.")
    check_installed("eval.tasks")
    from llmtrain.harness.adapter import Adapter, Window
    from llmtrain.harness.tasks import Tasks

    settings = config.eval
    tasks = Tasks(settings.tasks, settings.task_dir, settings.limit, settings.num_fewshot, runs_code=False)
    if tasks.generating:
        raise InputError(
            f"eval.tasks has {next(iter(tasks.generating))}, which generates text, and a run scores only "
            "log-likelihoods. Remove it, and score a checkpoint with `llmtrain eval --tasks`."
        )
    exported = ExportedTokenizer(tokenizer, InferenceDefaults.from_run_config(to_plain(config)), {})
    return tasks, Adapter(exported.as_loaded, config.model.vocab_size, Window(config.data.seq_len, "data.seq_len"))
