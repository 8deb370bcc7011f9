"""The failures that reach the user as a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """The run cannot go on, for a reason that the message explains: a full disk, too little memory, divergence."""

    status = 1
    is_agreed = False
    """Every rank raises this same failure."""


class InputError(Failure):
    """Bad configuration or input. The message names the key, file or line, and the remedy."""

    status = 2


class Interrupted(Failure):
    """A signal came before there was anything to save."""

    status = 143


class Aborted(Failure):
    """A second Ctrl-C, which does not wait for a save."""

    status = 130

    def __init__(self, message: str = "Interrupted. The same command resumes from the last checkpoint.") -> None:
        super().__init__(message)


def failure_with(status: int, message: str) -> Failure:
    """A failure that another process reported."""
    return {kind.status: kind for kind in (InputError, Interrupted, Aborted)}.get(status, Failure)(message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest of `known`; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
