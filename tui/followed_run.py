"""What the app knows of the session on screen.

Finished steps are read from the session's logs, so a run looks the same whether it trains in this process,
in another, or not at all. A runner's events add what is not on disk yet.
"""

import time
from collections import deque
from collections.abc import Callable
from itertools import chain
from statistics import fmean, median

from engine.core.errors import TillerError
from engine.core.events import Event, GroupsUpdated, HeldOutUpdated, Progress
from engine.core.records import Group, Metrics, Question
from engine.settings import Settings
from sessions.diagnoses.findings import Finding, Watch, in_order
from sessions.link import messages
from sessions.link.attaching import Attachment, attach
from sessions.link.messages import Command, EditAnswered, Evaluate, Pause, Resume, StatusChanged, Step, Stop
from sessions.rollouts.following import Tail
from sessions.running.runner import Runner
from sessions.running.stopwatch import PHASES
from sessions.store.revisions import Edit, Revision
from sessions.store.session import RunState, Session, Status
from sessions.store.sweep import Run
from tui.history import History

_SECONDS_BETWEEN_STATUS_CHECKS = 1.0


class FollowedRun:
    def __init__(self, session: Session, attaches: bool, opened: Run) -> None:
        """One that `attaches` takes control of a run in another process, where another only watches.

        `opened` is what it was opened as. A sweep goes on to its next session.
        """
        self.session, self.attaches, self.opened = session, attaches, opened
        # Asked before anything that would load a model in this process.
        self.may_load: Callable[[], bool] = lambda: True
        self.status = session.status()
        # As of the last refresh. Panes are also drawn between refreshes, when the folder may be gone.
        self.revisions = session.revisions
        self.has_rewards, self.writes = session.settings.method.needs.rewards, session.settings.method.writes
        self.answered: messages.Answered | None = None
        self.progress = Progress("")
        self._progress_came = self.seconds_per_evaluation = 0.0
        self.unfinished: list[Group] = []
        self.being_evaluated: list[Group] = []
        self.peak_memory_bytes = 0
        self.has_run = self.was_attached = False
        self.wants_pause = False
        self.load_error: TillerError | None = None
        self._runner: Runner | Attachment | None = None
        self._held: tuple[int | None, Metrics | None, Metrics | None]
        self._awaits_answer = False
        self._next_status_check = 0.0
        self._forget_logs()
        self._read_logs()
        if attaches:
            self._attach()

    @property
    def revision(self) -> Revision:
        return self.revisions[-1]

    @property
    def settings(self) -> Settings:
        return self.revision.settings

    @property
    def steps_done(self) -> int:
        return int(self.last_metrics["step"]) if self.last_metrics else 0

    @property
    def seconds_per_step(self) -> float | None:
        return median(self._recent_seconds) if self._recent_seconds else None

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        """The mean of the last few steps, for the phases that took any time."""
        recent = [phases for phases in self._recent_phases if phases]
        names = dict.fromkeys(chain(PHASES.values(), *recent))
        means = {name: fmean(phases.get(name, 0) for phases in recent) for name in names if recent}
        return {name: seconds for name, seconds in means.items() if seconds}

    @property
    def is_training(self) -> bool:
        return self.status.state is RunState.TRAINING

    @property
    def has_runner(self) -> bool:
        return self._runner is not None

    @property
    def is_attached(self) -> bool:
        return isinstance(self._runner, Attachment)

    @property
    def error(self) -> TillerError | None:
        """What has failed or paused a run in this process."""
        return self.load_error or (self._runner.error if isinstance(self._runner, Runner) else None)

    @property
    def seconds_evaluating(self) -> float | None:
        """None unless it is."""
        is_evaluating = self.progress.activity == "evaluating" and self.has_runner
        return self.progress.seconds + time.monotonic() - self._progress_came if is_evaluating else None

    def holds(self, run: Run) -> bool:
        return run.folder in (self.session.folder, self.opened.folder)

    def figures_at(self, step: int | None) -> tuple[Metrics | None, Metrics | None]:
        """A step's metrics, and the last evaluation up to it. None is the latest step."""
        if step is None or step >= self.steps_done:
            return self.last_metrics, self.last_evaluation
        if self._held[0] != step:
            earlier = [row for row in self.session.evaluation_rows() if row["step"] <= step]
            self._held = step, next(self.session.metrics.at(step), None), earlier[-1] if earlier else None
        return self._held[1:]

    def send(self, command: Command) -> None:
        """A stored session gets a runner with the first command that needs one."""
        if not self._runner and isinstance(command, Resume | Step | Edit | Question | Evaluate):
            self._attach()
        if isinstance(command, Resume | Step | Question | Evaluate) and not (self.is_attached or self.may_load()):
            return
        self._awaits_answer |= isinstance(command, Edit)
        self.answered = None if isinstance(command, Question) else self.answered
        if isinstance(command, Pause | Resume | Step):
            self.wants_pause = isinstance(command, Pause)
        if runner := self._runner:
            runner.send(command)
        elif isinstance(command, Resume | Step | Edit | Question | Evaluate):
            self.has_run, self.was_attached, self.load_error = True, False, None
            self._runner = Runner(self.session, attended=True, first=command)
            self._runner.start()
            if isinstance(command, Resume | Step):
                self.status, self.progress = Status(RunState.TRAINING), Progress("opening the session")

    def refresh(self) -> list[Event]:
        """Catch up, and give the events that came meanwhile."""
        events = self._collect_events()
        for event in events:
            match event:
                case StatusChanged(status):
                    self.status = status
                case Progress():
                    self.progress, self._progress_came = event, time.monotonic()
                    self.seconds_per_evaluation = event.seconds or self.seconds_per_evaluation
                case HeldOutUpdated(groups):
                    self.being_evaluated = groups
                case GroupsUpdated(groups):
                    self.unfinished = groups
                case messages.Answered():
                    self.answered = event
                case messages.StepFinished(_, memory):
                    self.peak_memory_bytes = memory
        self.revisions = self.session.revisions
        self._read_logs()
        if self.unfinished and self.unfinished[0].step <= self.steps_done:
            self.unfinished = []
        if not self._runner and not self.load_error and time.monotonic() >= self._next_status_check:
            self._next_status_check = time.monotonic() + _SECONDS_BETWEEN_STATUS_CHECKS
            self.status = self.session.status()
            if self.attaches and self.is_training:
                self._attach()
        return events

    def close(self) -> None:
        """Stop and save, which waits for the token or micro-batch in hand. A run in another process goes on."""
        self.attaches = False
        if runner := self._runner:
            runner.let_go() if isinstance(runner, Attachment) else runner.send(Stop())
            runner.wait()

    def hand_over(self) -> Runner | Attachment | None:
        """From here on, the runner is the caller's to see to. Safe from any thread."""
        runner, self._runner, self.attaches = self._runner, None, False
        return runner

    def _attach(self) -> None:
        if attachment := attach(self.session):
            self._runner, self.load_error = attachment, None
            self.has_run = self.was_attached = True

    def _collect_events(self) -> list[Event]:
        if (runner := self._runner) is None:
            return []
        ended = runner.wait(0)
        events = runner.events.collect()
        self._awaits_answer &= not any(isinstance(event, EditAnswered) for event in events)
        if ended:
            error, self._runner, self.being_evaluated = runner.error, None, []
            if self._awaits_answer:
                self._awaits_answer = False
                return [EditAnswered(False, str(error or "The run has stopped."))]
            statuses = [self.status, *(event.status for event in events if isinstance(event, StatusChanged))]
            self.load_error = error if statuses[-1].state is RunState.FAILED else None
        return events

    def _forget_logs(self) -> None:
        self._metrics, self._evaluations = Tail(self.session.metrics), Tail(self.session.evaluations)
        self.history, self._watch = History(), Watch()
        self._held = None, None, None
        self.findings: list[Finding] = []
        self.last_metrics: Metrics | None = None
        self.last_evaluation: Metrics | None = None
        self._recent_seconds: deque[float] = deque(maxlen=9)
        self._recent_phases: deque[dict[str, float]] = deque(maxlen=9)

    def _read_logs(self) -> None:
        if self._metrics.was_cut() or self._evaluations.was_cut():  # Recovery from a crash went back.
            self._forget_logs()
        # Evaluations first: one is written after its step, which is then sure to be read too.
        evaluations, row = list(map(self.session.with_success, self._evaluations.new_rows())), None
        for row, is_evaluation in in_order(self._metrics.new_rows(), iter(evaluations)):
            if is_evaluation:
                self.history.add_evaluation(row)
                self._watch.add_evaluation(row)
                self.last_evaluation = row
            else:
                self.history.add_step(row)
                self._watch.add_step(row)
                self._recent_seconds.append(row["seconds"])
                self._recent_phases.append(row.get("seconds_by_phase", {}))
                self.last_metrics = row
        if row:
            self.findings = self._watch.findings()
