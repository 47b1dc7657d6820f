"""`tiller tasks`: the library's tasks, and which of them a model can learn."""

import json
import shutil
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated

from typer import Argument, Option

from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.library.catalogue import TaskInfo
from engine.settings.keys import parse_assignments
from engine.settings.library import PREFIX
from sessions.formatting.wording import interval, one_line, printable, shortened
from sessions.new import ranking
from sessions.new.files import toml_value
from sessions.new.tasks import as_json, search_tasks, shots_for, training_command
from tiller.commands.options import AsJson, Assignments
from tiller.output.printing import CountingPrinter, print_table

_LONGEST_ANSWER, _NARROWEST = 24, 60
_HEADINGS = {
    ranking.LEARNABLE: "Learnable: the rewards differ within groups.",
    ranking.GUESSING: "The rewards differ, but guessing among a few answers could explain it.",
    ranking.TIED: "Every group tied. A few groups can miss a rare success.",
    ranking.SOLVED: "Already solved.",
    ranking.UNSAMPLED: "Not sampled, since it was interrupted or the model cannot read so much.",
}
_LEGEND = (
    "untied is the share of groups whose rewards differ, with its 95% interval, whose low end sets the order. "
    "guess is how often another problem's answer would be right. cut is the share of replies that reached the limit."
)


def tasks(
    search: Annotated[
        list[str] | None, Argument(metavar="[WORD]...", help="Words to search for, or the names of tasks.")
    ] = None,
    model: Annotated[
        str | None, Option("--for", metavar="MODEL", help="Sample this model, and rank the tasks for it.")
    ] = None,
    assignments: Assignments = None,
    in_json: AsJson = False,
) -> None:
    """List or search the tasks that need no data, or rank them by how learnable they are for a model."""
    changes = parse_assignments(assignments or [])
    if changes and model is None:
        raise InputError("--set says how a model is sampled, so it goes with --for MODEL.")
    with (printer := CountingPrinter()).bar:
        found = search_tasks(" ".join(search or []), printer)
        ranked = None if model is None else ranking.Ranking(found, model, changes, printer)
        is_whole = ranked and ranked.measure()
    if ranked:
        _print_ranking(ranked.results(), in_json)
        if not is_whole:
            raise KeyboardInterrupt
    elif in_json:
        for task in found:
            print(json.dumps(as_json(task)))
    elif len(found) == 1:
        _print_task(found[0])
    else:
        _print_list(found)


def _print_list(found: list[TaskInfo]) -> None:
    width = _width()
    for category, alike in groupby(sorted(found, key=lambda task: task.category), lambda task: task.category):
        print(category.capitalize())
        for task in alike:
            print(textwrap.fill(f"  {task.name}: {task.description}", width, subsequent_indent="    "))
            answer = shortened(one_line(task.answer), _LONGEST_ANSWER)
            question = shortened(one_line(" ".join(task.question.split())), 2 * width - len(answer) - 32)
            print(textwrap.indent(textwrap.fill(f"{question}  → {answer}", width - 6), " " * 6))
        print()
    print(f"{len(found)} tasks. `tiller tasks NAME` shows one in full, and `--for MODEL` ranks them.")


def _print_task(task: TaskInfo) -> None:
    print(f"{task.name} ({task.category})\n  {task.description}")
    for heading, text in (("Example", task.question), ("Answer", task.answer)):
        print(f"\n{heading}\n{textwrap.indent(printable(text.strip()), '  ')}")
    print("\nOptions, for [data.options], with their defaults")
    for name, value in task.options.items():
        print(one_line(f"  {name} = {_written(value)}"))
    print("\nLevels, for data.levels, with the options that each sets")
    for level, options in task.levels.items():
        print(one_line(f"  {level}  {', '.join(f'{name} = {_written(each)}' for name, each in options.items())}"))
    print(f'\nIn a session file\n  [data]\n  source = "{PREFIX}{task.name}"\n  shots = {shots_for(task)}')
    print(f"\nTo train on it\n  {training_command(task.name)}")


def _written(value: object) -> str:
    """TOML has no null."""
    return json.dumps(value) if "null" in json.dumps(value) else toml_value(value)


def _print_ranking(results: list[Metrics], in_json: bool) -> None:
    if in_json:
        for each in results:
            print(json.dumps(each))
        return
    for verdict, alike in groupby(results, lambda each: each["verdict"]):
        print(_HEADINGS[verdict])
        if verdict in (ranking.LEARNABLE, ranking.GUESSING):
            print_table([["task", "level", "groups", "untied", "pass@1", "guess", "cut"], *map(_row, alike)])
        else:
            _print_names(alike)
        print()
    if results[0]["verdict"] in (ranking.LEARNABLE, ranking.GUESSING):
        print(textwrap.fill(_LEGEND, _width()), end="\n\n")
    if best := next((each for each in results if each["next"]), None):
        if best["verdict"] == ranking.LEARNABLE:
            print(f"To train on {best['name']}:\n  {best['next']}")
        else:
            print(f"None was shown to be learnable as it is. SFT can teach {best['name']} first:\n  {best['next']}")


def _row(result: Metrics) -> list[str]:
    counts = [str(result[key]) for key in ("name", "level", "groups")]
    shares = [f"{result['pass_at_1']['value']:.2f}", f"{result['chance']:.2f}", f"{result['cut_fraction']:.0%}"]
    return [*counts, interval(result["untied"], ".2f"), *shares]


def _print_names(results: Iterable[Metrics]) -> None:
    """Those that were measured alike go together, the best measured first."""
    names = defaultdict[str, list[str]](list)
    for each in sorted(results, key=lambda each: (-each["groups"], each["name"])):
        cut = ", mostly cut" if (each["cut_fraction"] or 0) > 0.5 else ""
        names[f"Level {each['level']}, {each['groups']} groups{cut}: " if each["groups"] else ""].append(each["name"])
    for label, alike in names.items():
        print(textwrap.fill(f"  {label}{', '.join(alike)}", _width(), subsequent_indent="    " if label else "  "))


def _width() -> int:
    return max(_NARROWEST, shutil.get_terminal_size().columns)
