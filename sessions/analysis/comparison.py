"""Sets sessions side by side. Those that differ in their seed alone are pooled into one arm."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

from engine.settings import Settings
from engine.settings.keys import flatten
from engine.settings.sweeps import describe_values
from sessions.analysis.diagnoses import overall_pass_at_1
from sessions.store.logs import Row
from sessions.store.reward_code import digest, read_folder
from sessions.store.session import Session

# A curve's kind, and which figure or bucket it is of.
Name = tuple[str, str]
TRAINING, HELD_OUT, PASS_AT_1, USAGE = "train", "held-out", "pass@1", "usage"
# A run's training curve is the first of these that it has.
_TRAINING_FIGURES = ("reward", "episode_return", "exact_expected_reward", "loss")
_HELD_OUT_FIGURES = (*_TRAINING_FIGURES, "cer", "wer", "exact_match", "accuracy", "margin", "divergence")
_REWARD_CODE = "reward code"
_MOST_VALUES_IN_A_LABEL = 3


@dataclass(frozen=True)
class Point:
    """The value of each run that has come this far."""

    step: int
    values: list[float]

    @property
    def mean(self) -> float:
        return fmean(self.values)

    @property
    def deviation(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Arm:
    """`settings` holds only those in which the arms differ."""

    label: str
    sessions: list[Session]
    settings: dict[str, Any]
    curves: dict[Name, list[Point]]


def compare(sessions: Iterable[Session]) -> list[Arm]:
    pools = _pooled({session.folder: session for session in sessions}.values())
    settings = [_flat(pool[0], pool[0].settings, pool[0].revision.reward_version) for pool in pools]
    keys = dict.fromkeys(key for each in settings for key in each if key != "seed")
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    own = [{key: each.get(key) for key in differing} for each in settings]
    labels = [" ".join(describe_values(each)) for each in own]
    if len(set(labels)) < len(labels) or _REWARD_CODE in differing or not 0 < len(differing) <= _MOST_VALUES_IN_A_LABEL:
        labels = [pool[0].name + " and others" * (len(pool) > 1) for pool in pools]
    return [Arm(*parts, _curves(parts[1])) for parts in zip(labels, pools, own, strict=True)]


def curve_names(arms: list[Arm], *kinds: str) -> list[Name]:
    names = dict.fromkeys(name for arm in arms for name in arm.curves)
    return [name for kind in kinds for name in names if name[0] == kind]


def title_of(name: Name) -> str:
    kind, figure = name
    return f"{kind} {figure.replace('_', ' ') if kind in (TRAINING, HELD_OUT) else figure}"


def _pooled(sessions: Iterable[Session]) -> list[list[Session]]:
    """A fork with its parent's seed is no independent repeat, and neither is a run that was edited otherwise."""
    pools: list[tuple[object, dict[int, Session]]] = []
    for session in sessions:
        history, seed = _history(session), session.settings.seed
        pool = next((pool for other, pool in pools if other == history and seed not in pool), None)
        if pool is None:
            pools.append((history, pool := {}))
        pool[seed] = session
    return [list(pool.values()) for _, pool in pools]


def _history(session: Session) -> object:
    def governing(index: int) -> dict[str, Any]:
        revision = session.revisions[index]
        return _flat(session, revision.settings, revision.reward_version) | {"seed": None, "train.steps": None}

    stretches = groupby(range(len(session.revisions)), governing)
    return [(session.revisions[next(indices)].first_step, settings) for settings, indices in stretches]


def _flat(session: Session, settings: Settings, reward_version: int) -> dict[str, Any]:
    code = read_folder(session.reward_folder(reward_version))
    return flatten(settings.to_document()) | ({_REWARD_CODE: digest(code)[:7]} if code else {})


def _curves(sessions: list[Session]) -> dict[Name, list[Point]]:
    by_name: dict[Name, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for session in sessions:
        for log, read in ((session.metrics, _of_step), (session.evaluations, _of_evaluation)):
            for row in log.rows():
                for name, value in read(row):
                    if value is not None:
                        by_name[name][row["step"]].append(value)
    return {name: [Point(step, by_step[step]) for step in sorted(by_step)] for name, by_step in by_name.items()}


def _of_step(metrics: Row) -> Iterator[tuple[Name, float | None]]:
    figure = next(figure for figure in _TRAINING_FIGURES if figure in metrics)
    yield (TRAINING, figure), metrics[figure]
    groups = {bucket: figures["groups"] for bucket, figures in metrics.get("buckets", {}).items()}
    total = max(1, sum(groups.values()))
    yield from (((USAGE, bucket), count / total) for bucket, count in groups.items())


def _of_evaluation(figures: Row) -> Iterator[tuple[Name, float | None]]:
    yield from (((HELD_OUT, figure), figures.get(figure)) for figure in _HELD_OUT_FIGURES)
    yield (HELD_OUT, "pass@1"), overall_pass_at_1(figures) if len(figures.get("pass_at_1", ())) > 1 else None
    yield from (((PASS_AT_1, bucket), value) for bucket, value in figures.get("pass_at_1", {}).items())
