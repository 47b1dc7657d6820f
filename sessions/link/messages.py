"""What passes between a runner and whoever watches it. All of it is plain data."""

import threading
from collections import deque
from dataclasses import dataclass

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
