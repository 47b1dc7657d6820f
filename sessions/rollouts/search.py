"""Finds stored rollouts. It reads the log as a stream, and a sort keeps only each hit's value and place."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from typing import get_args

import numpy as np
import regex

from engine.core.control import Control
from engine.core.errors import InputError, nearest
from engine.core.records import CallError, Finish, Group, Metrics, Rollout, as_turns
from engine.methods.advantages import is_tied
from sessions.formatting.transcripts import calls_of, turn_count
from sessions.rollouts.outlines import GroupOutline, RolloutOutline, outline_of
from sessions.store.logs import StepLog
from sessions.store.scores import Step, chosen_step
from sessions.store.session import Session

SORT_KEYS: dict[str, Callable[[GroupOutline, RolloutOutline], float | None]] = {
    "step": lambda group, _: group.step,
    "reward": lambda _, rollout: rollout.reward,
    "advantage": lambda _, rollout: rollout.advantage,
    "length": lambda _, rollout: rollout.length,
}
# A call that did not parse is a call too, as in a step's metrics.
EPISODE_FIGURES: dict[str, Callable[[GroupOutline, RolloutOutline], float | None]] = {
    "turns": lambda _, rollout: turn_count(rollout.turns),
    "calls": lambda _, rollout: len(_called(rollout)) + sum(each["kind"] == "unparsed" for each in rollout.errors),
    "errors": lambda _, rollout: len(rollout.errors),
}
FILTERS = ("step", "bucket", "is", "not", "in", "same", "sort")
# A reward may have one of these names, so with a number they bound the figure of that name.
WORD_FILTERS = {"finish": "finish", "tool": "tool", "errors": "error"}
_METHODS_FIGURES = ("margin", "logprob", "nll", "divergence", "kl", "value", "episode_return")
_SECONDS_FOR_A_MATCH = 2.0
# What the log holds in one spelling, but for ASCII's capitals.
_STEADY_RUN = regex.compile(r"[\p{ASCII}\P{Cased}]+")
Bounds = tuple[float | None, float | None]
# A group, its offset in the log, and the index of a rollout that matches.
_Match = tuple[GroupOutline, int, int]


@dataclass(frozen=True)
class Query:
    """`text` ignores case. It and `pattern` are looked for in every turn, the prompt and the answer."""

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
    finish: str | None = None
    # A tool that the episode called, and a kind of error that one of its calls had.
    tool: str | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        if self.sort.removeprefix("-") not in (keys := SORT_KEYS | EPISODE_FIGURES):
            raise InputError(f"sort: give one of {', '.join(keys)}, after - for the highest first.")
        if self.finish not in (None, *get_args(Finish)):
            raise InputError(f"finish: give one of {', '.join(get_args(Finish))}.")
        if self.error not in (None, *get_args(CallError)):
            raise InputError(f"errors: give a count, as in >0, or one of {', '.join(get_args(CallError))}.")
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
        self._has_episodes = has_episodes(session)
        bounds = query.figures | {"reward": query.rewards}
        self._bounds = {name: each for name, each in bounds.items() if each != (None, None)}

    @property
    def clue(self) -> str:
        """Text that the log's line of every match holds."""
        query, asked = self.query, _asked(self._followed)[-1:] if self._followed else []
        clues = [query.text, *_literals(query.pattern), query.bucket or "", query.tool or "", *asked]
        if self._has_episodes:  # A call is searched as it is shown, which has only its words in common with the log.
            clues = [word for text in clues for word in re.findall(r"\w+", text)]
        return max((json.dumps(run)[1:-1] for text in clues for run in _STEADY_RUN.findall(text)), key=len, default="")

    def indices(self, group: GroupOutline) -> list[int]:
        query = self.query
        if query.bucket not in (None, group.bucket) or (query.tied is not None and query.tied != has_tied(group)):
            return []
        if self._followed and self._task(group) != self._task(self._followed):
            return []
        kept = {index: each for index, each in enumerate(group.rollouts) if self._passes_filters(group, each)}
        if not (self._wanted or query.pattern):
            return list(kept)
        others = [] if query.completion_only else [*_asked(group), "" if group.answer is None else str(group.answer)]
        around = list(map(self._mentions, others))
        seen = {index: zip(*map(self._mentions, each.texts), *around, strict=True) for index, each in kept.items()}
        return [index for index in kept if all(map(any, seen[index]))]

    def _task(self, group: Group | GroupOutline) -> object:
        """A held-out task keeps its seed. In training each group has its own, so there the prompt is followed."""
        return group.prompt, group.images, group.answer, self.query.held_out and group.environment.get("seed")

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
        query = self.query
        if query.tool and query.tool not in _called(rollout):
            return False
        if query.error and not any(
            each["kind"] == query.error and query.tool in (None, each["tool"]) for each in rollout.errors
        ):
            return False
        return query.cut in (None, rollout.finish == "length") and query.finish in (None, rollout.finish)


def search(session: Session, query: Query, control: Control, limit: int | None = None) -> Iterator[Hit]:
    """In order of step, hits come as they are found. Any other order has to read the whole log first."""
    log, matcher = _log_for(session, query), Matcher(session, query)

    @lru_cache(maxsize=1)
    def read_group(offset: int) -> Group:
        return Group.from_json(log.row_at(offset))

    lines = log.lines_between(*query.steps, containing=matcher.clue, poll=control.poll)
    groups = ((outline_of(line, log), offset) for line, offset in lines)
    matches = ((group, offset, index) for group, offset in groups for index in matcher.indices(group))
    places = (match[1:] for match in matches) if query.sort == "step" else _sorted(matches, query.sort)
    return (Hit(read_group(offset), index) for offset, index in islice(places, limit))


