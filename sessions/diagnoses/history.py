"""Every diagnosis that a run has had, with when it began and whether it lasts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from engine.core.records import Metrics
from sessions.diagnoses.findings import STUCK, Finding, Onsets, in_order
from sessions.store.session import Session


@dataclass(frozen=True)
class Diagnosis:
    step: int
    finding: Finding
    lasts: bool

    def to_json(self) -> Metrics:
        said = zip(("problem", "evidence", "advice"), self.finding.sentences(), strict=True)
        return {"name": self.finding.name, "step": self.step, "lasts": self.lasts, **dict(said)}


def diagnosis_history(
    session: Session, last_step: float = math.inf, poll: Callable[[], None] = lambda: None
) -> tuple[list[Diagnosis], bool]:
    """As of that step, and whether there were enough steps for every diagnosis to be possible."""
    onsets, begun = Onsets(), list[tuple[int, Finding]]()
    rows = in_order(session.metrics.rows(), session.evaluation_rows())
    for row, is_evaluation in takewhile(lambda each: each[0]["step"] <= last_step, rows):
        poll()
        begun += [(row["step"], finding) for finding in onsets.add(row, is_evaluation)]
    latest = {finding.name: step for step, finding in begun}
    lasting = {finding.name for finding in onsets.watch.findings()}
    # It begins at the first step, and its evidence is how long it went on.
    begun = [(step, onsets.watch.stuck if each.name == STUCK else each) for step, each in begun]
    history = [Diagnosis(step, each, each.name in lasting and latest[each.name] == step) for step, each in begun]
    return history, onsets.watch.has_enough_steps
