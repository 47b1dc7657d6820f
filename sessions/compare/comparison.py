"""Sets sessions side by side, as curves and a table. Those that differ in their seed alone are pooled into an arm."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, groupby, pairwise
from statistics import fmean, stdev
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.methods.metrics import mean_of_known
from engine.methods.success import overall_pass_at_1
from engine.settings.keys import flatten
from engine.settings.sweeps import describe_values
from sessions.compare.differences import describe_difference, difference
from sessions.compare.rescored_metrics import RescoredMetrics, share_held_out_rows, with_newest_rewards
from sessions.compare.summary import TRAINING_FIGURES
from sessions.formatting.wording import describe_changes, number, one_line, sparkline
from sessions.store.home import find_run, find_session
from sessions.store.logs import Row
from sessions.store.revisions import Revision
from sessions.store.reward_code import digest, read_folder
from sessions.store.session import Session
from sessions.store.sweep import sessions_of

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
EDITED = "{name} was edited from step {step}: {changes}"
MARK = "≠"
_BAR_WIDTH = 10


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
    # From the first arm, where their held-out rows can be paired.
    difference: Metrics | None = None

    def describe_caveats(self, translate: Callable[[str], str] = str) -> list[str]:
        return [translate(CAVEATS[key]).format(**values) for key, values in self.caveats.items()]

    def to_json(self) -> Row:
        def points(kind: str) -> dict[str, list[Row]]:
            return {
                name[1]: [vars(each) | {"mean": each.mean, "deviation": each.deviation} for each in self.curves[name]]
                for name in curve_names([self], kind)
            }

        return {
            "arm": self.label,
            "runs": [str(session.folder) for session in self.sessions],
            "names": [session.name for session in self.sessions],
            "scored_by": self.rewards or None,
            "success": self.success or None,
            "caveats": self.describe_caveats(),
            "seeds": [session.settings.seed for session in self.sessions],
            "settings": self.settings,
            "edits": [edit for session in self.sessions for edit in edits_of(session)],
            "difference": self.difference,
            "held_out": points(HELD_OUT),
            "pass_at_1": points(PASS_AT_1),
            "usage": {name[1]: self.curves[name][-1].mean for name in curve_names([self], USAGE)},
        }


def compare_named(names: list[str], under: str | None, control: Control) -> list[Arm]:
    owner = find_session(under) if under else None
    if owner and not owner.settings.method.scores_samples:
        raise InputError(f"--under {under}: {owner.settings.method.name} has no rewards to score completions with.")
    if not names:
        raise InputError("Name the runs to compare.")
    return compare((session for name in names for session in sessions_of(find_run(name))), owner, control)


def compare(sessions: Iterable[Session], under: Session | None = None, control: Control | None = None) -> list[Arm]:
    """Runs on the same rows are put under one set of rewards: those of `under`, or else the newest among them."""
    pools = _pooled({session.folder: session for session in sessions}.values())
    settings = [_flat(pool[0], pool[0].revision) for pool in pools]
    keys = dict.fromkeys(key for each in settings for key in each if key != "seed")
    differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
    own = [{key: each.get(key) for key in differing} for each in settings]
    labels = [" ".join(describe_values(each)) for each in own]
    if len(set(labels)) < len(labels) or _REWARD_CODE in differing or not 0 < len(differing) <= _MOST_VALUES_IN_A_LABEL:
        labels = [f"{pool[0].name} and others" if len(pool) > 1 else pool[0].name for pool in pools]
    firsts, arms = [pool[0] for pool in pools], list[Arm]()
    with ExitStack() as stack:

        @cache
        def rescored_by(owner: Session) -> RescoredMetrics:
            return stack.enter_context(closing(RescoredMetrics(owner, control or Control(), is_asked_for=bool(under))))

        for label, pool, varied in zip(labels, pools, own, strict=True):
            arm = Arm(label, pool, varied, {}, caveats={} if share_held_out_rows(pool[0], firsts[0]) else {"rows": {}})
            owner = under or _owner_among([each for each in firsts if share_held_out_rows(each, pool[0])])
            if arms and not arm.caveats:
                arm = replace(arm, difference=difference(pools[0], pool, rescored_by(owner) if owner else None))
            if owner and pool[0].settings.method.scores_samples:
                arms.append(_under(rescored_by(owner), arm))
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


def _owner_among(sessions: list[Session]) -> Session | None:
    """Rewards that were trained on come before those that only score evaluations."""
    trained = [each for each in sessions if each.settings.method.scores_samples]
    scoring = trained or [each for each in sessions if each.settings.scores_held_out]
    return with_newest_rewards(scoring) if scoring else None


def _pooled(sessions: Iterable[Session]) -> list[list[Session]]:
    """A fork with its parent's seed is no independent repeat, and neither is a run that was edited otherwise.

    A run that was made to repeat another is pooled with it, if their final settings are the same.
    """
    pools = list[list[Session]]()
    history = cache(_history)

    def is_repeat(session: Session, other: Session) -> bool:
        ends_alike = session.original == other.original and history(session)[-1][1] == history(other)[-1][1]
        return (ends_alike or history(session) == history(other)) and share_held_out_rows(session, other)

    for session in sessions:
        free = (pool for pool in pools if all(each.settings.seed != session.settings.seed for each in pool))
        if pool := next((pool for pool in free if any(is_repeat(session, each) for each in pool)), None):
            pool.append(session)
        else:
            pools.append([session])
    return pools


def _history(session: Session) -> list[tuple[int, dict[str, Any]]]:
    ignored = dict.fromkeys(("seed", "train.steps", "train.epochs"))
    stretches = groupby(session.revisions, lambda revision: _flat(session, revision) | ignored)
    return [(next(revisions).first_step, settings) for settings, revisions in stretches]


def _flat(session: Session, revision: Revision) -> dict[str, Any]:
    code = read_folder(session.reward_folder(revision.reward_version))
    return flatten(revision.settings.to_document()) | ({_REWARD_CODE: digest(code)[:7]} if code else {})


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


def comparison_rows(
    arms: list[Arm], titled: Callable[[Name], str] = title_of, translate: Callable[[str], str] = str
) -> list[list[str]]:
    """Less the arms' labels. A figure is its first value and its last, with the deviation over seeds."""
    rows = [["session", *map(_names, arms)]] if any(arm.label != _names(arm) for arm in arms) else []
    rows += [[key, *(_setting(arm.settings[key]) for arm in arms)] for key in arms[0].settings]
    rows.append(["seeds", *(", ".join(str(session.settings.seed) for session in arm.sessions) for arm in arms)])
    rows.append(["steps done", *(_steps(arm) for arm in arms)])
    if any(cells := [arm.rewards for arm in arms]):
        rows.append(["scored by", *cells])
    if any(cells := [arm.success for arm in arms]):
        rows.append(["pass@1 counts", *cells])
    for name in curve_names(arms, HELD_OUT, PASS_AT_1, USAGE, TRAINING):
        curves = [arm.curves.get(name, []) for arm in arms]
        if name[0] == TRAINING:
            cells = _sparklines(curves, last_step_of(arms))
        elif name[0] == USAGE:
            cells = [_usage(curve) if curve else "" for curve in curves]
        else:
            cells = [_change(curve, arm, translate) if curve else "" for curve, arm in zip(curves, arms, strict=True)]
        marks = ("rows" in arm.caveats or ("loss" in arm.caveats and name[1] == "loss") for arm in arms)
        cells = [f"{cell} {MARK}" if cell and mark else cell for cell, mark in zip(cells, marks, strict=True)]
        rows.append([titled(name), *cells])
    return [[one_line(cell) for cell in row] for row in rows]


