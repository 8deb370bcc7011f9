"""Adding tokens to the vocabulary of weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmtrain.models import build_model
from llmtrain.models.weights.base import Weights
from llmtrain.storage.tensor_files import LazyTensor


def with_vocabulary(weights: Weights, vocab_size: int, rows_of: Callable[[str], Tensor]) -> Weights:
    """Replace each tensor that has a row for every token by `rows_of(name)`, when it is read."""
    config, tensors = weights.config.with_vocab_size(vocab_size), dict(weights.tensors)
    other_size = build_model(weights.config.with_vocab_size(vocab_size + 1)).specs
    for name, spec in build_model(config).specs.items():
        if spec.shape != other_size[name].shape:
            tensors[name] = LazyTensor(spec.shape, tensors[name].dtype, partial(rows_of, name))
    return replace(weights, config=config, tensors=tensors, published=None)


def padded(table: Tensor, rows: int, offset: Tensor | float = 0.0) -> Tensor:
    """Each new row is the mean of the old ones, plus `offset`. Without that, its logit is never the highest."""
    row = (table.float().mean(0) + offset).to(table.dtype)
    return torch.cat([table, row.expand(rows - len(table), *row.shape)])


def grown(weights: Weights, vocab_size: int, first_id: int, pieces: Sequence[Sequence[int]]) -> Weights:
    """Start each token from `first_id` on at the mean of its `pieces`. Some may take the rows of a padded table."""

    def rows_of(name: str) -> Tensor:
        table = padded(weights.tensors[name].read().float(), vocab_size)
        for token, ids in enumerate(pieces, first_id):
            table[token] = table[list(ids)].mean(0)
        return table

    return with_vocabulary(weights, vocab_size, rows_of)
