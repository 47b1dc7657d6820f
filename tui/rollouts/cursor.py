"""Which group is on screen: the newest step's most informative, or one that the user has gone to."""

import time

from engine.core.records import Group
from sessions.rollouts.following import is_being_written, most_informative
from tui.followed_run import FollowedRun

# Scores stay up at least this long before the next step takes their place.
_READING_SECONDS = 2.0
# A shorter evaluation would only flash by.
_LEAST_SECONDS_EVALUATING = 1.5


class Cursor:
    def __init__(self, run: FollowedRun) -> None:
        self._run = run
        self._index = 0
        self._hold_until = 0.0
        self.groups: list[Group] = []
        self.following, self.is_held_out = True, False

    @property
    def index(self) -> int:
        return min(self._index, len(self.groups) - 1)

    @property
    def group(self) -> Group | None:
        return self.groups[self.index] if self.groups else None

    @property
    def played(self) -> float:
        """How much of its time on screen the group has had, while others are waiting to follow it."""
        if not (self.following and self._run.is_training):
            return 1.0
        return min(1.0, max(0.0, 1 - (self._hold_until - time.monotonic()) / _READING_SECONDS))

    def refresh(self) -> None:
        run = self._run
        is_slow = (run.seconds_evaluating or 0) >= _LEAST_SECONDS_EVALUATING or self.is_held_out or not self.groups
        if run.being_evaluated and is_slow and (self.following or self.is_held_out):
            self.is_held_out = True
            self._take(run.being_evaluated)
        elif self.is_held_out:
            self.follow()
            self._show(run.steps_done)
        elif not self.following:
            self._show(self._step)
        elif self._is_unscored and self._step <= run.steps_done:
            self._show(self._step)  # What was watched being written is seen with its scores.
        elif self._is_unscored or not run.is_training or time.monotonic() >= self._hold_until:
            # Steps that are over in a blink are shown only once they are scored.
            is_quick = run.is_training and (run.seconds_per_step or _READING_SECONDS) < _READING_SECONDS
            self._show(run.steps_done if is_quick else self._newest_step)

    def follow(self) -> None:
        self.following, self._hold_until = True, 0.0
        self._index = most_informative(self.groups)

    def hold(self, index: int) -> None:
        self.following, self._index = False, index

    def move_by_groups(self, change: int) -> None:
        if self.group is None:
            return
        index = self.index + change
        self.following = False
        if 0 <= index < len(self.groups):
            self._index = index
        elif self.is_held_out:
            return
        elif 1 <= self._step + change <= self._newest_step:
            self._show(self._step + change)
            self._index = 0 if change > 0 else len(self.groups) - 1
        elif change > 0:
            self.follow()

    def move_by_steps(self, change: int) -> None:
        if self._step + change > self._newest_step:
            self.follow()
        elif self.groups:
            self.following = False
            self._show(max(1, self._step + change))

    def go_to(self, step: int, group: int | None = None) -> None:
        self.following = False
        self._show(step)
        self._index = most_informative(self.groups) if group is None else group

    def go_to_first_step(self) -> None:
        self.move_by_steps(-self._step)
        self._index = 0

    @property
    def _step(self) -> int:
        return self.groups[0].step if self.groups else 0

    @property
    def _newest_step(self) -> int:
        return self._run.unfinished[0].step if self._run.unfinished else self._run.steps_done

    @property
    def _is_unscored(self) -> bool:
        """A stored group is as scored as it will ever be, even under a method that has no rewards."""
        return bool(self.groups) and self.groups[0].rollouts[0].reward is None and not self.groups[0].reward_version

    def _show(self, step: int) -> None:
        run, was_held_out, self.is_held_out = self._run, self.is_held_out, False
        # Only a stored group has its reward version, and only a stored group can no longer change.
        is_final = step == self._step <= run.steps_done and bool(self.groups and self.groups[0].reward_version)
        if step > run.steps_done and run.unfinished:
            self._take(run.unfinished)
        elif was_held_out or not is_final:
            self._take(run.session.groups(min(step, run.steps_done)))

    def _take(self, groups: list[Group]) -> None:
        if groups is self.groups:
            return
        is_same_step = bool(groups and self.groups) and groups[0].step == self._step
        self.groups, self._hold_until = groups, time.monotonic() + _READING_SECONDS
        # The eye stays on a group for as long as it is being written.
        if self.following and not (is_same_step and self.group and is_being_written(self.group)):
            self._index = most_informative(groups)
