"""`tiller report`: whether a run's model is really better."""

import json
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated

from typer import Option

from engine.settings.keys import parse_assignments
from sessions.formatting.wording import one_line
from sessions.report.building import build_report
from sessions.report.sections import Examples, Section, sections_of, title_of
from sessions.results.evaluating import Trial
from sessions.store.home import find_session
from tiller.commands.options import AsJson, Assignments, CheckpointStep, Run
from tiller.output.printing import Printer, print_table

_EXAMPLES_PRINTED, _LONGEST_TEXT = 2, 160


def report(
    name: Run,
    step: CheckpointStep = None,
    as_json: AsJson = False,
    data: Annotated[str | None, Option(metavar="FILE", help="Rows to use in place of the held-out ones.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first rows.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Completions per row, and the largest k. Default: 8.")] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Your own prompts, to see both models' replies. They need no answers.")
    ] = None,
    target: Annotated[Path | None, Option("--to", metavar="FILE.html", help="Write the report as one page.")] = None,
    assignments: Assignments = None,
) -> None:
    """Say how much better a run's model is, whether by skill or format, what got worse, and if its reward holds."""
    printer, trial = Printer(), Trial(data, samples, limit=limit, changes=parse_assignments(assignments or []))
    found = build_report(find_session(name), printer, step, trial, prompts, target)
    if as_json:
        print(json.dumps(found))
    else:
        print(one_line(title_of(found)))
        for section in sections_of(found).values():
            _print_section(section)
    if target:
        printer.say(f"Wrote {target}.")


def _print_section(section: Section) -> None:
    print(f"\n{section.question}")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for sentence in (section.answer, *section.notes):
        print(textwrap.fill(one_line(sentence), width, initial_indent="  ", subsequent_indent="  "))
    for table in section.tables:
        print()
        print_table([["", *row] for row in table])
    for examples in section.examples:
        _print_examples(examples)


def _print_examples(examples: Examples) -> None:
    most_rows, longest = (None, None) if examples.is_asked_for else (_EXAMPLES_PRINTED, _LONGEST_TEXT)
    print(f"\n  {examples.title}")
    for row in examples.rows[:most_rows]:
        for label, key in (("", "prompt"), ("  before: ", "before"), ("  after:  ", "after")):
            text = row[key] or "(empty)"
            print(f"    {label}{one_line(text[:longest])}{'…' if longest and text[longest:] else ''}")
