"""A share by step, as lines of text that can be piped or pasted."""

from statistics import fmean

from sessions.compare.comparison_table import equal_stretches

_WIDTH, _HEIGHT = 70, 6
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def column_chart(shares: dict[int, float], marked: int | None = None) -> list[str]:
    """From 0 to the highest column. `^` stands under the step that is `marked`."""
    steps, values = list(shares), list(shares.values())
    stretches = equal_stretches(len(steps), _WIDTH)
    means, repeat = [fmean(values[each]) for each in stretches], min(4, _WIDTH // len(stretches))
    top = max(means) or 1.0
    heights = [round(8 * _HEIGHT * mean / top) for mean in means]
    labels = {_HEIGHT - 1: f"{top:.0%}" if top >= 0.1 else f"{top:.1%}", 0: "0%"}
    lines = [
        f"{labels.get(row, ''):>5} │" + "".join(_EIGHTHS[max(0, min(8, each - 8 * row))] * repeat for each in heights)
        for row in reversed(range(_HEIGHT))
    ]
    axis = "".join(("^" if marked in steps[each] else "─").ljust(repeat, "─") for each in stretches)
    first = f"step {steps[0]}"
    return [
        *map(str.rstrip, lines),
        f"      └{axis}",
        f"       {first} {steps[-1]:>{max(1, len(axis) - len(first) - 1)}}",
    ]
