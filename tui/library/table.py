"""The rows of the table of runs: their order, their cells, and which columns have room."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from engine.core.errors import InputError
from sessions.compare.comparison import equal_stretches
from sessions.compare.summary import Summary
from sessions.formatting.wording import age, describe_size, one_line, sparkline
from sessions.store.home import parent_of
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep
from tui.status_lines import STATE_MARKS
from tui.widgets.language import say
from tui.widgets.text import fitted

COLUMNS = ("name", "state", "step", "best", "95%", "trend", "method", "age", "size", "note")
# Where the name and the note would not fit beside them.
_DROPPED_IN_TURN = ("method", "size", "95%", "trend", "age", "best", "step")
_LEAST_NAME, _LEAST_NOTE, _SPARKLINE_WIDTH = 26, 24, 8
FIGURES = {"episode_return": "return", "exact_expected_reward": "expected reward"}
# Each puts first what is most often looked for. Figures of different kinds do not compare, so they stay apart.
ORDERS: dict[str, Callable[[Summary], Any]] = {
    "age": lambda each: -each.modified,
    "name": lambda each: each.session.name.lower(),
    "state": lambda each: each.status.state,
    "step": lambda each: -each.step,
    "best": lambda each: (0, each.held_out.figure, -each.held_out.sign * each.best.value) if each.best else (1,),
    "size": lambda each: -each.size,
    "note": lambda each: (not each.note, each.note.lower()),
}


@dataclass(frozen=True)
class Row:
    """A sweep has the summaries of all its sessions."""

    run: Run
    label: str
    summaries: list[Summary]


def rows_of(summaries: list[Summary], order: str, wanted: str) -> list[Row]:
    """Live runs come first. In order of age, and with no filter, the others stand in their families."""
    words = wanted.lower().split()
    kept = sorted((each for each in summaries if all(word in _searched(each) for word in words)), key=ORDERS[order])
    rows = [Row(each.session, each.session.name, [each]) for each in kept if each.is_live]
    if words or order != "age":
        return rows + [Row(each.session, each.session.name, [each]) for each in kept if not each.is_live]
    by_folder = {each.session.folder: each for each in kept}
    for run, label in _in_lineage([each.session for each in kept]):
        if isinstance(run, Sweep):
            rows.append(Row(run, label, [each for folder, each in by_folder.items() if folder.parent == run.folder]))
        elif not by_folder[run.folder].is_live:
            rows.append(Row(run, label, [by_folder[run.folder]]))
    return rows


def draw_table(rows: list[Row], width: int, order: str, marked: set[str]) -> list[Text]:
    """The heading, and then a line for each row."""
    heading = {name: Text(f"{say(name)}▾" if name == order else say(name), "dim") for name in COLUMNS}
    cells = [heading, *(_cells(row, str(row.run.folder) in marked) for row in rows)]
    widths = {name: max(each[name].cell_len for each in cells) for name in COLUMNS}
    least = {"name": min(widths["name"], _LEAST_NAME), "note": min(widths["note"], _LEAST_NOTE)}
    for name in _DROPPED_IN_TURN:
        if name != order and sum((widths | least).values()) + len(widths) - 1 > width:
            del widths[name]
    gap = 2 if sum(widths.values()) + 2 * (len(widths) - 1) <= width else 1
    room = width - sum(each for name, each in widths.items() if name not in least) - gap * (len(widths) - 1)
    widths["name"] = min(widths["name"], max(least["name"], room - least["note"]))
    widths["note"] = room - widths["name"]
    return [Text(" " * gap).join(fitted(each[name], size) for name, size in widths.items()) for each in cells]


def _searched(summary: Summary) -> str:
    state = summary.status.state
    return f"{summary.session.name} {state} {say(state)} {summary.method} {summary.model} {summary.note}".lower()


def _cells(row: Row, is_marked: bool) -> dict[str, Text]:
    summaries, cells = row.summaries, {name: Text() for name in COLUMNS}
    cells["name"] = Text.assemble(("*" if is_marked else "", "bold cyan"), one_line(row.label))
    cells["age"] = Text(age(time.time() - max((each.modified for each in summaries), default=0)))
    cells["size"] = Text(describe_size(sum(each.size for each in summaries)).replace(" ", ""))
    if isinstance(row.run, Sweep):
        done = sum(each.status.state is RunState.FINISHED for each in summaries)
        own = {"state": f"≡ {say('sweep')}", "step": f"{done}/{len(summaries)} ✓", "note": one_line(row.run.note)}
        return cells | {name: Text(text) for name, text in own.items()}
    [summary] = summaries
    mark, colour = STATE_MARKS[summary.status.state]
    state = say("unreadable") if summary.error else say(summary.status.state)
    cells["state"] = Text(f"{mark} {state}", f"{colour} bold" if summary.is_live else colour)
    cells |= {"step": Text(f"{summary.step}/{summary.steps}"), "method": Text(summary.method)}
    if last := summary.last:
        name = say(FIGURES.get(summary.held_out.figure, summary.held_out.figure))
        cells["best"] = Text(summary.best_and_last(".0f" if abs(last.value) >= 100 else ".2f").replace(" ", ""))
        cells["95%"] = Text(summary.last_interval, "dim")
        if cell_len(name) < 9:
            cells["best"].append(f" {name}", "dim")
    # The training reward can rise while the model gets worse, so it is drawn only until evaluations can be.
    values = [point.value for point in summary.held_out.points]
    if len(values) < 2:
        values = [value for _, value in summary.training]
    means = [fmean(values[each]) for each in equal_stretches(len(values), _SPARKLINE_WIDTH)]
    return cells | {"trend": Text(sparkline(means), "cyan"), "note": Text(one_line(summary.note), "italic")}


def _in_lineage(sessions: list[Session]) -> list[tuple[Run, str]]:
    """With labels: a sweep's sessions beneath it, and each fork beneath its parent.

    A family stands where its most recently active member would.
    """
    known = {session.folder: session for session in sessions}
    runs: dict[Path, Run] = {}
    for session in sessions:
        if (sweep := Sweep.around(session)) and sweep.folder not in runs:
            with contextlib.suppress(InputError, OSError):  # Its sessions are listed even so.
                runs |= {each.folder: known[each.folder] for each in sweep.sessions if each.folder in known}
                runs[sweep.folder] = sweep
        runs.setdefault(session.folder, session)
    above: dict[Path, Path] = {}
    beneath: dict[Path, list[Run]] = defaultdict(list)

    def top_of(folder: Path) -> Path:
        return top_of(above[folder]) if folder in above else folder

    for folder, run in runs.items():
        parent = (Sweep.around(run) or parent_of(run)) if isinstance(run, Session) else None
        # A parent's folder may since have been taken by a fork of its own fork.
        if parent and parent.folder in runs and top_of(parent.folder) != folder:
            above[folder] = parent.folder
            beneath[parent.folder].append(run)

    def family(run: Run, depth: int, prefix: str) -> Iterator[tuple[Run, str]]:
        is_fork = depth and isinstance(run, Session) and not run.is_in_sweep
        indent = "↳".rjust(depth) if is_fork else " " * depth
        yield run, indent + run.folder.name.removeprefix(prefix)
        for child in beneath[run.folder]:
            yield from family(child, depth + 1, f"{run.folder.name}-")

    return [line for top in dict.fromkeys(map(top_of, runs)) for line in family(runs[top], 0, "")]
