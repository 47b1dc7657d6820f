"""Finds stored rollouts. It reads the log as a stream, so its memory does not grow with the run."""

import heapq
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import regex

from engine.errors import InputError
from engine.objectives.advantages import is_tied
from engine.records import Group, Rollout, as_turns
from engine.trainer import Control
from sessions.session import Session

SORT_KEYS: dict[str, Callable[[Group, Rollout], float | None]] = {
    "step": lambda group, _: group.step,
    "reward": lambda _, rollout: rollout.reward,
    "advantage": lambda _, rollout: rollout.advantage,
    "length": lambda _, rollout: len(rollout.token_ids),
}
_SECONDS_FOR_A_MATCH = 2.0
# What JSON writes as it is, in any case.
_PLAIN_RUN = re.compile(r"[ !#-\[\]-~]+")


@dataclass(frozen=True)
class Query:
    """`text` ignores case. It and `pattern` are looked for in the completion, the prompt and the answer."""

    text: str = ""
    pattern: str = ""
    steps: tuple[int | None, int | None] = (None, None)
    bucket: str | None = None
    rewards: tuple[float | None, float | None] = (None, None)
    cut: bool | None = None
    tied: bool | None = None
    # The step and group of one whose prompt to follow.
    same_prompt: tuple[int, int] | None = None
    # A key of `SORT_KEYS`, after `-` for the highest first.
    sort: str = "step"

    def __post_init__(self) -> None:
        if self.sort.removeprefix("-") not in SORT_KEYS:
            raise InputError(f"sort: give one of {', '.join(SORT_KEYS)}, after - for the highest first.")
        try:
            regex.compile(self.pattern)
        except regex.error as error:
            raise InputError(f"'{self.pattern}' is not a regular expression: {error}.") from error


@dataclass(frozen=True)
class Hit:
    group: Group
    index: int

    @property
    def rollout(self) -> Rollout:
        return self.group.rollouts[self.index]


def search(session: Session, query: Query, control: Control, limit: int | None = None) -> Iterator[Hit]:
    """In order of step, hits come as they are found. Any other order has to read the whole log first."""
    found = _matches(session, query, control)
    if query.sort == "step":
        return (hit for hit, _ in islice(found, limit))
    key, sign = SORT_KEYS[query.sort.removeprefix("-")], -1 if query.sort.startswith("-") else 1
    values = ((key(hit.group, hit.rollout), offset, hit.index) for hit, offset in found)
    places = ((np.inf if value is None else sign * value, offset, index) for value, offset, index in values)
    ordered = np.fromiter(places if limit is None else heapq.nsmallest(limit, places), "f8,i8,i4")
    ordered.sort()
    return (Hit(Group.from_json(next(session.rollouts.rows(int(offset)))), int(index)) for _, offset, index in ordered)


def has_tied(group: Group) -> bool:
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    return len(rewards) > 1 and is_tied(rewards)


def _matches(session: Session, query: Query, control: Control) -> Iterator[tuple[Hit, int]]:
    """With the offset of each one's group in the log."""
    followed = _group_at(session, *query.same_prompt) if query.same_prompt else None
    wanted, pattern, (low, high) = query.text.lower(), regex.compile(query.pattern), query.rewards
    clues = [query.text, *_literals(query.pattern), query.bucket or "", *(_asked(followed)[-1:] if followed else [])]
    clue = max((run for text in clues for run in _PLAIN_RUN.findall(text)), key=len, default="")

    def mentions(text: str) -> tuple[bool, bool]:
        try:
            return wanted in text.lower(), not query.pattern or bool(pattern.search(text, timeout=_SECONDS_FOR_A_MATCH))
        except TimeoutError:
            raise InputError(f"'{query.pattern}' takes too long to match. Simplify it.") from None

    for row, offset in session.rollouts.between(*query.steps, containing=clue, poll=control.poll):
        group = Group.from_json(row)
        if query.bucket not in (None, group.bucket) or (query.tied is not None and query.tied != has_tied(group)):
            continue
        if followed and _identity(group) != _identity(followed):
            continue
        around = [*_asked(group), "" if group.answer is None else str(group.answer)] if wanted or query.pattern else []
        known = [mentions(text) for text in around]
        for index, rollout in enumerate(group.rollouts):
            is_low = low is not None and (rollout.reward is None or rollout.reward < low)
            is_high = high is not None and (rollout.reward is None or rollout.reward > high)
            if is_low or is_high or query.cut not in (None, rollout.finish == "length"):
                continue
            if not around or all(map(any, zip(mentions(rollout.completion), *known, strict=True))):
                yield Hit(group, index), offset


def _literals(pattern: str) -> list[str]:
    """Text that every match holds. Only what comes before the first group, class or escape is looked at."""
    simple = "" if "|" in pattern or "(?" in pattern else re.split(r"(?<=[(\[{\\])", pattern)[0]
    return re.findall(r"(?:[\w ](?![?*{]))+", simple)


def _asked(group: Group) -> list[str]:
    """Each part apart, as the log holds them."""
    contents = (turn["content"] or "" for turn in as_turns(group.prompt))
    parts = (part for content in contents for part in (content if isinstance(content, list) else [{"text": content}]))
    return [str(part["text"]) for part in parts if "text" in part]


def _identity(group: Group) -> object:
    return group.prompt, group.images, group.answer


def _group_at(session: Session, step: int, number: int) -> Group:
    found = next((group for group in session.groups(step) if group.group == number), None)
    if found is None:
        raise InputError(f"{session.name} has no group {number} at step {step}.")
    return found
