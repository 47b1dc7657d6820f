"""Tells a diagnosis once, when it begins, and not at every step that it lasts."""

import heapq
from collections.abc import Callable, Iterator

from sessions.diagnoses.findings import WINDOW, Finding, Watch
from sessions.store.logs import Row
from sessions.store.session import Session

# One that has been away for longer has begun again.
_STEPS_AWAY = 2 * WINDOW


class Onsets:
    def __init__(self) -> None:
        self.watch = Watch()
        self._last_seen: dict[str, int] = {}

    def add(self, row: Row, is_evaluation: bool) -> list[Finding]:
        (self.watch.add_evaluation if is_evaluation else self.watch.add_step)(row)
        findings, step = self.watch.findings(), row["step"]
        begun = [each for each in findings if step - self._last_seen.get(each.name, -_STEPS_AWAY - 1) > _STEPS_AWAY]
        self._last_seen |= {finding.name: step for finding in findings}
        return begun

    def replay(
        self, session: Session, since: int = 0, poll: Callable[[], None] = lambda: None
    ) -> list[tuple[int, Finding]]:
        """Each finding that began at `since` or later, with its step."""
        begun = []
        for row, is_evaluation in in_order(session.metrics.rows(), session.evaluation_rows()):
            poll()
            if row["step"] >= since:
                begun += [(row["step"], finding) for finding in self.add(row, is_evaluation)]
            else:
                (self.watch.add_evaluation if is_evaluation else self.watch.add_step)(row)
        return begun

    def catch_up(self, session: Session) -> None:
        self.replay(session, since=session.steps_done - _STEPS_AWAY)


def in_order(metrics: Iterator[Row], evaluations: Iterator[Row]) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is an evaluation, which follows its step."""
    tagged = ((row, False) for row in metrics), ((row, True) for row in evaluations)
    return heapq.merge(*tagged, key=lambda each: (each[0]["step"], each[1]))