def at_step(session: Session, query: Query, step: Step) -> Query:
    """The query for that step alone. It refuses one whose completions are not stored, and not just finds none."""
    step = chosen_step(session, step)
    if query.held_out:
        steps = [row["step"] for row in session.evaluations.rows() if any(session.held_out.at(row["step"]))]
        if not steps:
            raise InputError(
                f"--held-out: {session.name} has kept no evaluation's completions. Its next evaluation will."
            )
        if step not in (None, *steps):
            stored = ", ".join(map(str, steps))
            raise InputError(f"--step {step}: {session.name} has held-out completions at steps {stored}.")
    elif step is not None and not 1 <= step <= session.steps_done:
        stored = f"steps 1 to {session.steps_done}" if session.steps_done else "no steps yet"
        raise InputError(f"--step {step}: {session.name} has {stored}.")
    return query if step is None else replace(query, steps=(step, step))


def rollout_rows(session: Session, query: Query, limit: int | None) -> Iterator[Metrics]:
    for hit in search(session, query, Control(), limit):
        yield rollout_row(hit.group, hit.index, list(map(str, session.image_paths(hit.group))), query.held_out)


def has_episodes(session: Session) -> bool:
    """At any of its steps."""
    return any(revision.settings.environment for revision in session.revisions)


def has_tied(group: Group | GroupOutline) -> bool:
    rewards = [rollout.reward for rollout in group.rollouts if rollout.reward is not None]
    return len(rewards) > 1 and is_tied(rewards)


def _sorted(matches: Iterator[_Match], sort: str) -> Iterator[tuple[int, int]]:
    """Equal ones keep the log's order, and those with no value come last."""
    key, sign = (SORT_KEYS | EPISODE_FIGURES)[sort.removeprefix("-")], -1 if sort.startswith("-") else 1
    rows = ((key(group, group.rollouts[index]), offset, index) for group, offset, index in matches)
    places = np.fromiter(rows, [("value", "f8"), ("offset", "i8"), ("index", "i4")])
    for position in np.argsort(sign * places["value"], kind="stable"):
        yield int(places["offset"][position]), int(places["index"][position])


def _log_for(session: Session, query: Query) -> StepLog:
    return session.held_out if query.held_out else session.rollouts


def _figure(name: str, group: GroupOutline, rollout: RolloutOutline) -> float | None:
    """A reward keeps its name, even if that is `length`."""
    if name in SORT_KEYS and (name == "reward" or name not in rollout.rewards):
        return SORT_KEYS[name](group, rollout)
    if name == "tokens":
        return rollout.length
    value = next((each[name] for each in (rollout.rewards, rollout.logged, rollout.details) if name in each), None)
    if value is None and name in EPISODE_FIGURES and rollout.turns and name not in rollout.rewards:
        return EPISODE_FIGURES[name](group, rollout)
    return value if isinstance(value, int | float) else None


def _called(rollout: RolloutOutline) -> list[str]:
    return [call["name"] for turn in rollout.turns for call in calls_of(turn)]


def _check_tool(session: Session, query: Query, groups: list[GroupOutline]) -> None:
    if (query.tool or query.error) and not has_episodes(session):
        raise InputError(f"{'tool' if query.tool else 'errors'}: {session.name} has no environment.")
    offered = (tool["function"]["name"] for group in groups for tool in group.environment.get("tools") or ())
    if query.tool not in (None, *(tools := dict.fromkeys(offered))) and groups:
        known = f"Its tools are {', '.join(tools)}" if tools else "Its environment has none"
        raise InputError(f"tool: {session.name} has no tool '{query.tool}'. {known}.")


def _check_names(session: Session, query: Query) -> None:
    if query.bucket is None and not (query.figures or query.tool or query.error):
        return
    # Buckets, tools and logged figures change only with an edit or a fork.
    steps = {session.steps_done, *(max(1, revision.first_step) for revision in session.revisions)}
    rows = [row for step in steps for row in session.metrics.at(step)] + list(session.evaluations.rows())
    groups = [
        outline_of(line, session.rollouts) for step in steps for line, _ in session.rollouts.lines_between(step, step)
    ]
    _check_tool(session, query, groups)
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    names = [name for revision in session.revisions for name in revision.settings.reward_names]
    names += [name for row in rows for name in row.get("logged", ())]
    names += [name for rollout in rollouts for name in rollout.logged]
    names += [name for name in _METHODS_FIGURES if any(name in rollout.details for rollout in rollouts)]
    if has_episodes(session):
        names += EPISODE_FIGURES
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
        kind = "held-out group" if query.held_out else "group"
        raise InputError(f"{session.name} has no {kind} {number} at step {step}.")
    return Group.from_json(stored)


def rollout_row(group: Group, index: int, images: list[str], is_held_out: bool) -> Metrics:
    """A completion as `tiller rollouts --json` and the Python API give it."""
    rollout = group.rollouts[index]
    return {
        "id": group.id_of(index, is_held_out),
        **{key: getattr(group, key) for key in ("step", "group", "prompt", "answer", "bucket", "reward_version")},
        **{key: value for key, value in vars(rollout).items() if key != "details"},
        **rollout.details,
        "tokens": rollout.length,
        "images": images,
        "model_input": group.model_input,
        **({"environment": group.environment} if group.environment else {}),
    }
