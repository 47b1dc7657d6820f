"""A run's judges. Nothing is loaded or called until a verdict is wanted that the session does not hold."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import mode

from PIL import Image

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.core.events import Event, Progress
from engine.core.records import Group
from engine.data.previews import preview
from engine.rewards.judge.local import LocalJudge
from engine.rewards.judge.questions import Images, Verdict, question_about
from engine.rewards.judge.remote import RemoteJudge
from engine.rewards.judge.verdicts import Verdicts, digest_of
from engine.settings import RewardSettings, Settings
from engine.workers.worker import POLL_SECONDS


class Judges:
    def __init__(self, settings: Settings) -> None:
        self._verdicts = Verdicts(settings.session_folder)
        self._judges: dict[str, LocalJudge | RemoteJudge] = {}
        self._configured: object = None
        self._shown: dict[str, bytes] = {}
        # By a judge's name, why each of its questions had no score. None once one has had.
        self._unanswered: dict[str, dict[str, str] | None] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """A model that still judges stays loaded."""
        self._settings = settings
        if self._configured != settings.judges:
            before, self._judges = self._judges, {each.name: self._new_judge(each) for each in settings.judges}
            self._configured, self._unanswered = settings.judges, {}
            for judge in before.values():
                judge.close()

    def prepare(self, reward: RewardSettings, control: Control) -> None:
        """So that a missing model or key shows before the first step."""
        _run([self._judge(reward).prepare], 1, control)

    def show(self, groups: list[Group], images: Iterable[Iterable[Image.Image]]) -> list[Group]:
        """The groups with their images named. Judges see those until the next call, and any that the session has."""
        if not any(judge.show_images for judge in self._settings.judges):
            return groups
        files = [[preview(image) for image in own] for own in images]
        self._shown = dict(chain(*files))
        return [replace(group, images=[name for name, _ in own]) for group, own in zip(groups, files, strict=True)]

    def verdicts(self, reward: RewardSettings, groups: list[Group], control: Control) -> list[Verdict]:
        judge, kept = self._judge(reward), self._verdicts
        digests, asked = [], {}
        for group in groups:
            names = group.images if reward.show_images else []
            for rollout in group.rollouts:
                question = question_about(reward, self._settings.data, group, rollout)
                digests.append(digest_of([judge.identity, question, *names]))
                asked[digests[-1]] = question, names
        settled = {digest: verdict for digest in asked if (verdict := kept.get(digest))}

        def settle(digest: str, control: Control) -> None:
            question, names = asked[digest]
            settled[digest] = kept.get_or_ask(digest, lambda: judge.ask(question, self._images(names), control))

        _run([partial(settle, each) for each in asked if each not in settled], judge.at_once, control, "scoring")
        if any(verdict.score is not None for verdict in settled.values()):
            self._unanswered[reward.name] = None
        elif (reasons := self._unanswered.setdefault(reward.name, {})) is not None:
            reasons |= {digest: verdict.reason for digest, verdict in settled.items()}
        return [settled[digest] for digest in digests]

    def check_answers(self, least: int = 1) -> None:
        """Fails if a judge has been asked that many questions, and has scored none. They will be asked afresh."""
        for name, reasons in self._unanswered.items():
            if reasons and len(reasons) >= least:
                self._verdicts.forget(list(reasons))
                self._unanswered[name], commonest = {}, mode(reasons.values())
                raise RewardError(
                    f"Reward '{name}' failed: its judge gave no verdict on any of {len(reasons)} texts. {commonest}"
                )

    def close(self) -> None:
        judges, self._judges, self._configured = self._judges, {}, None
        for judge in judges.values():
            judge.close()

    def _images(self, names: list[str]) -> Images:
        folder = Path(self._settings.session_folder or "", "images")
        try:
            return [(name, self._shown.get(name) or (folder / Path(name).name).read_bytes()) for name in names]
        except OSError as error:
            raise RewardError(f"the image {error.filename} cannot be read for it: {error.strerror}") from error

    def _judge(self, reward: RewardSettings) -> LocalJudge | RemoteJudge:
        self.configure(self._settings)  # It may be used again after it was closed.
        return self._judges[reward.name]

    def _new_judge(self, reward: RewardSettings) -> LocalJudge | RemoteJudge:
        if reward.url:
            return RemoteJudge(reward)
        return LocalJudge.shared(self._settings.judge_model(reward), self._verdicts)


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
                report = reports.queue.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            if isinstance(report, BaseException):
                raise report
            done += report is None
            if report or activity:
                control.emit(report or Progress(activity, done, len(jobs)))
    finally:
        waiting.clear()
