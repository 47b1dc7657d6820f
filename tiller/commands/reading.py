"""Commands that print what is stored. They load no model, and only `compare` may run a session's reward code."""

import json
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from engine.core.control import Control
from engine.core.errors import InputError
from sessions.compare.comparison import Arm, caveat_lines, compare_named, comparison_rows, remark_lines
from sessions.formatting.transcripts import ENDING_MARKS, in_lines
from sessions.formatting.wording import describe_evaluation, named_figures, number, one_line, rollout_scores, standing
from sessions.results.export_rows import write_metrics_csv
from sessions.rollouts.following import follow_metrics
from sessions.rollouts.query_words import parse_group_id, parse_query, parse_steps
from sessions.rollouts.search import Query, at_step, rollout_rows, search
from sessions.store.atomic import write_file
from sessions.store.home import find_session
from sessions.store.session import Session
from tiller.commands.options import AsJson, MinReward, Run, Steps, step_option
from tiller.output.printing import Printer, describe_group, describe_step, print_table


def metrics(
    name: Run,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print a CSV table.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on printing for as long as the run is live.")] = False,
) -> None:
    """Print each training step's figures."""
    session = find_session(name)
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
    step: Annotated[Any, step_option("Only this step.")] = None,
    as_json: AsJson = False,
    steps: Steps = None,
    text: Annotated[str, Option("--search", metavar="TEXT", help="In any turn, the prompt or the answer.")] = "",
    pattern: Annotated[str, Option("--regex", help="As --search, with a regular expression.")] = "",
    bucket: Annotated[str | None, Option(help="Only this bucket.")] = None,
    least: MinReward = None,
    most: Annotated[float | None, Option("--max-reward", help="Only those with at most this reward.")] = None,
    cut: Annotated[bool | None, Option("--cut/--not-cut", help="By whether it reached the limit.")] = None,
    tied: Annotated[bool | None, Option("--tied/--not-tied", help="By whether its group tied.")] = None,
    same: Annotated[str | None, Option("--same-prompt", metavar="ID", help="Follow that rollout's prompt.")] = None,
    sort: Annotated[
        str,
        Option(help="step, reward, advantage, length, turns, calls or errors. -reward is highest first."),
    ] = "step",
    limit: Annotated[int | None, Option(min=1, help="Print at most this many.")] = None,
    held_out: Annotated[bool, Option("--held-out", help="Print the evaluations' completions instead.")] = False,
    where: Annotated[
        str, Option(metavar="QUERY", help="The app's filters, as in 'adv:>2 tokens:<50 bucket:easy'.")
    ] = "",
) -> None:
    """Print the completions that were trained on, or those of the evaluations, with their rewards."""
    if step is not None and steps is not None:
        raise InputError("Give --step or --steps, not both.")
    session, followed = find_session(name), parse_group_id(same) if same else None
    flags = Query(text, pattern, parse_steps(steps or "-"), bucket, (least, most), cut, tied, followed, sort)
    flags = replace(flags, held_out=held_out or (same or "").startswith("h"))
    given = {key: value for key, value in vars(flags).items() if value != getattr(Query(), key)}
    query = at_step(session, replace(parse_query(where), **given), step)
    lines = map(json.dumps, rollout_rows(session, query, limit)) if as_json else _described(session, query, limit)
    line = None
    for line in lines:
        print(line)
    if line is None and re.search(r"\w:[<>=\w]", text):
        print("--search looks for that very text. To filter, use --where.", file=sys.stderr)


def _described(session: Session, query: Query, limit: int | None) -> Iterator[str]:
    place = None
    for hit in search(session, query, Control(), limit):
        group, rollout = hit.group, hit.rollout
        if place != (group.step, group.group):
            place = group.step, group.group
            yield describe_group(group, group.bucket)
            yield from (one_line(f"  image: {image}") for image in session.image_paths(group))
        cut = f" ({ENDING_MARKS[rollout.finish]})" if rollout.finish in ENDING_MARKS else ""
        reward = "" if rollout.reward is None else number(rollout.reward)
        advantage = "" if rollout.advantage is None else f"adv {number(rollout.advantage, '+.2f')}"
        scores = "  ".join(filter(None, [standing(rollout), reward, advantage, named_figures(rollout_scores(rollout))]))
        if rollout.turns:
            yield f"  {group.id_of(hit.index, query.held_out)}  {scores}{cut}"
            yield textwrap.indent(in_lines(rollout), "    | ", lambda _: True)
        else:
            yield f"  {group.id_of(hit.index, query.held_out)}  {scores}  | {one_line(rollout.completion)}{cut}"


def compare_runs(
    names: Annotated[list[str], Argument(metavar="RUN...", help="Sessions, or sweeps.")],
    png: Annotated[Path | None, Option(metavar="FILE", help="Save the curves as a picture.")] = None,
    as_json: AsJson = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Let --png replace a picture.")] = False,
    under: Annotated[
        str | None,
        Option(metavar="RUN", help="Score all by its rewards. Default: the newest rewards."),
    ] = None,
) -> None:
    """Set runs side by side: the settings that differ, their edits, their figures, and the difference between them."""
    arms = compare_named(names, under, Printer())
    if png:
        _save_picture(arms, png, overwrite)
    if as_json:
        for arm in arms:
            print(json.dumps(arm.to_json()))
    else:
        print_table([["", *(arm.label for arm in arms)], *comparison_rows(arms)])
        for line in [*remark_lines(arms), *caveat_lines(arms)]:
            print(line)


def _save_picture(arms: list[Arm], path: Path, overwrite: bool) -> None:
    from tiller.output.figure import comparison_png  # matplotlib is slow to import.

    if not any(arm.curves for arm in arms):
        raise InputError("--png: these runs have no steps yet, so there is nothing to draw.")
    if path.exists() and (path.is_dir() or path.suffix.lower() != ".png"):
        raise InputError(f"--png {path}: that exists, and is not a .png file. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"--png {path}: that file already exists. Choose another name, or add --overwrite.")
    try:
        write_file(path, comparison_png(arms))
    except OSError as error:
        raise InputError(f"--png {path}: it cannot be written: {error.strerror}.") from error
    print(one_line(f"Saved {path}."), file=sys.stderr)
