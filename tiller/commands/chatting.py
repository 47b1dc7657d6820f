"""`tiller chat`: a conversation with a checkpoint, beside the model that the run began with."""

import json
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from engine.core.errors import InputError
from engine.core.records import Rollout
from engine.trainer import Answering
from sessions.formatting.transcripts import ENDING_MARKS, in_lines, task_of
from sessions.formatting.wording import describe_scores, printable
from sessions.results.conversation import Conversation
from sessions.results.evaluating import restored
from sessions.store.home import find_session
from tiller.commands.options import AsJson, CheckpointStep, Run
from tiller.output.printing import Printer

_COMMANDS = "/again draws another reply, /new starts afresh, /answer TEXT and /image PATH go with the next prompt."
_EPISODES = "Type a task, or an empty line for a held-out one. /again plays anew, and /answer TEXT goes with the next."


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
    step, extras = session.checkpoints.require(step), {"answer": "", "image": ""}
    conversation = Conversation(plays=session.settings.environment is not None)
    with restored(session, step, printer) as trainer:
        assert isinstance(trainer, Answering)
        printer.say(f"{session.name} at step {step}. {_EPISODES if conversation.plays else _COMMANDS} Ctrl-D leaves.")
        for line in _typed_lines(takes_empty=conversation.plays):
            command, _, rest = line.partition(" ")
            if command == "/new":
                conversation.exchanges.clear()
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


def _typed_lines(takes_empty: bool) -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` its editing keys and history)
    with suppress(EOFError):
        while (line := input("> " * is_terminal).strip()) not in ("/quit", "/exit"):
            if line or takes_empty:
                yield line


def _print_replies(prompt: str, replies: dict[str, Rollout], with_start: bool, as_json: bool) -> None:
    shown = dict(list(replies.items())[: 1 + with_start])
    first = next(iter(shown.values()))
    task = task_of(first)
    if as_json:
        keys = ("completion", "finish", "rewards", "reward", *["turns"] * bool(first.turns))
        now, *start = ({key: getattr(reply, key) for key in keys} for reply in shown.values())
        print(json.dumps({"prompt": task or prompt, **now} | ({"start": start[0]} if start else {})), flush=True)
        return
    if task:
        print(printable(f"task: {task}"))
    for name, reply in shown.items():
        said = (
            "\n" + textwrap.indent(in_lines(reply), "  | ", lambda _: True) if reply.turns else f" {reply.completion}"
        )
        mark = f" [{ENDING_MARKS[reply.finish]}]" if reply.finish in ENDING_MARKS else ""
        print(printable(f"{name}:{said}{mark}"), flush=True)
        for line in describe_scores(reply):
            print(f"    {line}", flush=True)
