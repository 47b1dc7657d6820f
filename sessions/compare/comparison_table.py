"""A comparison as rows of text, with a column for each arm. The app and the command line both show it."""

from collections.abc import Callable
from itertools import chain, pairwise
from statistics import fmean

from engine.methods.metrics import mean_of_known
from sessions.compare.comparison import (
    HELD_OUT,
    PASS_AT_1,
    TRAINING,
    USAGE,
    Arm,
    Name,
    Point,
    curve_names,
    last_step_of,
    title_of,
)
from sessions.formatting.wording import number, one_line, sparkline

MARK = "≠"
_BAR_WIDTH = 10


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


def caveat_lines(arms: list[Arm], translate: Callable[[str], str] = str) -> list[str]:
    return [one_line(f"{MARK} {arm.label}: {text}") for arm in arms for text in arm.describe_caveats(translate)]


def equal_stretches(count: int, most: int) -> list[slice]:
    most = min(most, count)
    return [slice(*ends) for ends in pairwise(count * index // most for index in range(most + 1))] if most > 0 else []


def thinned(curve: list[Point], points: int) -> tuple[list[float], list[float]]:
    """Steps and means, each averaged over equal stretches."""
    stretches = [curve[each] for each in equal_stretches(len(curve), points)]
    return [fmean(p.step for p in each) for each in stretches], [fmean(p.mean for p in each) for each in stretches]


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
