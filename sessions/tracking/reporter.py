"""What the worker of one tracker runs."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

from engine.core.control import Control, Interrupted
from engine.core.errors import TillerError
from engine.core.records import Metrics, Rollout
from engine.host.secrets import without_secrets
from engine.methods.success import overall_pass_at_1
from engine.settings.keys import flatten
from engine.settings.tables import dotted
from sessions.diagnoses.findings import in_order
from sessions.formatting.transcripts import in_lines
from sessions.formatting.wording import question
from sessions.rollouts.following import Tail, most_informative
from sessions.store.atomic import write_file
from sessions.store.session import Session
from sessions.tracking.reporters import FOLDER
from sessions.tracking.trackers import TRACKERS, RunInfo, Table

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_POLLS = 1.0, 0.1


def report(folder: str, name: str, control: Control) -> None:
    """Until it is interrupted, and has then sent the rest."""
    try:
        _follow(Session(Path(folder)), name, control)
    except ModuleNotFoundError as error:
        advice = f"In Tiller's clone, run: uv tool install '.[{name}]'"
        raise TillerError(f"{error.name} is not installed. {advice}") from error


def _follow(session: Session, name: str, control: Control) -> None:
    """A note of how far it has come lets a resumed run go on in the same curves, with no step sent twice."""
    note = session.folder / FOLDER / f"{name}.json"
    known: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "name": session.name, "sent": [-1, True]}
    known |= json.loads(note.read_bytes()) if note.exists() else {}
    # The last step sent, and the last evaluation, which may come after later steps have gone.
    step, was_evaluated = known["sent"]
    sent = {False: step, True: known.get("evaluated", step if was_evaluated else step - 1)}
    settings = without_secrets(flatten(session.settings.to_document()))
    tracker = TRACKERS[name](RunInfo(known["name"], known["id"], session.folder / FOLDER, settings, step + 1))
    metrics, evaluations, is_last = Tail(session.metrics), Tail(session.evaluations), False
    while not is_last:
        is_last = _is_interrupted_soon(control)
        if metrics.was_cut() or evaluations.was_cut():
            metrics, evaluations = Tail(session.metrics), Tail(session.evaluations)
        # Evaluations first: one is written after its step, which is then sure to be read too.
        evaluated, before = list(evaluations.new_rows()), dict(sent)
        for row, is_evaluation in in_order(metrics.new_rows(), iter(evaluated)):
            if (step := row["step"]) > sent[is_evaluation]:
                tracker.log(step, scalars(row, is_evaluation), None if is_evaluation else _sample(session, step))
                sent[is_evaluation] = step
        if sent != before:
            tracker.flush()
            known |= {"sent": [max(sent.values()), sent[True] >= sent[False]], "evaluated": sent[True]}
            write_file(note, json.dumps(known).encode())
    tracker.close()


def scalars(row: Metrics, is_evaluation: bool) -> dict[str, float]:
    figures = dotted({key: value for key, value in row.items() if key != "overall_pass_at_1"})
    if is_evaluation:
        interval = row.get("overall_pass_at_1") or {}
        figures["pass_at_1"] = interval.get("value", overall_pass_at_1(row))
        figures |= {f"pass_at_1_{end}": interval.get(end) for end in ("low", "high")}
    prefix = "eval" if is_evaluation else "train"
    numbers = {key: value for key, value in figures.items() if isinstance(value, int | float) and key != "step"}
    return {f"{prefix}/{key.replace('.', '/', 1)}": float(value) for key, value in numbers.items()}


def _sample(session: Session, step: int) -> Table | None:
    settings = session.revision_at(step).settings
    every = settings.train.report_groups_every
    is_due = settings.method.needs.model and every and (step % every == 0 or step in (1, settings.train.steps))
    if not (is_due and (groups := session.groups(step))):
        return None
    group = groups[most_informative(groups)]
    names = list(group.rollouts[0].rewards)
    rows = [
        [question(group.prompt), _written(each), each.reward, each.advantage, *map(each.rewards.get, names)]
        for each in group.rollouts
    ]
    return Table(
        ["prompt", "completion", "reward", "advantage", *(f"rewards/{name}" for name in names)], without_secrets(rows)
    )


def _written(rollout: Rollout) -> str:
    return in_lines(rollout) if rollout.turns else rollout.completion


def _is_interrupted_soon(control: Control) -> bool:
    try:
        for _ in range(round(_SECONDS_BETWEEN_LOOKS / _SECONDS_BETWEEN_POLLS)):
            control.poll()
            time.sleep(_SECONDS_BETWEEN_POLLS)
    except Interrupted:
        return True
    return False
