"""The difference between two arms at their last evaluations, row by row."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from engine.core.intervals import direction, with_seeds
from engine.core.records import Metrics
from sessions.compare.figures import Figure, Measurement, own_figure, pass_at, total_reward
from sessions.compare.rescored_metrics import RescoredMetrics
from sessions.formatting.wording import interval
from sessions.store.logs import Row
from sessions.store.session import Session

SENTENCES = {
    "better": "{name} is better than {first}: {figure} {change}, on {rows} paired rows.",
    "worse": "{name} is worse than {first}: {figure} {change}, on {rows} paired rows.",
    "not shown": "{name} is not shown to differ from {first}: {figure} {change}, on {rows} paired rows.",
    "steps": "Their steps are {step} and {first_step}.",
    "one seed": "The 95% interval does not cover other seeds.",
    "seeds": "The 95% interval covers the spread of their seeds too.",
}


def difference(first: list[Session], other: list[Session], rescored: RescoredMetrics | None) -> Metrics | None:
    """Each arm holds a session for each seed. None if their stored evaluations cannot be paired."""
    sessions, rows = [*first, *other], [*_last_evaluations(first), *_last_evaluations(other)]
    if len(rows) < len(sessions) or not (figure := _figure(sessions, rows, rescored)):
        return None
    arms = figure.values[: len(first)], figure.values[len(first) :]
    pooled = replace(figure, values=[list(map(fmean, zip(*arm, strict=True))) for arm in arms])
    change = with_seeds(pooled.change(), [list(map(fmean, arm)) for arm in arms])
    if figure.is_share:
        change |= {"low": max(-1.0, change["low"]), "high": min(1.0, change["high"])}
    return change | {
        "figure": figure.name,
        "verdict": {1: "better", 0: "not shown", -1: "worse"}[direction(change) * figure.sign],
        "rows": len(set(figure.prompts)),
        "steps": [rows[0]["step"], rows[-1]["step"]],
        "seeds": [len(first), len(other)],
    }


def describe_difference(name: str, first: str, found: Metrics, translate: Callable[[str], str]) -> str:
    first_step, step = found["steps"]
    keys = [found["verdict"], *(["steps"] if step != first_step else [])]
    keys.append("seeds" if sum(found["seeds"]) > 2 else "one seed")
    values = {"figure": translate(found["figure"]), "change": interval(found, "+z.3f"), "rows": found["rows"]}
    values |= {"name": name, "first": first, "step": step, "first_step": first_step}
    return " ".join(translate(SENTENCES[key]).format(**values) for key in keys)


def _last_evaluations(arm: list[Session]) -> list[Row]:
    """At the last step that all its seeds have been evaluated at."""
    by_step = [{row["step"]: row for row in session.evaluation_rows() if "rows" in row} for session in arm]
    shared = [step for step in by_step[0] if all(step in each for each in by_step)]
    return [each[max(shared)] for each in by_step] if shared else []


def _figure(sessions: list[Session], rows: list[Row], rescored: RescoredMetrics | None) -> Figure | None:
    """With values for each session: pass@1 where that is known, or else the reward, or else the method's own figure."""
    scorer = rescored if all("reward" in row for row in rows) else None
    if not scorer and len({session.settings.method.name for session in sessions}) > 1:
        return None
    measured = []
    for session, row in zip(sessions, rows, strict=True):
        groups = scorer.held_out(session, row) if scorer else session.held_out_groups(row["step"])
        measured.append(Measurement(groups, row.get("skipped_rows", 0)))
    orders = {repr([each.skipped_rows, *((group.images, group.columns) for group in each.groups)]) for each in measured}
    if len(orders) > 1 or len({repr(group.identity) for group in measured[0].groups}) < 2:
        return None
    if not scorer:
        return own_figure(sessions[0].settings.method, measured)
    rule = scorer.owner.success_candidates().among([group for each in measured for group in each.groups])
    return pass_at(1, rule, measured) if rule else total_reward(measured)
