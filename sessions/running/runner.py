"""Drives a session on one worker thread, where every MLX call happens. Commands go in and events come out."""

import contextlib
import queue
import sys
import threading
import time
import traceback

from engine.core.control import Control, Interrupted, Relay
from engine.core.errors import InputError, TillerError, explain
from engine.core.events import Event, GroupsUpdated, ImageShown, Notice, Printed, Progress
from engine.core.records import Group, Question
from engine.host.secrets import without_secrets
from engine.trainer import Build, build_trainer
from sessions.diagnoses.findings import STUCK, Finding
from sessions.editing.edits import CheckedEdit, check_edit, commit_live, reopen
from sessions.link.messages import (
    Answered,
    Checkpoint,
    Command,
    Diagnosed,
    EditAnswered,
    Evaluate,
    Left,
    Mailbox,
    Pause,
    Resume,
    StatusChanged,
    Step,
    Stop,
)
from sessions.link.serving import Server
from sessions.running.machine import Wakefulness, device_failure, shortage
from sessions.running.progression import Progression
from sessions.store.revisions import Edit
from sessions.store.session import CUT_OFF, RunState, Session, Status
from sessions.store.writer import SessionMoved, Writer

# MLX walks a step's graph recursively, and macOS gives a thread only a small stack by default.
_STACK_BYTES = 64 << 20
# Of one step, after failures of the GPU that may pass.
_MOST_RETRIES = 2


