"""The mean of several models' weights, computed one tensor at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from llmtrain.checkpoint import load
from llmtrain.config.validation import differences
from llmtrain.errors import InputError
from llmtrain.export.writer import cast, write_folder
from llmtrain.inference.pretrained import Pretrained
from llmtrain.models.weights.published import PublishedFormat, to_published
from llmtrain.storage.tensor_files import LazyTensor
from llmtrain.system.console import format_count
from llmtrain.tokenizers import Tokenizer

Model = tuple[Pretrained, Tokenizer | None]


def last_checkpoints(run: str, count: int) -> list[str]:
    """The folders of a run's newest checkpoints, the oldest first."""
    if len(found := load.checkpoints_in(Path(run).expanduser())[0]) < count:
        raise InputError(
            f"{run} has {format_count(len(found), 'checkpoint')}, fewer than --last {count}. "
            "Name a run's folder, and lower --last. checkpoint.keep says how many a run keeps."
        )
    return [str(checkpoint.folder) for checkpoint in reversed(found[:count])]


def write_average(models: Sequence[Model], out: Path, dtype: torch.dtype) -> Path:
    """The last model supplies all but the weights, such as the chat template."""
    last, tokenizer = models[-1]
    for model in models[:-1]:
        _refuse_mismatch(model, models[-1])

    def mean(name: str) -> torch.Tensor:
        total = torch.zeros(last.weights.tensors[name].shape, dtype=torch.float64)
        for pretrained, _ in models:
            total += pretrained.weights.tensors[name].read()
        return total.div_(len(models))

    tensors = {
        name: cast(name, LazyTensor(tensor.shape, torch.float64, partial(mean, name)), dtype)
        for name, tensor in last.weights.tensors.items()
    }
    weights = replace(last.weights, tensors=tensors, published=None, unmerged=None)
    if (published := to_published(weights, None)).config is None:  # A lone file could not hold the tokenizer.
        published = PublishedFormat().write(weights)
    return write_folder(out, published, last, tokenizer)


def _refuse_mismatch(one: Model, other: Model) -> None:
    names = f"{one[0].name} and {other[0].name}"
    architectures = [{"model": model.weights.config.architecture()} for model, _ in (one, other)]
    for key, (first, second) in differences(*architectures).items():
        raise InputError(
            f"{names} have different architectures: {key} is {first} and {second}. Average checkpoints of one model."
        )
    vocabularies = [tokenizer.fingerprint if tokenizer else None for _, tokenizer in (one, other)]
    if vocabularies[0] != vocabularies[1]:
        remedy = "If only one has a tokenizer, name it with --tokenizer." if None in vocabularies else ""
        raise InputError(f"{names} have different tokenizers, so their embeddings cannot be averaged. {remedy}".strip())
