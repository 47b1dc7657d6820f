"""Sets sessions side by side. Those that differ in their seed alone are pooled into one arm."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

from engine.core.control import Control
from engine.methods.success import overall_pass_at_1
from engine.settings import Settings
from engine.settings.keys import flatten
from engine.settings.sweeps import describe_values
from sessions.compare.rescored_metrics import RescoredMetrics, share_held_out_rows, with_newest_rewards
from sessions.compare.summary import TRAINING_FIGURES
from sessions.store.logs import Row
from sessions.store.reward_code import digest, read_folder
from sessions.store.session import Session

# A curve's kind, and which figure or bucket it is of.
Name = tuple[str, str]
TRAINING, HELD_OUT, PASS_AT_1, USAGE = "train", "held-out", "pass@1", "usage"
_HELD_OUT_FIGURES = (*TRAINING_FIGURES, "cer", "wer", "exact_match", "accuracy", "margin", "divergence")
_REWARD_CODE = "reward code"
_MOST_VALUES_IN_A_LABEL = 3
_MOST_STEPS_RESCORED = 40
CAVEATS = {
    "rows": "It is evaluated on other rows, so its figures do not compare with the first run's.",
    "loss": "Its loss is another method's, so it does not compare with the first run's.",
    "unscored": "Its evaluations at steps {steps} cannot be scored again under these rewards, and are left out.",
    "failed": "Its completions could not be scored again: {error}",
}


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
    """`settings` holds only those in which the arms differ. `rewards` names those that its figures are under."""

    label: str
    sessions: list[Session]
    settings: dict[str, Any]
    curves: dict[Name, list[Point]]
    rewards: str = ""
    # The reward that its pass@1 counts.
    success: str = ""
    # What to fill each of the `CAVEATS` that apply with.
    caveats: dict[str, dict[str, str]] = field(default_factory=dict)

    def describe_caveats(self, translate: Callable[[str], str] = str) -> list[str]:
        return [translate(CAVEATS[key]).format(**values) for key, values in self.caveats.items()]


def compare(sessions: Iterable[Session], under: Session | None = None, control: Control | None = None) -> list[Arm]:
    """Runs on the same rows are put under one set of rewards: those of `under`, or else the newest among them."""
    pools = _pooled({session.folder: session for session in sessions}.values())
    settings = [_flat(pool[0], pool[0].settings, pool[0].revision.reward_version) for pool in pools]
    keys = dict.fromkeys(key for each in settings for key in each if key != "seed")
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    own = [{key: each.get(key) for key in differing} for each in settings]
    labels = [" ".join(describe_values(each)) for each in own]
    if len(set(labels)) < len(labels) or _REWARD_CODE in differing or not 0 < len(differing) <= _MOST_VALUES_IN_A_LABEL:
        labels = [f"{pool[0].name} and others" if len(pool) > 1 else pool[0].name for pool in pools]
    firsts, arms = [pool[0] for pool in pools], []
    with ExitStack() as stack:
        by_owner: dict[Session, RescoredMetrics] = {}
        for label, pool, varied in zip(labels, pools, own, strict=True):
            arm = Arm(label, pool, varied, {}, caveats={} if share_held_out_rows(pool[0], firsts[0]) else {"rows": {}})
            if pool[0].settings.method.scores_samples:
                alike = [each for each in firsts if share_held_out_rows(each, pool[0])]
                owner = under or with_newest_rewards([each for each in alike if each.settings.method.scores_samples])
                if owner not in by_owner:
                    by_owner[owner] = RescoredMetrics(owner, control or Control(), is_asked_for=bool(under))
                    stack.callback(by_owner[owner].close)
                arms.append(_under(by_owner[owner], arm))
            else:
                if type(pool[0].settings.method) is not type(firsts[0].settings.method):
                    arm.caveats["loss"] = {}
                arms.append(replace(arm, curves=_curves(row for each in pool for row in _as_stored(each))))
    return arms


def curve_names(arms: list[Arm], *kinds: str) -> list[Name]:
    names = dict.fromkeys(name for arm in arms for name in arm.curves)
    return [name for kind in kinds for name in names if name[0] == kind]


def last_step_of(arms: list[Arm]) -> int:
    """Every curve is drawn up to here."""
    return max([1, *(curve[-1].step for arm in arms for curve in arm.curves.values())])


def is_rate(name: Name) -> bool:
    return name[0] in (PASS_AT_1, USAGE) or name[1] in ("pass@1", "exact_match", "accuracy")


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
        ignored = dict.fromkeys(("seed", "train.steps", "train.epochs"))
        return _flat(session, revision.settings, revision.reward_version) | ignored

    stretches = groupby(range(len(session.revisions)), governing)
    return [(session.revisions[next(indices)].first_step, settings) for settings, indices in stretches]


def _flat(session: Session, settings: Settings, reward_version: int) -> dict[str, Any]:
    code = read_folder(session.reward_folder(reward_version))
    return flatten(settings.to_document()) | ({_REWARD_CODE: digest(code)[:7]} if code else {})


def _as_stored(session: Session) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is an evaluation."""
    yield from ((row, False) for row in session.metrics.rows())
    yield from ((row, True) for row in session.evaluation_rows())


