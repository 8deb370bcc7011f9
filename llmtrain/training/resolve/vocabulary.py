"""How the run's tokenizer relates to that of `model.init_from`: it is the same, it extends it, or it is refused."""

import shlex
from contextlib import suppress
from dataclasses import dataclass

from llmtrain.errors import InputError
from llmtrain.inference.pretrained import Pretrained
from llmtrain.system.console import logger
from llmtrain.tokenizers import Tokenizer
from llmtrain.tokenizers.extension import new_token_pieces


@dataclass(frozen=True)
class NewTokens:
    first_id: int
    pieces: list[list[int]]
    """For each new token, the base's ids that spell it."""

    @property
    def end(self) -> int:
        return self.first_id + len(self.pieces)


def new_tokens(base: Pretrained, tokenizer: Tokenizer, name: str) -> NewTokens | None:
    """The tokens that `tokenizer`, which is `data.tokenizer=name`, adds to the base's."""
    own = None
    with suppress(InputError):  # The base's own tokenizer is not needed, so it need not load.
        own = base.tokenizer()
    if own is None:
        return None
    if (pieces := new_token_pieces(own, tokenizer)) is not None:
        return NewTokens(own.vocab_size, pieces) if pieces else None
    # A chat model's tokenizer often gives other names to reserved tokens, and an older one lacks the last few.
    special, names = {*own.special_ids.values(), *tokenizer.special_ids.values()}, tokenizer.token_strings()
    still_there = set(names)  # A special token that has only moved would lose its trained row.
    pairs = enumerate(zip(own.token_strings(), names, strict=False))
    changes = ((n, old, new) for n, (old, new) in pairs if old != new and (n not in special or old in still_there))
    if changed := next(changes, None):
        number, old, new = changed
        source = shlex.quote(str(base.weights.path) if base.checkpoint else base.name)
        extend = f"--extend {source} --vocab-size {own.vocab_size + 4096} --output extended"
        raise InputError(
            f"data.tokenizer={name} does not fit model.init_from={base.name}: id {number} is {new!r} in it, and "
            f"{old!r} to the model. Leave data.tokenizer out to use the model's own. To add tokens for your text, "
            f"run `llmtrain tokenizer YOUR_TEXT {extend}` and set data.tokenizer=extended."
        )
    logger.warning(f"data.tokenizer={name} has other special or added tokens than {base.name} was trained with.")
    added = range(own.vocab_size, tokenizer.vocab_size)
    texts = (tokenizer.decode([number]) for number in added)
    return NewTokens(own.vocab_size, [own.encode(text) or [own.eod_id] for text in texts]) if added else None
