"""The failures that reach the user as a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """The run cannot continue, for a reason that the message explains: a full disk, too little memory, divergence."""

    status = 1
    is_on_all_ranks = False
    """Whether every rank raises this same failure."""


class InputError(Failure):
    """Bad configuration or input. The message names the key, file or line, and the remedy."""

    status = 2


class Interrupted(Failure):
    """A signal came before there was anything to save."""

    status = 143


class Aborted(Failure):
    """A second Ctrl-C stopped the run without waiting for a save."""

    status = 130

    def __init__(self, message: str = "Interrupted. The same command resumes from the last checkpoint.") -> None:
        super().__init__(message)


def failure_from_status(status: int, message: str) -> Failure:
    """Rebuild a failure from the exit status and message that another process reported."""
    return {kind.status: kind for kind in (InputError, Interrupted, Aborted)}.get(status, Failure)(message)


def missing_extra(user: str, extra: str, package: str) -> InputError:
    return InputError(
        f"{user} needs the extra `{extra}`, and {package} is not installed. In llmtrain's folder, run scripts/setup "
        f"or pip install '.[{extra}]'. For a wheel or a git URL, install it again with [{extra}] after the name."
    )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest of `known`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
