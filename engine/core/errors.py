"""Failures that are told to the user in a sentence, with no traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Message(str):
    """An English sentence that keeps its template as a `key`, and the `values` in it, so that it can be translated."""

    key: str
    values: dict[str, object]

    def __new__(cls, key: str, /, **values: object) -> "Message":
        message = super().__new__(cls, key.format(**values) if values else key)
        message.key, message.values = key, values
        return message


class TillerError(Exception):
    """Something failed, and the message says what to do about it. It may have several problems, a line each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class InputError(TillerError):
    """A setting, file or argument is wrong."""


class RewardError(TillerError):
    """A reward function could not be loaded, or gave no usable score."""


@contextmanager
def rewards_as_input() -> Iterator[None]:
    """Where no run is under way, a reward that fails is a mistake in what was given."""
    try:
        yield
    except RewardError as error:
        raise InputError(str(error)) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """The system's error for a full disk does not say which file it refused."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and (not error.filename or ".partial" in str(error.filename)):
            error.filename = str(path)
        raise


def nearest(word: str, known: Iterable[str]) -> str:
    """The known name that `word` most resembles."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in NO_ROOM and error.filename:
        return f"The disk is full ({error.strerror}), so {error.filename} could not be written. Free some space."
    return str(error) if isinstance(error, TillerError) else f"{type(error).__name__}: {error}"
