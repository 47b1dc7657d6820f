"""Training without the app: a line per step."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from engine.core.commands import command
from engine.core.errors import InputError, RewardError, TillerError
from engine.core.events import Printed, Progress
from engine.trainer import Build, build_trainer
from sessions.editing.outside_edits import changed_originals
from sessions.formatting.wording import remark_on_step
from sessions.link.attaching import Attachment, attach
from sessions.link.messages import Resume, StatusChanged, StepFinished, Stop
from sessions.running.runner import Runner
from sessions.running.signals import on_termination
from sessions.store.home import all_sessions
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from tiller.output.printing import Printer, UnhurriedPrinter, describe_step

__all__ = ["Printer", "describe_step", "queue_headless", "sweep_headless", "train_headless"]

_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_TO_PRINT_THE_REST = 2.0
_STEPS_TIMED = 9
# The process that has a sweep takes a moment to go from one of its runs to the next.
_SECONDS_BETWEEN_RUNS = 1.0


def sweep_headless(sweep: Sweep, build: Build = build_trainer) -> None:
    queue_headless([sweep], build)


def queue_headless(runs: list[Run], build: Build = build_trainer) -> None:
    """One after another. It goes on past a run that fails or was removed, and ends at one that is stopped."""
    queue = [_Waiting(session, isinstance(run, Sweep)) for run in runs for session in sessions_of(run)]
    # Where another process leads, the runs before its current one have had their turn.
    first = next((at for at, each in enumerate(queue) if each.queued.is_locked()), 0) if len(runs) == 1 else 0
    failures: dict[str, TillerError] = {}
    tried, was_attached = 0, False
    with _supervised(build) as supervisor:
        for at, waiting in list(enumerate(queue))[first:]:
            if was_attached:
                time.sleep(_SECONDS_BETWEEN_RUNS)
            if (session := waiting.find()) is None:
                supervisor.printer.say(f"{waiting.queued.name} is gone, so it is passed over.")
                continue
            if session.folder != waiting.queued.folder:
                supervisor.printer.say(f"{waiting.queued.name} is now {session.name}.")
            if session.status().state is RunState.FINISHED:
                continue
            supervisor.printer.say(f"Run {at + 1} of {len(queue)}.")
            tried += 1
            try:
                supervisor.train(session, waiting.run_of(session))
            except TillerError as error:
                if supervisor.was_stopped(session):
                    raise TillerError("\n".join([*_described(failures), str(error)])) from error
                failures[session.name] = error
                supervisor.printer.say(f"{session.name} failed: {error}")
            was_attached = supervisor.was_attached
        if failures:
            is_bad_input = len(failures) == tried and all(isinstance(each, InputError) for each in failures.values())
            report = [f"{len(failures)} of {len(queue)} runs failed.", *_described(failures)]
            raise (InputError if is_bad_input else TillerError)("\n".join(report))
        kept = [each.run_of(session) for each in queue if (session := each.find())]
        if names := {run.folder: run.name for run in kept}:
            subject = f"{kept[0].name} is" if len(names) == 1 else f"All {len(kept)} runs are"
            supervisor.printer.say(f"{subject} finished. See it with: {command('tiller', 'compare', *names)}")


class _Waiting:
    """A session in a queue, which may be renamed or removed before its turn."""

    def __init__(self, queued: Session, is_of_sweep: bool) -> None:
        self.queued, self._is_of_sweep = queued, is_of_sweep
        self._place, self._created = queued.folder.stat(), queued.entries[0]

    def find(self) -> Session | None:
        if self._is(session := Session(self.queued.folder)):
            return session
        return next(filter(self._is, all_sessions()), None)

    def run_of(self, session: Session) -> Run:
        return (self._is_of_sweep and Sweep.around(session)) or session

    def _is(self, session: Session) -> bool:
        """A folder keeps its number on the disk when it is renamed, but a new one may be given a removed one's."""
        try:
            return os.path.samestat(session.folder.stat(), self._place) and session.entries[0] == self._created
        except (OSError, InputError):
            return False


