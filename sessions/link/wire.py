"""Commands and events as lines of JSON, for a runner in another process. Nothing is pickled."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from typing import IO, Any, get_args

from pydantic import TypeAdapter

from engine.core.events import Event, Notice, Printed
from sessions.link.messages import (
    Answered,
    Command,
    Diagnosed,
    EditAnswered,
    Evaluated,
    StatusChanged,
    StepFinished,
    Transient,
)


@dataclass(frozen=True)
class Greeting(Event):
    """A runner's first words. Nothing is sent to one that holds another session."""

    folder: str


@dataclass(frozen=True)
class Ended(Event):
    """Its last words. Without them, its process died."""

    error: str = ""
    is_bad_input: bool = False


_EVENTS = (*get_args(Transient), Notice, Printed, StatusChanged, StepFinished, Evaluated, EditAnswered, Diagnosed)
_KINDS: dict[str, type] = {kind.__name__: kind for kind in (*get_args(Command), *_EVENTS, Answered, Greeting, Ended)}


def encode(message: Command | Event) -> bytes:
    fields: Any = message
    return json.dumps([type(message).__name__, asdict(fields)], default=str).encode() + b"\n"


def read_messages(stream: IO[bytes]) -> Iterator[Command | Event]:
    """Until the other side has gone. What another version of Tiller sends and this one lacks is passed over."""
    try:
        for line in stream:
            try:
                name, fields = json.loads(line)
                message = _adapter(name).validate_python(fields)
            except (ValueError, KeyError, TypeError):
                continue
            yield message
    except OSError:
        return


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[name])
