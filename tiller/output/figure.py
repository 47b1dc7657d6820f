"""A comparison as a picture."""

import io
import math
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sessions.compare.comparison import (
    HELD_OUT,
    PASS_AT_1,
    TRAINING,
    USAGE,
    Arm,
    Name,
    caveat_lines,
    curve_names,
    is_rate,
    last_step_of,
    title_of,
)
from sessions.formatting.wording import one_line

_MOST_ACROSS = 5
_MOST_PANELS = 60
_MARKERS = "os^Dv<>P"


def comparison_png(arms: list[Arm]) -> bytes:
    """A panel for each curve, with a band from the lowest seed to the highest, and one for each arm's bucket usage."""
    names = curve_names(arms, PASS_AT_1, HELD_OUT, TRAINING)[-_MOST_PANELS:]
    if all(_means(arm, (HELD_OUT, "reward")) == _means(arm, (HELD_OUT, "pass@1")) for arm in arms):
        names = [name for name in names if name != (HELD_OUT, "pass@1")]
    using = [arm for arm in arms if curve_names([arm], USAGE)][:_MOST_PANELS]
    columns = min(_MOST_ACROSS, len(names) + len(using))
    rows = math.ceil((len(names) + len(using)) / columns)
    # Labels come from the data: a `$` in one is no formula, and a glyph that the font lacks is no error.
    with rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=(max(6, 2.8 * columns), 2.5 * rows + 0.5), layout="constrained")
        panels = [figure.add_subplot(rows, columns, 1 + index) for index in range(len(names) + len(using))]
        for panel, name in zip(panels, names, strict=False):
            _draw_curves(panel, name, arms)
        for panel, arm in zip(panels[len(names) :], using, strict=True):
            _draw_usage(panel, arm)
        keys = [Line2D([], [], color=f"C{index}", marker=_marker(index)) for index in range(len(arms))]
        labels = [
            one_line(f"{arm.label} ({len(arm.sessions)} seeds)" if arm.sessions[1:] else arm.label) for arm in arms
        ]
        figure.legend(keys, labels, loc="outside upper center", ncols=min(len(arms), columns), frameon=False)
        counted = {f"Scored by {arm.rewards}. pass@1 counts {arm.success}." for arm in arms if arm.rewards}
        figure.supxlabel("\n".join([*map(one_line, sorted(counted)), *caveat_lines(arms)]), fontsize=8, wrap=True)
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def _means(arm: Arm, name: Name) -> list[float]:
    return [round(point.mean, 6) for point in arm.curves.get(name, [])]


def _marker(arm: int) -> str:
    return _MARKERS[arm % len(_MARKERS)]


def _draw_curves(panel: Axes, name: Name, arms: list[Arm]) -> None:
    for index, arm in enumerate(arms):
        curve, colour = arm.curves.get(name, []), f"C{index}"
        steps, marker = [point.step for point in curve], "" if name[0] == TRAINING and curve[30:] else _marker(index)
        panel.plot(steps, [point.mean for point in curve], color=colour, marker=marker, markersize=3, linewidth=1.2)
        lows, highs = ([pick(point.values) for point in curve] for pick in (min, max))
        panel.fill_between(steps, lows, highs, color=colour, alpha=0.2, linewidth=0)
    panel.set(title=one_line(title_of(name)), xlabel="step", xlim=(0, last_step_of(arms)))
    if is_rate(name):
        panel.set_ylim(0, 1)


def _draw_usage(panel: Axes, arm: Arm) -> None:
    names = curve_names([arm], USAGE)
    bars = panel.barh(range(len(names)), [arm.curves[name][-1].mean for name in names], color="grey")
    panel.bar_label(bars, fmt="{:.0%}", padding=2)
    panel.set_yticks(range(len(names)), [one_line(bucket) for _, bucket in names])
    panel.set(title=one_line(f"usage: {arm.label}"), xlabel="share of groups", xlim=(0, 1.2), xticks=[0, 0.5, 1])
    panel.invert_yaxis()