def _described(failures: dict[str, TillerError]) -> list[str]:
    return [f"{name}: {error}" for name, error in failures.items()]


def train_headless(session: Session, sweep: Sweep | None = None, build: Build = build_trainer) -> None:
    with _supervised(build) as supervisor:
        supervisor.train(session, sweep or session)


class _Supervisor:
    def __init__(self, build: Build) -> None:
        self.printer, self._build = UnhurriedPrinter(), build
        self.signal_name, self._has_let_go = "", False
        self._driver: Runner | Attachment | None = None

    @property
    def was_attached(self) -> bool:
        return isinstance(self._driver, Attachment)

    def was_stopped(self, session: Session) -> bool:
        """On purpose, or else it is in other hands. Either way the next run is not to start."""
        if self.signal_name or self._has_let_go or (self._driver and not self._driver.error and session.is_locked()):
            return True
        return session.journal.path.is_file() and session.status().state is RunState.STOPPED

    def train(self, session: Session, run: Run) -> Runner | Attachment:
        """It attaches, if another process is training the session."""
        settings, driver = session.settings, attach(session) or Runner(session, attended=False, build=self._build)
        self.printer.say(f"{session.name}: {settings.method.name} on {settings.subject}, in {session.folder}")
        self._driver = driver
        if isinstance(driver, Runner):
            driver.start()
        else:
            self.printer.say("Attached to the process that has it. Ctrl-C saves and stops the run.")
            driver.send(Resume())
        try:
            if self.signal_name:
                self.stop(self.signal_name)
            _follow(driver, session, self.printer)
        finally:
            driver.send(Stop()) if isinstance(driver, Runner) else driver.let_go()
            driver.wait()
        _check_finished(session, run, driver.error)
        self.printer.say(f"Finished at step {session.steps_done}.")
        return driver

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


@contextmanager
def _supervised(build: Build) -> Iterator[_Supervisor]:
    supervisor = _Supervisor(build)
    with on_termination(supervisor.stop, supervisor.hang_up):
        try:
            yield supervisor
        finally:
            while not supervisor.printer.close(_SECONDS_TO_PRINT_THE_REST):
                if supervisor.signal_name:  # All is saved, and nobody is reading.
                    os._exit(1)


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
        raise TillerError(f"Paused, as train.pause_on asks. {status.reason}\n{going_on}")
    raise TillerError(f"The run was {status.reason or 'stopped'}. {going_on}")


def _follow(driver: Runner | Attachment, session: Session, printer: Printer) -> None:
    next_look, ended, has_trained, recent_seconds = 0.0, False, False, deque[float](maxlen=_STEPS_TIMED)
    seconds_per_evaluation = 0.0
    while not ended:
        ended = driver.wait(0.1)
        for event in driver.events.collect():
            if isinstance(event, Progress) and event.activity == "evaluating":
                seconds_per_evaluation = event.seconds
            if isinstance(event, StepFinished):
                recent_seconds.append(event.metrics["seconds"])
                train = session.settings.train
                evaluating = seconds_per_evaluation * train.evaluations_from(event.metrics["step"])
                printer.say(describe_step(event.metrics, train.steps, median(recent_seconds), evaluating))
                printer.say_once(remark_on_step(event.metrics))
            elif isinstance(event, Printed):
                printer.say_once(f"What rewards print goes to {session.reward_log_path}.")
            elif isinstance(event, StatusChanged):
                has_trained |= event.status.state is RunState.TRAINING
                # The app that has it would wait for a person.
                is_over = event.status.state is RunState.FINISHED or (has_trained and bool(event.status.reason))
                ended |= is_over and isinstance(driver, Attachment) and event.status.state is not RunState.STOPPED
            else:
                printer.emit(event)
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            for path in changed_originals(session).paths:
                printer.say_once(_offer(path))


def _offer(path: Path) -> str:
    return f"{path} has changed, and the run still uses its own copy. To take the change, resume with --reload-rewards."
