"""Pairs of completions in which the user has said that one should beat the other."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from filelock import FileLock

from engine.core.errors import InputError
from engine.core.records import Group, Rollout
from sessions.store.atomic import write_file
from sessions.store.logs import Row
from sessions.store.session import Session


@dataclass(frozen=True)
class Pinned:
    """A copy of a completion, alone in its group, so that it outlasts a fork from before its step."""

    id: str
    group: Group

    @classmethod
    def of(cls, group: Group, index: int, is_held_out: bool = False) -> "Pinned":
        return cls(group.id_of(index, is_held_out), replace(group, rollouts=[group.rollouts[index]], printed={}))

    @property
    def rollout(self) -> Rollout:
        return self.group.rollouts[0]


@dataclass(frozen=True)
class Pin:
    better: Pinned
    worse: Pinned
    note: str = ""

    @property
    def sides(self) -> tuple[Pinned, Pinned]:
        return self.better, self.worse


def read_pins(session: Session) -> list[Pin]:
    if not session.pins_path.exists():
        return []

    def pinned(stored: Row) -> Pinned:
        return Pinned(stored["id"], Group.from_json(stored["group"]))

    try:
        rows = json.loads(session.pins_path.read_bytes())
        return [Pin(pinned(row["better"]), pinned(row["worse"]), row["note"]) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{session.pins_path} is damaged. Mend or remove it.") from error


def add_pin(session: Session, pin: Pin) -> int:
    """Its number, from 1. It takes the place of an earlier pin of the same two, whichever way round that was."""
    if not session.settings.method.scores_samples:
        raise InputError(f"{session.name} is a run of {session.settings.method.name}, which has no rewards to check.")
    if _content(pin.better) == _content(pin.worse):
        raise InputError("Those two completions are the same text for the same prompt, so neither can beat the other.")

    def is_other(each: Pin) -> bool:
        return any(_content(side) not in map(_content, pin.sides) for side in each.sides)

    return len(_rewrite(session, lambda pins: [*filter(is_other, pins), pin]))


def remove_pin(session: Session, number: int) -> None:
    if not 1 <= number <= (count := len(read_pins(session))):
        raise InputError(f"{session.name} has no pin {number}. It has {count}, and `tiller pins` lists them.")
    _rewrite(session, lambda pins: pins[: number - 1] + pins[number:])


def _content(side: Pinned) -> object:
    return side.group.identity, side.rollout.messages


def _rewrite(session: Session, change: Callable[[list[Pin]], list[Pin]]) -> list[Pin]:
    """With a lock of its own, since a run that is training holds the session's."""

    def stored(side: Pinned) -> dict[str, object]:
        return {"id": side.id, "group": side.group.to_json()}

    with FileLock(session.folder / ".pins.lock"):
        pins = change(read_pins(session))
        rows = [{"better": stored(pin.better), "worse": stored(pin.worse), "note": pin.note} for pin in pins]
        write_file(session.pins_path, json.dumps(rows).encode())
    return pins
