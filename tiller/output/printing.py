"""Steps, events, tables and charts as lines of text that can be piped or pasted."""

import contextlib
import sys
from statistics import fmean
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size
from tqdm.auto import tqdm

from engine.core.control import Control
from engine.core.events import Event, Notice, Progress
from engine.core.records import Group, Metrics
from sessions.compare.comparison import equal_stretches
from sessions.formatting.wording import (
    describe_evaluation,
    duration,
    episode_figures,
    named_figures,
    number,
    one_line,
    own_figures,
    printable,
    question,
)
from sessions.link.messages import Diagnosed, EditAnswered, Evaluated

_SECONDS_BETWEEN_REPORTS = 30
_WIDTH, _HEIGHT = 70, 6
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def describe_step(metrics: Metrics, steps: int, seconds_per_step: float | None = None, evaluating: float = 0) -> str:
    """With `seconds_per_step`, it says how long is left, which includes the seconds still to be spent `evaluating`."""
    each = f" ({named_figures(metrics['rewards'])})" if "reward" in metrics and metrics.get("rewards") else ""
    cut = f"  cut {metrics['cut_fraction']:.0%}" if "cut_fraction" in metrics else ""
    to_go = steps - metrics["step"]
    left = "" if seconds_per_step is None else f"  {duration(to_go * seconds_per_step + evaluating)} left"
    reward = f"  reward {number(metrics['reward'], '.3f')}" if "reward" in metrics else ""
    kl = "" if metrics.get("kl") is None else f"  kl {number(metrics['kl'], '.4f')}"
    length = f"  length {metrics['length']:.1f}" if "length" in metrics else ""
    limited = f"  turn limit {metrics['turn_limit_fraction']:.0%}" if metrics.get("turn_limit_fraction") else ""
    tied = f"  tied {metrics['tied_fraction']:.0%}" if "tied_fraction" in metrics else ""
    return (
        f"step {metrics['step']}/{steps}{reward}{each}  loss {number(metrics['loss'], 'z.4f')}{own_figures(metrics)}"
        f"  grad {number(metrics['grad_norm'], '.3g')}{kl}{length}{episode_figures(metrics)}{cut}{limited}{tied}"
        f"  {metrics['seconds']:.2f} s{left}"
    )


def describe_group(group: Group, bucket: str | None = None) -> str:
    place = f"step {group.step} group {group.group}" + (f" [{bucket}]" if bucket else "")
    answer = "" if group.answer is None else f"  answer: {group.answer}"
    return one_line(f"{place}  {question(group.prompt)}{answer}")


class Printer(Control):
    """It prints to standard error, so that standard output holds a command's result alone."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stderr
        self._said: set[str] = set()
        self._reports = 0.0

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # Whoever was reading has gone; the run need not.
            print(printable(text), file=self._stream, flush=True)

    def say_once(self, text: str) -> None:
        if text and text not in self._said:
            self._said.add(text)
            self.say(text)

    def emit(self, event: Event) -> None:
        match event:
            case Notice(text) | EditAnswered(_, text):
                self.say_once(text)
            case Progress(activity, done, total) if event.is_loading:
                self.say_once(f"{activity}: {10 * done // total * 10}% of {total}" if total else activity)
            case Progress("evaluating", done, total, seconds) if seconds > _SECONDS_BETWEEN_REPORTS:
                if (reports := seconds // _SECONDS_BETWEEN_REPORTS) != self._reports:
                    self._reports = reports
                    self.say(f"evaluating: {done} of {total} rows in {duration(seconds)}")
            case Diagnosed(step, finding):
                self.say(f"! step {step}  {' '.join(finding.sentences())}")
            case Evaluated(figures):
                self._reports = 0.0
                self.say(f"step {figures['step']}  {describe_evaluation(figures)}")


class BarPrinter(Printer):
    """What is printed goes above a progress bar, which takes tqdm's arguments."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.bar = tqdm(**arguments)

    def say(self, text: str) -> None:
        with tqdm.external_write_mode(file=sys.stderr):
            super().say(text)


class CountingPrinter(BarPrinter):
    """Its bar follows whatever is loading. Without a terminal there is none, and each tenth is a line."""

    def __init__(self) -> None:
        shape = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}]"
        super().__init__(disable=None, leave=False, total=1, bar_format=shape, smoothing=0)
        self._activity = ""

    def emit(self, event: Event) -> None:
        if self.bar.disable or not (isinstance(event, Progress) and event.is_loading):
            super().emit(event)
            return
        if event.activity != self._activity:
            self._activity = event.activity
            self.bar.reset()
        self.bar.n, self.bar.total = event.done, event.total or 1
        self.bar.set_description_str(one_line(event.activity))


def agrees(question: str, stream: TextIO | None = None) -> bool:
    print(f"{question} [y/N] ", end="", file=stream, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def print_table(rows: list[list[str]]) -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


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
