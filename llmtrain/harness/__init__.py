"""Benchmarks through EleutherAI's `lm-eval`. It builds the prompts and computes the metrics; we run the model."""

from importlib.util import find_spec

from llmtrain.errors import missing_extra


def check_installed(user: str) -> None:
    if not find_spec("lm_eval"):
        raise missing_extra(user, "eval", "lm-eval")
