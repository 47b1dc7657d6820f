"""`tiller chat`: a conversation with a checkpoint, beside the model that the run began with."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from engine.core.errors import InputError
from engine.core.records import Rollout
from engine.trainer import Answering
from sessions.analysis.conversation import Conversation
from sessions.analysis.results import restored
from sessions.analysis.wording import describe_scores, printable
from sessions.store.home import find_session
from tiller.commands.options import AsJson, CheckpointStep, Run
from tiller.output.printing import Printer

_COMMANDS = "/again draws another reply, /new starts afresh, /answer TEXT and /image PATH go with the next prompt."


def chat(
    name: Run,
    step: CheckpointStep = None,
    as_json: AsJson = False,
    with_start: Annotated[bool, typer.Option("--start/--no-start", help="Show the starting model's reply too.")] = True,
) -> None:
    """Talk to a checkpoint, and see each reply scored by the run's rewards. The run does not change."""
    session, printer = find_session(name), Printer(sys.stderr)
    if not session.settings.method.writes:
        raise InputError(f"What {session.settings.method.name} trains does not answer prompts.")
    step, conversation, extras = session.checkpoints.require(step), Conversation(), {"answer": "", "image": ""}
    with restored(session, step, printer) as trainer:
        assert isinstance(trainer, Answering)
        printer.say(f"{session.name} at step {step}. {_COMMANDS} Ctrl-D leaves.")
        for line in _typed_lines():
            command, _, rest = line.partition(" ")
            if command == "/new":
                conversation = Conversation()
            elif command in ("/answer", "/image"):
                extras[command[1:]] = rest.strip()
            elif question := conversation.again() if command == "/again" else conversation.next(line, **extras):
                try:
                    conversation.record(question, replies := trainer.answer(question, printer))
                except InputError as error:
                    printer.say(f"error: {error}")
                else:
                    _print_replies(
                        question.text, {f"step {step}": replies[0], "start": replies[1]}, with_start, as_json
                    )
                extras = dict.fromkeys(extras, "")


def _typed_lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` its editing keys and history)
    with suppress(EOFError):
        while (line := input("> " * is_terminal).strip()) not in ("/quit", "/exit"):
            if line:
                yield line


def _print_replies(prompt: str, replies: dict[str, Rollout], with_start: bool, as_json: bool) -> None:
    shown = dict(list(replies.items())[: 1 + with_start])
    if as_json:
        keys = ("completion", "finish", "rewards", "reward")
        now, *start = ({key: getattr(reply, key) for key in keys} for reply in shown.values())
        print(json.dumps({"prompt": prompt, **now} | ({"start": start[0]} if start else {})), flush=True)
        return
    for name, reply in shown.items():
        print(printable(f"{name}: {reply.completion}{' [cut]' * (reply.finish == 'length')}"), flush=True)
        for line in describe_scores(reply):
            print(f"    {line}", flush=True)
