"""Finds stored rollouts. It reads the log as a stream, and a sort keeps only each hit's value and place."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

import numpy as np
import regex

from engine.core.control import Control
from engine.core.errors import InputError, nearest
from engine.core.records import Group, Rollout, as_turns
from engine.methods.advantages import is_tied
from sessions.analysis.outlines import GroupOutline, RolloutOutline, outline_of
from sessions.store.logs import StepLog
from sessions.store.session import Session

SORT_KEYS: dict[str, Callable[[GroupOutline, RolloutOutline], float | None]] = {
    "step": lambda group, _: group.step,
    "reward": lambda _, rollout: rollout.reward,
    "advantage": lambda _, rollout: rollout.advantage,
    "length": lambda _, rollout: len(rollout.token_ids),
}
FILTERS = ("step", "bucket", "is", "not", "in", "same", "sort")
_METHODS_FIGURES = ("margin", "logprob", "nll", "divergence", "kl", "value", "episode_return")
_SECONDS_FOR_A_MATCH = 2.0
# What the log holds in one spelling, but for ASCII's capitals.
_STEADY_RUN = regex.compile(r"[\p{ASCII}\P{Cased}]+")
Bounds = tuple[float | None, float | None]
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
    # The least and the most of other figures, by name: one of `SORT_KEYS`, a reward's, or one that was logged.
    figures: dict[str, Bounds] = field(default_factory=dict)
    completion_only: bool = False
    # Whether to search the evaluations' completions, in place of those that were trained on.
    held_out: bool = False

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


class Matcher:
    """It refuses a query that names a bucket or a figure which the run never had, since that could match nothing."""

    def __init__(self, session: Session, query: Query) -> None:
        _check_names(session, query)
        self.query, self._wanted, self._pattern = query, query.text.lower(), regex.compile(query.pattern)
        self._followed = _group_at(session, query, *query.same_prompt) if query.same_prompt else None
        bounds = query.figures | {"reward": query.rewards}
        self._bounds = {name: each for name, each in bounds.items() if each != (None, None)}

    @property
    def clue(self) -> str:
        """Text that the log's line of every match holds."""
        query, asked = self.query, _asked(self._followed)[-1:] if self._followed else []
        clues = [query.text, *_literals(query.pattern), query.bucket or "", *asked]
        return max((json.dumps(run)[1:-1] for text in clues for run in _STEADY_RUN.findall(text)), key=len, default="")

    def indices(self, group: GroupOutline) -> list[int]:
        query = self.query
        if query.bucket not in (None, group.bucket) or (query.tied is not None and query.tied != has_tied(group)):
            return []
        if self._followed and (group.prompt, group.images, group.answer) != self._followed.identity:
            return []
        kept = {index: each for index, each in enumerate(group.rollouts) if self._passes_filters(group, each)}
        if not (self._wanted or query.pattern):
            return list(kept)
        others = [] if query.completion_only else [*_asked(group), "" if group.answer is None else str(group.answer)]
        around = list(map(self._mentions, others))
        seen = {index: zip(self._mentions(each.completion), *around, strict=True) for index, each in kept.items()}
        return [index for index in kept if all(map(any, seen[index]))]

    def _mentions(self, text: str) -> tuple[bool, bool]:
        try:
            is_found = not self.query.pattern or bool(self._pattern.search(text, timeout=_SECONDS_FOR_A_MATCH))
        except TimeoutError:
            raise InputError(f"'{self.query.pattern}' takes too long to match. Simplify it.") from None
        return self._wanted in text.lower(), is_found

    def _passes_filters(self, group: GroupOutline, rollout: RolloutOutline) -> bool:
        for name, (low, high) in self._bounds.items():
            value = _figure(name, group, rollout)
            if value is None or (low is not None and value < low) or (high is not None and value > high):
                return False
        return self.query.cut in (None, rollout.finish == "length")


