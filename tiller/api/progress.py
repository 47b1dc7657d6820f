"""Trains a session while the caller waits, with a progress bar."""

import sys

from tqdm.auto import tqdm

from engine.core.errors import TillerError
from engine.core.events import Event, Progress
from sessions.link.attaching import attach
from sessions.link.messages import Evaluated, StepFinished, Stop
from sessions.running.runner import Runner
from sessions.store.home import command_on
from sessions.store.session import RunState, Session
from tiller.output.printing import Printer

_SHOWN = ("reward", "loss", "accuracy", "episode_return")
_SECONDS_BETWEEN_LOOKS = 0.1


class _AboveTheBar(Printer):
    def say(self, text: str) -> None:
        with tqdm.external_write_mode(file=sys.stderr):
            super().say(text)


def train_to_the_end(session: Session, shows_progress: bool) -> None:
    """A stop or pause from elsewhere ends it early. An interrupt saves the run, and is raised again."""
    if session.is_locked() and (attachment := attach(session)):
        attachment.let_go()
        raise TillerError(
            f"{session.name} is training in another process. Stop it first: {command_on(session, 'stop')}"
        )
    runner, printer = Runner(session, attended=False), _AboveTheBar(sys.stderr)
    with tqdm(
        desc=session.name,
        total=session.settings.train.steps,
        initial=session.steps_done,
        unit="step",
        disable=not shows_progress,
    ) as bar:

        def show(event: Event) -> None:
            if isinstance(event, StepFinished):
                bar.total = session.settings.train.steps
                bar.set_postfix(
                    {key: event.metrics[key] for key in _SHOWN if event.metrics.get(key) is not None}, refresh=False
                )
                bar.update(event.metrics["step"] - bar.n)
            elif isinstance(event, Progress) and event.is_loading:
                bar.set_postfix_str(event.activity)
            elif shows_progress or not isinstance(event, Progress | Evaluated):
                printer.emit(event)

        runner.start()
        try:
            has_ended = False
            while not has_ended:
                has_ended = runner.wait(_SECONDS_BETWEEN_LOOKS)
                for event in runner.events.collect():
                    show(event)
        finally:
            runner.send(Stop("interrupted"))
            runner.wait()
    if runner.error:
        raise runner.error
    if (status := session.status()).state is not RunState.FINISHED:
        printer.say(f"{session.name} is {status.state} at step {session.steps_done}. {status.reason}".strip())
