"""A comparison as rows of text, with a column for each arm. The app and the command line both show it."""

from collections.abc import Callable
from itertools import pairwise
from statistics import fmean

from sessions.analysis.comparison import HELD_OUT, PASS_AT_1, TRAINING, USAGE, Arm, Name, Point, curve_names, title_of
from sessions.analysis.wording import number, one_line

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR_WIDTH = 10


def comparison_rows(arms: list[Arm], titled: Callable[[Name], str] = title_of) -> list[list[str]]:
    """Less the arms' labels. A figure is its first value and its last, with the deviation over seeds."""
    rows = [[key, *(_setting(arm.settings[key]) for arm in arms)] for key in arms[0].settings]
    rows.append(["seeds", *(", ".join(str(session.settings.seed) for session in arm.sessions) for arm in arms)])
    rows.append(["steps done", *(_steps(arm) for arm in arms)])
    for name in curve_names(arms, HELD_OUT, PASS_AT_1, USAGE, TRAINING):
        curves = [arm.curves.get(name, []) for arm in arms]
        if name[0] == TRAINING:
            cells = _sparklines(curves)
        else:
            cells = [(_usage if name[0] == USAGE else _change)(curve) if curve else "" for curve in curves]
        rows.append([titled(name), *cells])
    return [[one_line(cell) for cell in row] for row in rows]


def equal_stretches(count: int, most: int) -> list[slice]:
    most = min(most, count)
    return [slice(*ends) for ends in pairwise(count * index // most for index in range(most + 1))] if count else []


def thinned(curve: list[Point], points: int) -> tuple[list[float], list[float]]:
    """Steps and means, each averaged over equal stretches."""
    stretches = [curve[each] for each in equal_stretches(len(curve), points)]
    return [fmean(p.step for p in each) for each in stretches], [fmean(p.mean for p in each) for each in stretches]


def _setting(value: object) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _steps(arm: Arm) -> str:
    done = [session.steps_done for session in arm.sessions]
    return str(done[0]) if min(done) == max(done) else f"{min(done)}–{max(done)}"


def _change(curve: list[Point]) -> str:
    first, last = curve[0], curve[-1]
    spec = ".0f" if abs(last.mean) >= 20 else ".2f"
    spread = "" if last.deviation is None else f" ±{number(last.deviation, spec)}"
    return (f"{number(first.mean, spec)} → " if first is not last else "") + number(last.mean, spec) + spread


def _usage(curve: list[Point]) -> str:
    return f"{curve[-1].mean:4.0%} {'█' * round(curve[-1].mean * _BAR_WIDTH)}"


def _sparklines(curves: list[list[Point]]) -> list[str]:
    """On one scale, each with its last stretch's mean."""
    lines = [thinned(curve, _BAR_WIDTH)[1] for curve in curves]
    low, high = (pick(value for line in lines for value in line) for pick in (min, max))

    def level(value: float) -> str:
        return _LEVELS[round((value - low) / (high - low) * (len(_LEVELS) - 1)) if high > low else 0]

    return [f"{''.join(map(level, line))} {number(line[-1], '.3g')}" if line else "" for line in lines]