class Runner(Control):
    """An `attended` runner waits for commands when it fails or finishes. Another ends, unless a person paused it.

    `first` is what it does first: train on, take one step, or only apply an edit, answer or evaluate, and wait.
    """

    def __init__(
        self,
        session: Session,
        attended: bool,
        first: Resume | Step | Edit | Question | Evaluate | None = None,
        build: Build = build_trainer,
    ) -> None:
        self._build = build
        self.events = Mailbox()
        self.error: TillerError | None = None
        self._session, self._attended = session, attended
        self._first = Resume() if first is None else first
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tiller-runner")
        self._writer = Writer(session)
        self._server, self._wakefulness = Server(session, self.send), Wakefulness()
        self._progression: Progression
        self._status = Status(RunState.READY)
        self._stop: Stop | None = None
        self._accepted: CheckedEdit | None = None
        self._errand = first if isinstance(first, Question | Evaluate) else None
        self._diagnosed: list[Finding] = []
        self._unfinished: list[Group] = []
        self._single_step = self._is_held = self._has_stopped = False
        self._seconds_held, self._retries = 0.0, 0

    def start(self) -> None:
        usual = threading.stack_size(_STACK_BYTES)
        self._thread.start()
        threading.stack_size(usual)

    def send(self, command: Command) -> None:
        """Safe from any thread, and from a signal handler."""
        if isinstance(command, Stop):
            self._stop = self._stop or command
        self._commands.put(command)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the runner has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def go_on_alone(self) -> None:
        """Its terminal has gone away. Safe from any thread."""
        self._attended = False
        self.send(Left(was_cut_off=True))

    def emit(self, event: Event) -> None:
        if isinstance(event, ImageShown):
            self._writer.keep_image(event)
            return
        if isinstance(event, Printed):
            self._writer.append_printed(self._session.steps_done + 1, event)
        elif isinstance(event, Diagnosed):
            self._diagnosed.append(event.finding)
        elif isinstance(event, GroupsUpdated) and all(each.finish for group in event.groups for each in group.rollouts):
            self._unfinished = event.groups
        self.events.put(event)
        self._server.publish(event)

    def poll(self) -> None:
        held_since = time.perf_counter()
        while self._status.state is not RunState.TRAINING or not self._commands.empty():
            self._obey(self._commands.get())
        self._seconds_held += time.perf_counter() - held_since

    def _clock(self) -> float:
        return time.perf_counter() - self._seconds_held

    def _run(self) -> None:
        try:
            with self._writer, contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(self._server.accepting())
                except OSError as error:
                    self.emit(Notice(f"Nothing can attach to this run, as its socket could not be made: {error}."))
                self._open()
                self._progression = Progression(self._writer, self, self._clock, self._build)
                stack.callback(self._progression.close)
                self._drive()
        except Interrupted:
            pass
        except Exception as error:
            self._keep_error(error)
            self.emit(StatusChanged(Status(RunState.FAILED, str(self.error))))
        self._wakefulness.keep(False)
        self._server.close(self.error)  # Only now, so that whoever hears of it finds the session free.
        if device := sys.modules.get("engine.host.device"):  # Absent if no model was ever loaded.
            device.release_thread()

    def _open(self) -> None:
        edit = self._first if isinstance(self._first, Edit) else Edit()
        checked = reopen(self._writer, edit, _TrialControl(self))
        if checked or edit is self._first:
            self.emit(EditAnswered(True, checked.summary if checked else "Nothing changed."))
        if edit is self._first or self._errand:
            self._status = self._session.status()
            if self._status.state is RunState.TRAINING:  # A crashed run's last word.
                self._status = Status(RunState.PAUSED)
            self.emit(StatusChanged(self._status))
        else:
            self._single_step = isinstance(self._first, Step)
            self._enter("started", RunState.TRAINING)

    def _drive(self) -> None:
        while True:
            try:
                try:
                    self._run_errand()
                    self.poll()
                    self._work()
                except Interrupted:
                    self._set_step_aside()
            except Exception as error:
                self._fail(error)
            if self._has_stopped or self._status.state is RunState.FAILED or not self._is_needed:
                return

    @property
    def _is_watched(self) -> bool:
        return self._attended or self._server.has_clients

    @property
    def _is_needed(self) -> bool:
        if self._status.state is RunState.FINISHED:
            return self._attended  # Not for those attached: a sweep has its next run to go on to.
        return self._status.state is RunState.TRAINING or self._is_watched or self._is_held

    def _set_step_aside(self) -> None:
        self._has_stopped = (stop := self._stop) is not None
        self._progression.abandon_step()
        self._progression.checkpoint()
        self._apply_accepted_edit()
        # A run that was not training keeps its reason: a failure, or that it is finished.
        if stop and (self._is_held or self._status in (Status(RunState.TRAINING), Status(RunState.PAUSED))):
            self._enter("stopped", RunState.STOPPED, stop.reason)

    def _work(self) -> None:
        progression = self._progression
        if progression.is_finished:
            progression.checkpoint()
            self._enter("stopped", RunState.FINISHED, "reached train.steps")
        elif progression.advance():
            self._unfinished, self._retries = [], 0
            train, done = self._session.settings.train, progression.steps_done
            is_scheduled = self._is_watched and train.pause_every and done % train.pause_every == 0
            if (self._single_step or is_scheduled) and done < train.steps:
                self._obey(Pause())
        self._pause_if_diagnosed()

    def _pause_if_diagnosed(self) -> None:
        """A run is told to be stuck at once, and paused only if that lasts."""
        begun, self._diagnosed = [each for each in self._diagnosed if each.name != STUCK], []
        findings = [*filter(None, [self._progression.has_just_proved_stuck()]), *begun]
        wanted = self._session.settings.train.pause_on
        finding = next((each for each in findings if each.name in wanted or "all" in wanted), None)
        if finding and not self._progression.is_finished:
            self._progression.checkpoint()
            self._enter("paused", RunState.PAUSED, " ".join(finding.sentences()[: 3 if finding.name == STUCK else 2]))

    def _run_errand(self) -> None:
        errand, self._errand = self._errand, None
        if errand is None:
            return
        self.emit(GroupsUpdated([]))
        try:
            if isinstance(errand, Question):
                self.emit(Answered(errand, self._progression.answer(errand, _TrialControl(self))))
            else:
                self._progression.evaluate_now(_TrialControl(self))
        except Exception as error:  # The run is none the worse for it.
            self.emit(Answered(errand, [], explain(error)) if isinstance(errand, Question) else Notice(explain(error)))
        self.emit(Progress(""))

    def _obey(self, command: Command) -> None:
        is_training = self._status.state is RunState.TRAINING
        match command:
            case Stop():
                raise Interrupted
            case Pause() if is_training:
                self._hold()
            case Left(was_cut_off) if is_training:
                if was_cut_off and self._session.settings.train.on_disconnect == "pause":
                    self._hold(CUT_OFF)
            case Left() if not self._is_needed:
                raise Interrupted
            case Resume() | Step():
                self._single_step = isinstance(command, Step)
                if not is_training and self._status.state is not RunState.FINISHED:
                    self.error, self._retries = None, 0
                    self._enter("continued", RunState.TRAINING)
            case Checkpoint():
                self._progression.checkpoint()
                self.emit(Notice(f"Saved step {self._progression.steps_done}."))
            case Edit():
                self._consider(command)
            case Question() | Evaluate():
                self._errand = command
                raise Interrupted  # The step in hand may have the model half way through something.

    def _hold(self, reason: str = "") -> None:
        self._enter("paused", RunState.PAUSED, reason)
        self._is_held = True
        self._progression.checkpoint()

    def _consider(self, edit: Edit) -> None:
        """A refused edit leaves the step in hand as it is. An accepted one abandons it."""
        try:
            self._accepted = check_edit(self._session, edit, _TrialControl(self), self._unfinished)
        except InputError as error:
            self.emit(EditAnswered(False, str(error)))
            return
        if self._accepted:
            raise Interrupted
        self.emit(EditAnswered(True, "Nothing changed."))

    def _apply_accepted_edit(self) -> None:
        if self._accepted:
            commit_live(self._writer, self._accepted.proposal, self)
            checked, self._accepted = self._accepted, None
            self.emit(GroupsUpdated([]))
            self.emit(Progress(""))
            self.emit(EditAnswered(True, checked.summary))
            if self._status.state is not RunState.TRAINING and not self._progression.is_finished:
                self.error = None
                self._hold()

    def _fail(self, error: Exception) -> None:
        """With a model loaded, the cause can be mended and the run carried on."""
        self._keep_error(error)
        if self._accepted:
            self._accepted = None
            self.emit(EditAnswered(False, f"{self.error} The edit was not applied."))
        if isinstance(error, SessionMoved):  # There is nowhere to save to.
            self._enter("stopped", RunState.FAILED, str(self.error))
            return
        failure, can_go_on = device_failure(error), self._save_and_go_back()
        is_training = self._status.state is RunState.TRAINING
        if failure and failure.may_pass and can_go_on and is_training and self._retries < _MOST_RETRIES:
            self.emit(Notice(f"{self.error} The run is saved, and tries again."))
            self.error, self._retries = None, self._retries + 1
        elif can_go_on and self._progression.is_loaded and not (failure and failure.needs_new_process):
            self._enter("paused", RunState.PAUSED, str(self.error))
        else:
            self._enter("stopped", RunState.FAILED, str(self.error))

    def _save_and_go_back(self) -> bool:
        """Whether the trainer is at the last whole step again. That takes a device that works, and saving does not."""
        with contextlib.suppress(OSError, RuntimeError, InputError):  # The disk may be the cause.
            self._progression.checkpoint()
        try:
            self._progression.abandon_step()
        except RuntimeError:
            return False
        return True

    def _keep_error(self, error: Exception) -> None:
        """As text: a traceback's frames would carry this thread's arrays to another."""
        told = shortage(error, self._session.folder) or error
        self.error = (type(told) if isinstance(told, TillerError) else TillerError)(without_secrets(explain(told)))
        self.error.add_note(without_secrets("".join(traceback.format_exception(error))))

    def _enter(self, event: str, state: RunState, reason: str = "") -> None:
        self._status, self._is_held = Status(state, reason), False
        self._wakefulness.keep(state is RunState.TRAINING)
        with contextlib.suppress(OSError, SessionMoved):  # A full disk must not stop a pause.
            self._writer.record_status(event, self._session.steps_done, self._status)
        self.emit(StatusChanged(self._status))

    @property
    def is_stopping(self) -> bool:
        return self._stop is not None


class _TrialControl(Relay):
    """While an edit is tried or an errand run, other commands wait their turn. Only a stop cuts in."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._runner = runner

    def poll(self) -> None:
        if self._runner.is_stopping:
            raise Interrupted
