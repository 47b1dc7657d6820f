"""The held-out figure that a run is judged by, and its best checkpoint. Lists, screens and pruning all ask here."""

from dataclasses import dataclass
from typing import Literal

from engine.core.errors import InputError
from engine.methods.success import overall_pass_at_1
from sessions.store.logs import Row
from sessions.store.session import Session

PASS_AT_1 = "pass@1"
# As a user gives it. None leaves the choice to the command.
Step = int | Literal["best"] | None


@dataclass(frozen=True)
class Score:
    step: int
    value: float
    # It settles a tie.
    reward: float = 0.0
    # Of a method that learns from given responses, it settles what is still tied.
    loss: float = 0.0
    # The ends of pass@1's 95% interval.
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Scores:
    """Of the evaluations that compare with the latest. More is better if `sign` is 1, and worse if it is -1."""

    figure: str
    sign: int
    points: list[Score]
    # The rewards that pass@1 counts.
    success: str = ""

    def best(self, steps: list[int]) -> Score | None:
        """Of those steps, such as the ones that have a checkpoint."""
        points = (point for point in self.points if point.step in steps)
        return max(points, key=lambda point: (self.sign * point.value, point.reward, -point.loss), default=None)


def held_out_scores(session: Session) -> Scores:
    """It is pass@1 wherever that is known, since the total may be of a reward that was exploited."""
    rows, (figure, sign) = list(session.evaluation_rows()), session.settings.method.best_metric
    rows = [row for row in rows if _is_on_same_terms(session, row, rows[-1])]
    if rows and _has_pass_at_1(session, rows[-1]):
        success, counted = rows[-1]["success"], _counted(session, rows[-1])
        alike = (row for row in rows if row.get("success") == success and _counted(session, row) == counted)
        points = [
            Score(row["step"], value, row["reward"] or 0.0, row.get("loss") or 0.0, _interval(row))
            for row in alike
            if (value := overall_pass_at_1(row)) is not None
        ]
        return Scores(PASS_AT_1, 1, points, success)
    alike = (row for row in rows if row.get("reward_version") == rows[-1].get("reward_version"))
    return Scores(figure, sign, [Score(row["step"], row[figure]) for row in alike if row.get(figure) is not None])


def best_step(session: Session, *unsaved: int) -> int | None:
    """Of the steps that have a checkpoint, and those that are about to."""
    best = held_out_scores(session).best([*session.checkpoints.steps(), *unsaved])
    return best.step if best else None


def chosen_step(session: Session, step: Step) -> int | None:
    if not isinstance(step, str):
        return step
    if step != "best":
        raise InputError(f"A step is a whole number or best, and not {step!r:.40}.")
    if (best := best_step(session)) is None:
        raise InputError(
            f"--step best: {session.name} has no checkpoint with a held-out figure to choose by. Give a number."
        )
    return best


def _interval(row: Row) -> tuple[float, float] | None:
    return (overall["low"], overall["high"]) if (overall := row.get("overall_pass_at_1")) else None


def _has_pass_at_1(session: Session, row: Row) -> bool:
    """One that was stored without an interval may count a reward of format, unless its reward was named."""
    return "overall_pass_at_1" in row or (bool(row.get("pass_at_1")) and bool(session.settings.named_success))


def _counted(session: Session, row: Row) -> list[object]:
    definitions = session.reward_definitions(row.get("reward_version"))
    return [definitions.get(name) for name in row["success"].split(", ")]


def _is_on_same_terms(session: Session, row: Row, last: Row) -> bool:
    methods = (session.revision_at(each["step"]).settings.method for each in (row, last))
    if len({"sampled" if method.scores_samples else method.name for method in methods}) > 1:
        return False
    return all(row[key] == last[key] for key in ("rows", "prompts", "temperature") if key in row and key in last)
