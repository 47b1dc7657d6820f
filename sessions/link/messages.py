"""What passes between a runner and whoever watches it. It is plain data, which crosses a socket as lines of JSON."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import IO, Any, cast, get_args

from pydantic import TypeAdapter

from engine.core.errors import Message
from engine.core.events import Event, GroupsUpdated, HeldOutUpdated, Progress
from engine.core.records import Metrics, Question, Rollout
from sessions.diagnoses.findings import Finding
from sessions.store.revisions import Edit
from sessions.store.session import Status


@dataclass(frozen=True)
class Pause:
    """Hold at the next token or micro-batch, and save the last whole step."""


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class Step:
    """Run to the end of one step, then pause."""


@dataclass(frozen=True)
class Checkpoint:
    pass


@dataclass(frozen=True)
class Evaluate:
    """Evaluate the last whole step now, unless that has been done."""


@dataclass(frozen=True)
class Stop:
    reason: str = "quit"


@dataclass(frozen=True)
class Left:
    """Someone who was watching has gone. If they did not mean to, `train.on_disconnect` says what follows."""

    was_cut_off: bool = False


Command = Pause | Resume | Step | Checkpoint | Evaluate | Stop | Edit | Question | Left
# Each of these makes the one before it worthless.
Transient = Progress | GroupsUpdated | HeldOutUpdated


@dataclass(frozen=True)
class StatusChanged(Event):
    status: Status


@dataclass(frozen=True)
class StepFinished(Event):
    metrics: Metrics
    peak_memory_bytes: int


@dataclass(frozen=True)
class Evaluated(Event):
    figures: Metrics


@dataclass(frozen=True)
class EditAnswered(Event):
    accepted: bool
    text: str


@dataclass(frozen=True)
class Diagnosed(Event):
    step: int
    finding: Finding


@dataclass(frozen=True)
class Answered(Event):
    """The policy's answer as it is now and as it began, or else why there is none."""

    question: Question
    rollouts: list[Rollout]
    error: str = ""


class Mailbox:
    """Holds events until they are collected. It never makes the sender wait, and never grows without bound."""

    _MOST_EVENTS = 10_000

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: deque[Event] = deque(maxlen=self._MOST_EVENTS)
        self._latest: dict[type[Event], Event] = {}

    def put(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Transient):
                self._latest[type(event)] = event
            else:
                self._events.append(event)

    def collect(self) -> list[Event]:
        with self._lock:
            events = [*self._events, *self._latest.values()]
            self._events.clear()
            self._latest.clear()
        return events


@dataclass(frozen=True)
class Greeting(Event):
    """A runner's first words. Nothing is sent to one that holds another session."""

    folder: str


@dataclass(frozen=True)
class Ended(Event):
    """Its last words. Without them, its process died."""

    error: str = ""
    is_bad_input: bool = False


def encode(message: Command | Event) -> bytes:
    """Text that can be translated goes with its key and values."""
    fields = asdict(cast(Any, message))
    fields["messages"] = {name: [each.key, each.values] for name, each in fields.items() if isinstance(each, Message)}
    return json.dumps([type(message).__name__, fields], default=str).encode() + b"\n"


def read_messages(stream: IO[bytes]) -> Iterator[Command | Event]:
    """Until the other side has gone. What another version of Tiller sends and this one lacks is passed over."""
    with suppress(OSError):
        for line in stream:
            try:
                name, fields = json.loads(line)
                message = _adapter(name).validate_python(fields)
                texts = {field: Message(key, **values) for field, (key, values) in fields.get("messages", {}).items()}
            except (ValueError, KeyError, TypeError):
                continue
            yield replace(message, **texts)


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter({kind.__name__: kind for kind in (*get_args(Command), *Event.__subclasses__())}[name])
