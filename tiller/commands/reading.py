"""Commands that print what is stored. None loads MLX or runs a session's code."""

import json
import re
import sys
import textwrap
from dataclasses import replace
from itertools import groupby
from typing import Annotated

import typer

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group
from sessions.formatting.transcripts import ENDING_MARKS, in_lines
from sessions.formatting.wording import (
    describe_evaluation,
    named_figures,
    number,
    one_line,
    question,
    rollout_scores,
    standing,
)
from sessions.results.export_rows import write_metrics_csv
from sessions.rollouts.following import follow_metrics
from sessions.rollouts.query_words import parse_group_id, parse_query, parse_steps
from sessions.rollouts.rollout_rows import rollout_row
from sessions.rollouts.search import Query, search
from sessions.store.home import find_session
from sessions.store.session import Session
from tiller.commands.options import AsJson, MinReward, Run, Steps
from tiller.output.printing import describe_step


def metrics(
    name: Run,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV table.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing for as long as the run is live.")
    ] = False,
) -> None:
    """Print each training step's figures."""
    session = find_session(name)
    session.status()  # Refuses a format that this version cannot read.
    if as_csv and follow:
        raise InputError("--csv needs all its columns at the start. Use --follow with --json.")
    if as_csv:
        write_metrics_csv(session, sys.stdout)
        return
    for row in follow_metrics(session) if follow else session.metrics_with_evaluations():
        print(json.dumps(row) if as_json else describe_step(row, session.settings.train.steps), flush=follow)
        if "eval" in row and not as_json:
            print(f"  {describe_evaluation(row['eval'])}", flush=follow)


def rollouts(
    name: Run,
    step: Annotated[int | None, typer.Option("--step", help="Only this step.")] = None,
    as_json: AsJson = False,
    steps: Steps = None,
    text: Annotated[str, typer.Option("--search", metavar="TEXT", help="In any turn, the prompt or the answer.")] = "",
    pattern: Annotated[str, typer.Option("--regex", help="As --search, with a regular expression.")] = "",
    bucket: Annotated[str | None, typer.Option("--bucket", help="Only this bucket.")] = None,
    least: MinReward = None,
    most: Annotated[float | None, typer.Option("--max-reward", help="Only those with at most this reward.")] = None,
    cut: Annotated[bool | None, typer.Option("--cut/--not-cut", help="By whether it reached the limit.")] = None,
    tied: Annotated[bool | None, typer.Option("--tied/--not-tied", help="By whether its group tied.")] = None,
    same: Annotated[
        str | None, typer.Option("--same-prompt", metavar="ID", help="Follow that rollout's prompt.")
    ] = None,
    sort: Annotated[
        str,
        typer.Option(
            "--sort", help="step, reward, advantage, length, turns, calls or errors. -reward is highest first."
        ),
    ] = "step",
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Print at most this many.")] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="Print the evaluations' completions instead.")] = False,
    where: Annotated[
        str, typer.Option("--where", metavar="QUERY", help="The app's filters, as in 'adv:>2 tokens:<50 bucket:easy'.")
    ] = "",
) -> None:
    """Print the completions that were trained on, or those of the evaluations, with their rewards."""
    session = find_session(name)
    session.status()  # Refuses a format that this version cannot read.
    filters = parse_query(where)
    if held_out := held_out or filters.held_out or (same or "").startswith("h"):
        _check_held_out_is_stored(session, step)
    elif step is not None and not 1 <= step <= session.steps_done:
        stored = f"steps 1 to {session.steps_done}" if session.steps_done else "no steps yet"
        raise InputError(f"--step {step}: {session.name} has {stored}.")
    if step is not None and steps is not None:
        raise InputError("Give --step or --steps, not both.")
    wanted = parse_steps(steps) if steps else (step, step)
    query = Query(text, pattern, wanted, bucket, (least, most), cut, tied, parse_group_id(same) if same else None, sort)
    given = {key: value for key, value in vars(query).items() if value != getattr(Query(), key)}
    query, is_empty = replace(filters, **given, held_out=held_out), True
    for _, together in groupby(search(session, query, Control(), limit), lambda hit: (hit.group.step, hit.group.group)):
        hits = list(together)
        images = list(map(str, session.image_paths(hits[0].group)))
        (_print_group_as_json if as_json else _print_group)(
            hits[0].group, [hit.index for hit in hits], images, held_out
        )
        is_empty = False
    if is_empty and re.search(r"\w:[<>=\w]", text):
        print("--search looks for that very text. To filter, use --where.", file=sys.stderr)


def _check_held_out_is_stored(session: Session, step: int | None) -> None:
    steps = [row["step"] for row in session.evaluations.rows() if any(session.held_out.at(row["step"]))]
    if not steps:
        raise InputError(f"--held-out: {session.name} has kept no evaluation's completions. Its next evaluation will.")
    if step is not None and step not in steps:
        raise InputError(
            f"--step {step}: {session.name} has held-out completions at steps {', '.join(map(str, steps))}."
        )


def _print_group_as_json(group: Group, indices: list[int], images: list[str], is_held_out: bool) -> None:
    for index in indices:
        print(json.dumps(rollout_row(group, index, images, is_held_out)))


def _print_group(group: Group, indices: list[int], images: list[str], is_held_out: bool) -> None:
    bucket = f" [{group.bucket}]" if group.bucket else ""
    answer = "" if group.answer is None else f"  answer: {group.answer}"
    print(one_line(f"step {group.step} group {group.group}{bucket}  {question(group.prompt)}{answer}"))
    for image in images:
        print(one_line(f"  image: {image}"))
    for index, rollout in ((index, group.rollouts[index]) for index in indices):
        cut = f" ({ENDING_MARKS[rollout.finish]})" if rollout.finish in ENDING_MARKS else ""
        reward = "" if rollout.reward is None else number(rollout.reward)
        advantage = "" if rollout.advantage is None else f"adv {number(rollout.advantage, '+.2f')}"
        scores = "  ".join(filter(None, [standing(rollout), reward, advantage, named_figures(rollout_scores(rollout))]))
        if rollout.turns:
            print(f"  {group.id_of(index, is_held_out)}  {scores}{cut}")
            print(textwrap.indent(in_lines(rollout), "    | ", lambda _: True))
        else:
            print(f"  {group.id_of(index, is_held_out)}  {scores}  | {one_line(rollout.completion)}{cut}")
