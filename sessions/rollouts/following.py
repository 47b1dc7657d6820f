"""Reads a session's logs as they grow, and picks the group of a step that is most worth a look."""

import time
from collections import deque
from collections.abc import Iterator
from statistics import pstdev

from engine.core.records import Group
from sessions.store.logs import Log, Row
from sessions.store.session import RunState, Session

_SECONDS_BETWEEN_LOOKS = 0.2


class Tail:
    def __init__(self, log: Log) -> None:
        self._log, self._offset = log, 0

    def was_cut(self) -> bool:
        return self._log.size() < self._offset

    def new_rows(self) -> Iterator[Row]:
        for row, self._offset in self._log.rows_with_ends(self._offset):  # noqa: B020 (it is read only at the start)
            yield row


def follow_metrics(session: Session) -> Iterator[Row]:
    """As `metrics_with_evaluations`, until the run is over or no process has it. A step waits for its evaluation."""
    metrics, evaluations = Tail(session.metrics), Tail(session.evaluations)
    waiting, evaluated, given = deque[Row](), dict[int, Row](), 0
    while True:
        state = session.status().state
        is_going = state in (RunState.TRAINING, RunState.PAUSED, RunState.READY) and session.is_locked()
        if metrics.was_cut() or evaluations.was_cut():  # Recovery from a crash went back, and redoes the same steps.
            metrics, evaluations, waiting = Tail(session.metrics), Tail(session.evaluations), deque()
        waiting += (row for row in metrics.new_rows() if row["step"] > given)
        evaluated |= {row.pop("step"): row for row in map(session.with_success, evaluations.new_rows())}
        while waiting:
            step = waiting[0]["step"]
            is_due = session.revision_at(step + 1).settings.train.evaluates_after(step) and step not in evaluated
            if is_due and is_going and state is RunState.TRAINING and len(waiting) == 1:
                break
            given = step
            yield waiting.popleft() | ({"eval": evaluated.pop(step)} if step in evaluated else {})
        if not is_going:
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def most_informative(groups: list[Group]) -> int:
    """One that is being written; or else the one whose rewards differ most, or that the model has most wrong."""

    def worth(group: Group) -> tuple[bool, float]:
        first, rewards = group.rollouts[0], [each.reward for each in group.rollouts if each.reward is not None]
        if "margin" in first.details:
            return False, -(first.details["margin"] or 0.0)
        loss = first.details.get("nll") or first.details.get("divergence") or 0.0
        return is_being_written(group), pstdev(rewards) if len(rewards) > 1 else loss

    return max(range(len(groups)), key=lambda index: worth(groups[index]), default=0)


def is_being_written(group: Group) -> bool:
    return any(each.finish is None and each.token_ids for each in group.rollouts)