def _under(rescored: RescoredMetrics, arm: Arm) -> Arm:
    """A long run's training reward is scored again at only some of its steps."""
    left_out: set[int] = set()
    counted = [""]

    def restated(session: Session) -> Iterator[tuple[Row, bool]]:
        stride = max(1, max(each.steps_done for each in arm.sessions) // _MOST_STEPS_RESCORED)
        for row, is_evaluation in _as_stored(session):
            if "reward" in row and is_evaluation:
                figures = rescored.evaluation(session, row)
                if "reward" not in figures or "pass_at_1" not in figures:
                    left_out.add(row["step"])
                if figures.get("pass_at_1"):
                    counted.append(figures["success"])
                yield figures, True
            elif "reward" in row and not rescored.agrees_on_total(session, row):
                is_sampled = (row["step"] - 1) % stride == 0
                yield row | {"reward": rescored.training_reward(session, row) if is_sampled else None}, False
            else:
                yield row, is_evaluation

    curves = _curves(row for session in arm.sessions for row in restated(session))
    if left_out:
        arm.caveats["unscored"] = {"steps": ", ".join(map(str, sorted(left_out)))}
    if rescored.error and (left_out or (TRAINING, "reward") not in curves):
        arm.caveats["failed"] = {"error": rescored.error}
    return replace(arm, curves=curves, rewards=rescored.name, success=counted[-1])


def _curves(rows: Iterable[tuple[Row, bool]]) -> dict[Name, list[Point]]:
    by_name: dict[Name, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, is_evaluation in rows:
        for name, value in (_of_evaluation if is_evaluation else _of_step)(row):
            if value is not None:
                by_name[name][row["step"]].append(value)
    return {name: [Point(step, by_step[step]) for step in sorted(by_step)] for name, by_step in by_name.items()}


def _of_step(metrics: Row) -> Iterator[tuple[Name, float | None]]:
    figure = next(figure for figure in TRAINING_FIGURES if figure in metrics)
    yield (TRAINING, figure), metrics[figure]
    groups = {bucket: figures["groups"] for bucket, figures in metrics.get("buckets", {}).items()}
    total = max(1, sum(groups.values()))
    yield from (((USAGE, bucket), count / total) for bucket, count in groups.items())


def _of_evaluation(figures: Row) -> Iterator[tuple[Name, float | None]]:
    yield from (((HELD_OUT, figure), figures.get(figure)) for figure in _HELD_OUT_FIGURES)
    yield (HELD_OUT, "pass@1"), overall_pass_at_1(figures) if len(figures.get("pass_at_1", ())) > 1 else None
    yield from (((PASS_AT_1, bucket), value) for bucket, value in figures.get("pass_at_1", {}).items())