def search(session: Session, query: Query, control: Control, limit: int | None = None) -> Iterator[Hit]:
    """In order of step, hits come as they are found. Any other order has to read the whole log first."""

    @lru_cache(maxsize=1)
    def read_group(offset: int) -> Group:
        return Group.from_json(_log_for(session, query).row_at(offset))

    matches = _matches(_log_for(session, query), Matcher(session, query), control)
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


def _log_for(session: Session, query: Query) -> StepLog:
    return session.held_out if query.held_out else session.rollouts


def _matches(log: StepLog, matcher: Matcher, control: Control) -> Iterator[_Match]:
    for line, offset in log.lines_between(*matcher.query.steps, containing=matcher.clue, poll=control.poll):
        group = outline_of(line, log)
        yield group, offset, matcher.indices(group)


def _figure(name: str, group: GroupOutline, rollout: RolloutOutline) -> float | None:
    """A reward keeps its name, even if that is `length`."""
    if name in SORT_KEYS and (name == "reward" or name not in rollout.rewards):
        return SORT_KEYS[name](group, rollout)
    if name == "tokens":
        return len(rollout.token_ids)
    value = next((each[name] for each in (rollout.rewards, rollout.logged, rollout.details) if name in each), None)
    return value if isinstance(value, int | float) else None


def _check_names(session: Session, query: Query) -> None:
    if query.bucket is None and not query.figures:
        return
    # Buckets and logged figures change only with an edit or a fork.
    steps = {session.steps_done, *(max(1, revision.first_step) for revision in session.revisions)}
    rows = [row for step in steps for row in session.metrics.at(step)] + list(session.evaluations.rows())
    groups = [
        outline_of(line, session.rollouts) for step in steps for line, _ in session.rollouts.lines_between(step, step)
    ]
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    names = [name for revision in session.revisions for name in revision.settings.reward_names]
    names += [
        name
        for each in (*(row.get("logged", ()) for row in rows), *(each.logged for each in rollouts))
        for name in each
    ]
    names += [name for name in _METHODS_FIGURES if any(name in rollout.details for rollout in rollouts)]
    figures = list(dict.fromkeys(["reward", "adv", "tokens", *names]))
    if unknown := next((name for name in query.figures if name not in (*figures, *SORT_KEYS)), None):
        raise InputError(
            f"{unknown}: there is no such filter (nearest: {nearest(unknown, [*figures, *FILTERS])}). Use "
            f'{", ".join([*figures, *FILTERS])}. To search for the text itself, put it in "quotes".'
        )
    buckets = [name for row in rows for name in (*row.get("buckets", ()), *row.get("pass_at_1", {}).keys() - {"all"})]
    buckets = list(dict.fromkeys([*buckets, *(group.bucket for group in groups if group.bucket)]))
    if query.bucket not in (None, *buckets) and (rows or groups):
        known = f"Its buckets are {', '.join(buckets)}" if buckets else "Its data has none"
        raise InputError(f"bucket: {session.name} has no bucket '{query.bucket}'. {known}.")


def _literals(pattern: str) -> list[str]:
    """Text that every match holds. Only what comes before the first group, class or escape is looked at."""
    simple = "" if "|" in pattern or "(?" in pattern else re.split(r"(?<=[(\[{\\])", pattern)[0]
    return re.findall(r"(?:[\w ](?![?*{]))+", simple)


def _asked(group: Group | GroupOutline) -> list[str]:
    """Each part apart, as the log holds them."""
    contents = (turn["content"] or "" for turn in as_turns(group.prompt))
    parts = (part for content in contents for part in (content if isinstance(content, list) else [{"text": content}]))
    return [str(part["text"]) for part in parts if "text" in part]


def _group_at(session: Session, query: Query, step: int, number: int) -> Group:
    stored = next((row for row in _log_for(session, query).at(step) if row["group"] == number), None)
    if stored is None:
        raise InputError(f"{session.name} has no {'held-out ' * query.held_out}group {number} at step {step}.")
    return Group.from_json(stored)
