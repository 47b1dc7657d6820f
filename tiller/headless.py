"""Training without the app: a line per step."""

import os
import sys
import threading
import time
from collections import deque
from statistics import median

from engine.core.commands import command
from engine.core.errors import InputError, RewardError, TillerError
from engine.core.events import Event, Progress
from engine.trainer import Build
from sessions.link.attaching import Attachment, attach
from sessions.link.messages import Resume, StepFinished, Stop
from sessions.running.background import on_termination
from sessions.running.continuing import follow
from sessions.running.queue import RunQueue
from sessions.running.runner import Runner
from sessions.store.home import command_on
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run
from tiller.output.printing import Printer, describe_step

_SECONDS_TO_PRINT_THE_REST = 2.0
_STEPS_TIMED, _MOST_LINES_WAITING = 9, 10_000
# The process that has a sweep takes a moment to go from one of its runs to the next.
_SECONDS_BETWEEN_RUNS = 1.0


def train_headless(runs: list[Run], build: Build) -> None:
    """One after another. It goes on past a run that fails or was removed, and ends at one that is stopped."""
    supervisor = _Supervisor(build)
    with on_termination(supervisor.stop, supervisor.hang_up):
        try:
            match runs:
                case [Session() as session]:
                    supervisor.train(session, session)
                case _:
                    supervisor.train_each(RunQueue(*runs))
        finally:
            while not supervisor.printer.close(_SECONDS_TO_PRINT_THE_REST):
                if supervisor.signal_name:  # All is saved, and nobody is reading.
                    os._exit(1)


class _Supervisor:
    def __init__(self, build: Build) -> None:
        self.printer, self._build = _StepPrinter(), build
        self.signal_name, self._has_let_go = "", False
        self._driver: Runner | Attachment | None = None

    def train_each(self, queue: RunQueue) -> None:
        has_finished_one = False
        while session := queue.next(self.printer):
            self.printer.say(f"Run {queue.number_of(session)} of {len(queue)}.")
            try:
                self.train(session, queue.run_of(session))
                has_finished_one = True
            except TillerError as error:
                if self._was_stopped(session):
                    raise TillerError("\n".join([*_failures(queue), str(error)])) from error
                queue.record(session, error)
                self.printer.say(f"{session.name} failed: {error}")
            if isinstance(self._driver, Attachment):
                time.sleep(_SECONDS_BETWEEN_RUNS)
        if errors := queue.failures.values():
            is_bad_input = not has_finished_one and all(isinstance(each, InputError) for each in errors)
            report = [f"{len(errors)} of {len(queue)} runs failed.", *_failures(queue)]
            raise (InputError if is_bad_input else TillerError)("\n".join(report))
        kept = list(map(queue.run_of, queue.sessions))
        if folders := dict.fromkeys(run.folder for run in kept):
            subject = f"{kept[0].name} is" if len(folders) == 1 else f"All {len(kept)} runs are"
            self.printer.say(f"{subject} finished. See it with: {command('tiller', 'compare', *folders)}")

    def train(self, session: Session, run: Run) -> None:
        """It attaches, if another process is training the session."""
        self.printer.begin(session)
        self._driver = driver = attach(session) or Runner(session, attended=False, build=self._build)
        if isinstance(driver, Runner):
            driver.start()
        else:
            self.printer.say("Attached to the process that has it. Ctrl-C saves and stops the run.")
            driver.send(Resume())
        try:
            if self.signal_name:
                self.stop(self.signal_name)
            follow(driver, session, self.printer)
        finally:
            driver.send(Stop()) if isinstance(driver, Runner) else driver.let_go()
            driver.wait()
        _check_finished(session, run, driver.error)
        self.printer.say(f"Finished at step {session.steps_done}.")

    def stop(self, signal_name: str) -> None:
        self.signal_name = signal_name
        if isinstance(self._driver, Attachment) and signal_name != "SIGINT":
            self._driver.let_go()  # The signal is for this process, and the run is in another.
        elif self._driver:
            self._driver.send(Stop(f"stopped by {signal_name}"))

    def hang_up(self) -> None:
        if isinstance(self._driver, Attachment):
            self._has_let_go = True
            self._driver.let_go()
        elif self._driver:
            self._driver.go_on_alone()

    def _was_stopped(self, session: Session) -> bool:
        """On purpose, or else it is in other hands. Either way the next run is not to start."""
        if self.signal_name or self._has_let_go or (self._driver and not self._driver.error and session.is_locked()):
            return True
        return session.journal.path.is_file() and session.status().state is RunState.STOPPED


class _StepPrinter(Printer):
    """Prints on a thread of its own, so that a reader who stops reading holds nothing up."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)
        self._waiting: deque[str] = deque(maxlen=_MOST_LINES_WAITING)
        self._wake, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._print, daemon=True)
        self._thread.start()

    def begin(self, session: Session) -> None:
        self._session, self._seconds_per_evaluation = session, 0.0
        self._recent_seconds: deque[float] = deque(maxlen=_STEPS_TIMED)
        self.say(f"{session.name}: {session.settings.method.name} on {session.settings.subject}, in {session.folder}")

    def emit(self, event: Event) -> None:
        match event:
            case Progress("evaluating", seconds=seconds):
                self._seconds_per_evaluation = seconds
            case StepFinished(metrics):
                self._recent_seconds.append(metrics["seconds"])
                train = self._session.settings.train
                evaluating = self._seconds_per_evaluation * train.evaluations_from(metrics["step"])
                self.say(describe_step(metrics, train.steps, median(self._recent_seconds), evaluating))
        super().emit(event)

    def say(self, text: str) -> None:
        self._waiting.append(text)
        self._wake.set()

    def close(self, seconds: float) -> bool:
        """Whether everything was printed in that time."""
        self._is_closing = True
        self._wake.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _print(self) -> None:
        while self._waiting or not self._is_closing:
            self._wake.wait()
            self._wake.clear()
            while self._waiting:
                super().say(self._waiting.popleft())


def _failures(queue: RunQueue) -> list[str]:
    return [f"{name}: {error}" for name, error in queue.failures.items()]


def _way_out(session: Session) -> str:
    """The command for a run that is stuck, with a line feed."""
    if not (session.metrics.last() or {}).get("failed_completions"):
        return ""
    if session.settings.environment or any(group.answer is None for group in session.groups(session.steps_done)):
        return f"See what it writes with: {command_on(session, 'check', '--sample')}\n"
    return f"Start again with SFT first: {command('tiller', 'run', session.folder, '--sft-first')}\n"


def _check_finished(session: Session, run: Run, error: TillerError | None) -> None:
    if isinstance(error, InputError):
        raise error
    status, saved = session.status(), max(session.checkpoints.steps(), default=0)
    going_on = f"Saved at step {saved}. Go on with: {command('tiller', 'resume', run.folder)}"
    if error:
        mend = " --reload-rewards" if session.revision.origins and isinstance(error, RewardError) else ""
        raise TillerError(f"{error}\n{going_on}{mend}") from error
    if status.state is RunState.FINISHED:
        return
    if session.is_locked():
        raise TillerError(f"{session.name} is {status.state} in its own process. {status.reason}".strip())
    if status.state is RunState.PAUSED:
        raise TillerError(f"Paused, as train.pause_on asks. {status.reason}\n{_way_out(session)}{going_on}")
    raise TillerError(f"The run was {status.reason or 'stopped'}. {going_on}")
