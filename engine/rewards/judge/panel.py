"""A run's judges. Nothing is loaded or called until a verdict is wanted that the session does not hold."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from engine.core.control import Control, Interrupted
from engine.core.events import Event, Progress
from engine.core.records import Group
from engine.rewards.judge.local import LocalJudge
from engine.rewards.judge.questions import Verdict, question_about
from engine.rewards.judge.remote import RemoteJudge
from engine.rewards.judge.verdicts import Verdicts, digest_of
from engine.settings import RewardSettings, Settings

_POLL_SECONDS = 0.05


class Panel:
    def __init__(self, settings: Settings) -> None:
        self._verdicts = Verdicts(settings.session_folder)
        self._judges: dict[str, LocalJudge | RemoteJudge] = {}
        self._seats: object = None
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """A model that still judges stays loaded."""
        self._settings, before = settings, self._judges
        if self._seats != settings.judges:
            self._seats, self._judges = settings.judges, {each.name: self._seat(each) for each in settings.judges}
            for judge in before.values():
                judge.close()

    def prepare(self, reward: RewardSettings, control: Control) -> None:
        """So that a missing model or key shows before the first step."""
        _run([self._judge(reward).prepare], 1, control)

    def verdicts(self, reward: RewardSettings, groups: list[Group], control: Control) -> list[Verdict]:
        judge, kept = self._judge(reward), self._verdicts
        questions = [question_about(reward, group, rollout) for group in groups for rollout in group.rollouts]
        digests = [digest_of([judge.identity, question]) for question in questions]
        asked = dict(zip(digests, questions, strict=True))

        def settle(digest: str, control: Control) -> Verdict:
            return kept.get_or_ask(digest, partial(judge.ask, asked[digest], control))

        _run([partial(settle, each) for each in asked if kept.get(each) is None], judge.at_once, control, "scoring")
        return [settle(digest, control) for digest in digests]

    def close(self) -> None:
        judges, self._judges, self._seats = self._judges, {}, None
        for judge in judges.values():
            judge.close()

    def _judge(self, reward: RewardSettings) -> LocalJudge | RemoteJudge:
        self.configure(self._settings)  # It may be used again after it was closed.
        return self._judges[reward.name]

    def _seat(self, reward: RewardSettings) -> LocalJudge | RemoteJudge:
        return RemoteJudge(reward) if reward.url else LocalJudge(self._settings.judge_model(reward), self._verdicts)


class _Reports(Control):
    """Carries to the waiting thread each event, each failure, and a None for each job done."""

    def __init__(self) -> None:
        self.queue = SimpleQueue[Event | BaseException | None]()

    def emit(self, event: Event) -> None:
        self.queue.put(event)


def _run(jobs: list[Callable[[Control], object]], at_once: int, control: Control, activity: str = "") -> None:
    """On threads that hold up neither a pause nor an exit. After a failure or a stop, no further job begins."""
    waiting, reports, done = deque(jobs), _Reports(), 0

    def work() -> None:
        while True:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                job(reports)
            except (Exception, Interrupted) as error:
                waiting.clear()
                reports.queue.put(error)
            else:
                reports.queue.put(None)

    try:
        for _ in jobs[:at_once]:
            threading.Thread(target=work, daemon=True).start()
        while done < len(jobs):
            control.poll()
            try:
                report = reports.queue.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(report, BaseException):
                raise report
            done += report is None
            if report or activity:
                control.emit(report or Progress(activity, done, len(jobs)))
    finally:
        waiting.clear()
