"""Scores each completion as it ends, while the others are still being written.

Only functions of one completion can begin early. Those that take a whole step at once wait for it.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from engine.core.control import Control, Interrupted
from engine.core.events import Event
from engine.core.records import Finished
from engine.rewards.scorer import Known, Scorer
from engine.settings import RewardSettings
from engine.workers.worker import POLL_SECONDS


class EarlyScoring(Control):
    """It is the control of its own thread, where only a step that is given up can cut in."""

    def __init__(self, scorer: Scorer, rewards: list[RewardSettings], step: int, control: Control) -> None:
        self._scorer, self._step, self._control, self._rewards = scorer, step, control, rewards
        self._known: Known = {reward.name: {} for reward in rewards}
        self._thread, self._jobs = ThreadPoolExecutor(1), list[Future[None]]()
        self._is_closed = False

    def add(self, finished: list[Finished]) -> None:
        self._jobs.append(self._thread.submit(self._score, finished))

    def results(self) -> Known:
        for job in self._jobs:
            while wait([job], POLL_SECONDS).not_done:
                self._control.poll()
            job.result()
        return self._known

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)

    def emit(self, event: Event) -> None:
        self._control.emit(event)

    def poll(self) -> None:
        if self._is_closed:
            raise Interrupted

    def _score(self, finished: list[Finished]) -> None:
        for reward in self._rewards:
            self.poll()
            scored = self._scorer.score_some(reward, self._step, finished, self)
            self._known[reward.name] |= zip((each.place for each in finished), scored, strict=True)
