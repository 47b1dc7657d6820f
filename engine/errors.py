"""Failures that are told to the user in a sentence, with no traceback."""

import difflib
from collections.abc import Iterable


class TillerError(Exception):
    """Something failed, and the message says what to do about it."""


class InputError(TillerError):
    """A setting, file or argument is wrong."""


class RewardError(TillerError):
    """A reward function could not be loaded, or gave no usable score."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name that `word` most resembles."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, TillerError) else f"{type(error).__name__}: {error}"
