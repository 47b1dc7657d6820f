"""Commands that print what is stored. None loads MLX or runs a session's code."""

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group
from presets import all_presets
from sessions.analysis.export_rows import write_metrics_csv
from sessions.analysis.query_words import parse_group_id, parse_steps
from sessions.analysis.search import Query, search
from sessions.analysis.wording import (
    describe_evaluation,
    named_figures,
    number,
    one_line,
    question,
    rollout_scores,
    standing,
)
from sessions.store.home import all_sessions, find_session
from sessions.store.session import Session
from tiller.commands.options import AsJson, MinReward, Run, Steps
from tiller.output.printing import describe_step


def list_sessions(as_json: AsJson = False) -> None:
    """List sessions, latest first, with their state and why they stopped."""
    rows = [_session_row(session) for session in all_sessions()]
    if as_json:
        for row in rows:
            print(json.dumps(row))
    elif rows:
        table = [[row["name"], row["state"], f"{row['step']}/{row['steps']}", row["method"], _why(row)] for row in rows]
        print_table([["NAME", "STATE", "STEP", "METHOD", "WHY"], *table])
    else:
        print("There are no sessions yet. Start one with `tiller run addition`.")


def list_presets(as_json: AsJson = False) -> None:
    """List the presets."""
    if as_json:
        for preset in all_presets():
            print(json.dumps({"name": preset.name, "description": preset.description, "path": str(preset.path)}))
    else:
        print_table([[preset.name, preset.summary] for preset in all_presets()])


def metrics(
    name: Run,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV table.")] = False,
) -> None:
    """Print each training step's figures."""
    session = find_session(name)
    steps = session.settings.train.steps
    if as_csv:
        write_metrics_csv(session, sys.stdout)
        return
    for row in session.metrics_with_evaluations():
        print(json.dumps(row) if as_json else describe_step(row, steps))
        if "eval" in row and not as_json:
            print(f"  {describe_evaluation(row['eval'])}")


def rollouts(
    name: Run,
    step: Annotated[int | None, typer.Option("--step", help="Only this step.")] = None,
    as_json: AsJson = False,
    steps: Steps = None,
    text: Annotated[str, typer.Option("--search", metavar="TEXT", help="In the completion, prompt or answer.")] = "",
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
        str, typer.Option("--sort", help="step, reward, advantage or length. -reward is highest first.")
    ] = "step",
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Print at most this many.")] = None,
) -> None:
    """Print the completions that were trained on, with their rewards."""
    session = find_session(name)
    session.status()  # Refuses a format that this version cannot read.
    if step is not None and not 1 <= step <= session.steps_done:
        stored = f"steps 1 to {session.steps_done}" if session.steps_done else "no steps yet"
        raise InputError(f"--step {step}: {session.name} has {stored}.")
    if step is not None and steps is not None:
        raise InputError("Give --step or --steps, not both.")
    wanted = parse_steps(steps) if steps else (step, step)
    query = Query(text, pattern, wanted, bucket, (least, most), cut, tied, parse_group_id(same) if same else None, sort)
    for _, together in groupby(search(session, query, Control(), limit), lambda hit: (hit.group.step, hit.group.group)):
        hits = list(together)
        images = list(map(str, session.image_paths(hits[0].group)))
        (_print_group_as_json if as_json else _print_group)(hits[0].group, [hit.index for hit in hits], images)


def _print_group_as_json(group: Group, indices: list[int], images: list[str]) -> None:
    for index in indices:
        rollout = group.rollouts[index]
        record = {
            "id": f"{group.step}-{group.group}-{index}",
            **{key: getattr(group, key) for key in ("step", "group", "prompt", "answer", "bucket", "reward_version")},
            **{key: value for key, value in vars(rollout).items() if key != "details"},
            **rollout.details,
            "tokens": len(rollout.token_ids),
            "images": images,
            "model_input": group.model_input,
        }
        print(json.dumps(record))


def _print_group(group: Group, indices: list[int], images: list[str]) -> None:
    bucket = f" [{group.bucket}]" if group.bucket else ""
    answer = "" if group.answer is None else f"  answer: {group.answer}"
    print(one_line(f"step {group.step} group {group.group}{bucket}  {question(group.prompt)}{answer}"))
    for image in images:
        print(one_line(f"  image: {image}"))
    for rollout in (group.rollouts[index] for index in indices):
        cut = " (cut)" if rollout.finish == "length" else ""
        reward = "" if rollout.reward is None else number(rollout.reward)
        advantage = "" if rollout.advantage is None else f"adv {number(rollout.advantage, '+.2f')}"
        scores = "  ".join(filter(None, [standing(rollout), reward, advantage, named_figures(rollout_scores(rollout))]))
        print(f"  {scores}  | {one_line(rollout.completion)}{cut}")


def _why(row: dict[str, Any]) -> str:
    origin = f"(forked from {Session(Path(row['parent'])).name} at step {row['forked_at']})" if row["parent"] else ""
    return f"{row['reason']} {origin}".strip()


def _session_row(session: Session) -> dict[str, Any]:
    row = {"name": session.name, "folder": str(session.folder), "parent": None, "forked_at": None}
    try:
        status, settings, origin = session.status(), session.settings, session.fork_point
        return row | {
            **({"parent": str(origin[0].folder), "forked_at": origin[1]} if origin else {}),
            "state": status.state.value,
            "reason": status.reason,
            "step": session.steps_done,
            "steps": settings.train.steps,
            "method": settings.method.name,
            "model": settings.model.name,
        }
    except (InputError, OSError) as error:
        return row | {
            "state": "unreadable",
            "reason": str(error),
            "step": 0,
            "steps": 0,
            "method": "",
            "model": "",
        }


def print_table(rows: list[list[str]]) -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())