def remark_lines(arms: list[Arm], translate: Callable[[str], str] = str) -> list[str]:
    """Each arm's difference from the first, and then the edits of each run."""
    lines = [describe_difference(arm.label, arms[0].label, arm.difference, translate) for arm in arms if arm.difference]
    for edit in (edit for arm in arms for session in arm.sessions for edit in edits_of(session)):
        changes = ", ".join(filter(None, [*edit["files"], describe_changes(edit["changes"])]))
        lines.append(translate(EDITED).format(name=edit["run"], step=edit["step"], changes=changes))
    return list(map(one_line, lines))


def edits_of(session: Session) -> list[Row]:
    """With those that a fork inherited or was made with. `step` is the first that was trained under each."""
    return [
        {"run": session.name, "step": each["step"], "changes": each.get("changes", {}), "files": each.get("files", [])}
        for each in session.entries
        if each["event"] == "edit" and (each.get("changes") or each.get("files"))
    ]


def caveat_lines(arms: list[Arm], translate: Callable[[str], str] = str) -> list[str]:
    return [one_line(f"{MARK} {arm.label}: {text}") for arm in arms for text in arm.describe_caveats(translate)]


def equal_stretches(count: int, most: int) -> list[slice]:
    most = min(most, count)
    return [slice(*ends) for ends in pairwise(count * index // most for index in range(most + 1))] if most > 0 else []


def _setting(value: object) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _steps(arm: Arm) -> str:
    done = [session.steps_done for session in arm.sessions]
    return str(done[0]) if min(done) == max(done) else f"{min(done)}–{max(done)}"


def _names(arm: Arm) -> str:
    first, *others = arm.sessions
    return f"{first.name} +{len(others)}" if others else first.name


def _change(curve: list[Point], arm: Arm, translate: Callable[[str], str]) -> str:
    """A value says its step, unless that is the run's start or its end."""
    first, last = curve[0], curve[-1]

    def value(point: Point, usual_step: int) -> str:
        spread = "" if point is not last or point.deviation is None else f" ±{number(point.deviation, '.2f')}"
        step = "" if point.step == usual_step else f" ({translate('step {step}').format(step=point.step)})"
        return number(point.mean, ".0f" if abs(point.mean) >= 20 else ".2f") + spread + step

    end = value(last, max(each.steps_done for each in arm.sessions))
    return end if first is last else f"{value(first, 0)} → {end}"


def _usage(curve: list[Point]) -> str:
    return f"{curve[-1].mean:4.0%} {'█' * round(curve[-1].mean * _BAR_WIDTH)}"


def _sparklines(curves: list[list[Point]], last_step: int) -> list[str]:
    """On one scale and over the same steps, each with its last stretch's mean."""
    stretches = equal_stretches(last_step, _BAR_WIDTH)
    lines = [
        [mean_of_known(point.mean for point in curve if each.start < point.step <= each.stop) for each in stretches]
        for curve in curves
    ]
    known = [[value for value in line if value is not None] for line in lines]
    low, high = (pick(chain(*known), default=0.0) for pick in (min, max))
    return [
        f"{sparkline(line, low, high)} {number(values[-1], '.3g')}" if values else ""
        for line, values in zip(lines, known, strict=True)
    ]
