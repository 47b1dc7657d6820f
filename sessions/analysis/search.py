"""Finds stored rollouts. It reads the log as a stream, and a sort keeps only each hit's value and place."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np
import regex

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group, Rollout, as_turns
from engine.methods.advantages import is_tied
from sessions.analysis.outlines import GroupOutline, RolloutOutline, outline_of
from sessions.store.session import Session

SORT_KEYS: dict[str, Callable[[GroupOutline, RolloutOutline], float | None]] = {
    "step": lambda group, _: group.step,
    "reward": lambda _, rollout: rollout.reward,
    "advantage": lambda _, rollout: rollout.advantage,
    "length": lambda _, rollout: len(rollout.token_ids),
}
_SECONDS_FOR_A_MATCH = 2.0
# What the log holds in one spelling, but for ASCII's capitals.
_STEADY_RUN = regex.compile(r"[\p{ASCII}\P{Cased}]+")
# A group, its offset in the log, and which of its rollouts match.
_Match = tuple[GroupOutline, int, list[int]]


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

    @lru_cache(maxsize=1)
    def read_group(offset: int) -> Group:
        return Group.from_json(session.rollouts.row_at(offset))

    matches = _matches(session, query, control)
    in_order = ((offset, index) for _, offset, indices in matches for index in indices)
    places = in_order if query.sort == "step" else _sorted(matches, query.sort)
    return (Hit(read_group(offset), index) for offset, index in islice(places, limit))


def has_tied(group: Group | GroupOutline) -> bool:
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    return len(rewards) > 1 and is_tied(rewards)


def _sorted(matches: Iterator[_Match], sort: str) -> Iterator[tuple[int, int]]:
    """Equal ones keep the log's order, and those with no value come last."""
    key, sign = SORT_KEYS[sort.removeprefix("-")], -1 if sort.startswith("-") else 1
    rows = (
        (key(group, group.rollouts[index]), offset, index) for group, offset, indices in matches for index in indices
    )
    places = np.fromiter(rows, [("value", "f8"), ("offset", "i8"), ("index", "i4")])
    for position in np.argsort(sign * places["value"], kind="stable"):
        yield int(places["offset"][position]), int(places["index"][position])


def _matches(session: Session, query: Query, control: Control) -> Iterator[_Match]:
    followed = _group_at(session, *query.same_prompt) if query.same_prompt else None
    wanted, pattern, (low, high) = query.text.lower(), regex.compile(query.pattern), query.rewards
    clues = [query.text, *_literals(query.pattern), query.bucket or "", *(_asked(followed)[-1:] if followed else [])]
    clue = max((json.dumps(run)[1:-1] for text in clues for run in _STEADY_RUN.findall(text)), key=len, default="")

    def mentions(text: str) -> tuple[bool, bool]:
        try:
            return wanted in text.lower(), not query.pattern or bool(pattern.search(text, timeout=_SECONDS_FOR_A_MATCH))
        except TimeoutError:
            raise InputError(f"'{query.pattern}' takes too long to match. Simplify it.") from None

    def passes_filters(rollout: RolloutOutline) -> bool:
        is_low = low is not None and (rollout.reward is None or rollout.reward < low)
        is_high = high is not None and (rollout.reward is None or rollout.reward > high)
        return not is_low and not is_high and query.cut in (None, rollout.finish == "length")

    for line, offset in session.rollouts.lines_between(*query.steps, containing=clue, poll=control.poll):
        group = outline_of(line, session.rollouts)
        if query.bucket not in (None, group.bucket) or (query.tied is not None and query.tied != has_tied(group)):
            continue
        if followed and _identity(group) != _identity(followed):
            continue
        kept = {index: rollout for index, rollout in enumerate(group.rollouts) if passes_filters(rollout)}
        if wanted or query.pattern:
            around = [mentions(text) for text in (*_asked(group), "" if group.answer is None else str(group.answer))]
            seen = {index: zip(mentions(rollout.completion), *around, strict=True) for index, rollout in kept.items()}
            yield group, offset, [index for index in kept if all(map(any, seen[index]))]
        else:
            yield group, offset, list(kept)


def _literals(pattern: str) -> list[str]:
    """Text that every match holds. Only what comes before the first group, class or escape is looked at."""
    simple = "" if "|" in pattern or "(?" in pattern else re.split(r"(?<=[(\[{\\])", pattern)[0]
    return re.findall(r"(?:[\w ](?![?*{]))+", simple)


def _asked(group: Group | GroupOutline) -> list[str]:
    """Each part apart, as the log holds them."""
    contents = (turn["content"] or "" for turn in as_turns(group.prompt))
    parts = (part for content in contents for part in (content if isinstance(content, list) else [{"text": content}]))
    return [str(part["text"]) for part in parts if "text" in part]


def _identity(group: Group | GroupOutline) -> object:
    return group.prompt, group.images, group.answer


def _group_at(session: Session, step: int, number: int) -> Group:
    stored = next((group for group in session.groups(step) if group.group == number), None)
    if stored is None:
        raise InputError(f"{session.name} has no group {number} at step {step}.")
    return stored
