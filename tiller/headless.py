"""Training without the app: a line per step."""

import contextlib
import time
from pathlib import Path
from typing import TextIO

from engine.errors import InputError, RewardError, TillerError
from engine.events import Event, Notice, Printed, Progress
from engine.records import Figures
from engine.trainer import Control
from sessions.messages import Diagnosed, EditAnswered, Evaluated, StepFinished, Stop
from sessions.outside_edits import changed_originals
from sessions.runner import Runner
from sessions.session import RunState, Session
from sessions.signals import on_termination
from sessions.sweep import Sweep
from sessions.wording import describe_evaluation, number, own_figures, printable, remark_on_step

_SECONDS_BETWEEN_LOOKS = 2.0


def describe_step(metrics: Figures, steps: int) -> str:
    reward = f"  reward {number(metrics['reward'], '.3f')}" if "reward" in metrics else ""
    kl = "" if metrics.get("kl") is None else f"  kl {number(metrics['kl'], '.4f')}"
    length = f"  length {metrics['length']:.1f}" if "length" in metrics else ""
    tied = f"  tied {metrics['tied_fraction']:.0%}" if "tied_fraction" in metrics else ""
    return (
        f"step {metrics['step']}/{steps}{reward}  loss {number(metrics['loss'], 'z.4f')}{own_figures(metrics)}"
        f"  grad {number(metrics['grad_norm'], '.3g')}{kl}{length}{tied}"
        f"  {metrics['seconds']:.2f} s"
    )


class Printer(Control):
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # Whoever was reading has gone; the run need not.
            print(printable(text), file=self._stream, flush=True)

    def say_once(self, text: str) -> None:
        if text and text not in self._said:
            self._said.add(text)
            self.say(text)

    def emit(self, event: Event) -> None:
        match event:
            case Notice(text) | EditAnswered(_, text):
                self.say_once(text)
            case Progress(activity, done, total) if event.is_loading:
                self.say_once(f"{activity}: {10 * done // total * 10}% of {total}" if total else activity)
            case Diagnosed(step, finding):
                self.say(f"! step {step}  {' '.join(finding.sentences())}")
            case Evaluated(figures):
                self.say(f"step {figures['step']}  {describe_evaluation(figures)}")


def sweep_headless(sweep: Sweep) -> None:
    printer, folders = Printer(), [session.folder for session in sweep.sessions]
    for session in sweep.unfinished:
        printer.say(f"Run {folders.index(session.folder) + 1} of {len(folders)}.")
        train_headless(session, sweep)
    printer.say(f"{sweep.name} is finished. See it with: tiller compare {sweep.folder}")


def train_headless(session: Session, sweep: Sweep | None = None) -> None:
    """Printing is on this thread and training on the runner's, so a stalled reader does not stall the run."""
    printer, runner = Printer(), Runner(session, attended=False)
    settings = session.settings
    printer.say(f"{session.name}: {settings.method.name} on {settings.subject}, in {session.folder}")
    with on_termination(lambda signal_name: runner.send(Stop(f"stopped by {signal_name}"))):
        runner.start()
        try:
            _follow(runner, session, printer)
        finally:
            runner.send(Stop())
            runner.wait()
    status = session.status()
    if isinstance(runner.error, InputError):
        raise runner.error
    saved = max(session.checkpoints.steps(), default=0)
    going_on = f"Saved at step {saved}. Go on with: tiller resume {(sweep or session).folder}"
    if runner.error:
        mend = " --reload-rewards" if session.revision.origins and isinstance(runner.error, RewardError) else ""
        raise TillerError(f"{runner.error}\n{going_on}{mend}") from runner.error
    if status.state is RunState.PAUSED:
        raise TillerError(f"Paused, as train.pause_on asks. {status.reason}\n{going_on}")
    if status.state is not RunState.FINISHED:
        raise TillerError(f"The run was {status.reason or 'stopped'}. {going_on}")
    printer.say(f"Finished at step {session.steps_done}.")


def _follow(runner: Runner, session: Session, printer: Printer) -> None:
    next_look, ended = 0.0, False
    while not ended:
        ended = runner.wait(0.1)
        for event in runner.events.collect():
            if isinstance(event, StepFinished):
                printer.say(describe_step(event.metrics, session.settings.train.steps))
                printer.say_once(remark_on_step(event.metrics))
            elif isinstance(event, Printed):
                printer.say_once(f"What rewards print goes to {session.reward_log_path}.")
            else:
                printer.emit(event)
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            for path in changed_originals(session).paths:
                printer.say_once(_offer(path))


def _offer(path: Path) -> str:
    return f"{path} has changed, and the run still uses its own copy. To take the change, resume with --reload-rewards."
