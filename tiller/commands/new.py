"""`tiller new`: from a file of data to a session file that runs as it is."""

import json
import os
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from sessions.formatting.wording import one_line, printable
from sessions.new.answers import REWARDS
from sessions.new.files import next_commands, targets, write_files
from sessions.new.proposal import Proposal
from sessions.new.questions import NONE, Interview, Question, choosing, model_question, preview
from sessions.new.reading import Source
from tiller.commands.options import AsJson, Assignments
from tiller.commands.training import has_terminal
from tiller.output.printing import Printer, print_table

_LONGEST_REMARK = 60


def new(
    data: Annotated[
        list[str] | None,
        Argument(metavar="DATA", help="A file, a folder, a hub data set, or one or more of reasoning-gym:TASK."),
    ] = None,
    model: Annotated[str | None, Option(metavar="ID", help="A hub id or a folder.")] = None,
    instruction: Annotated[str | None, Option(metavar="TEXT", help="Goes before each prompt. '' is none.")] = None,
    prompt: Annotated[str | None, Option(metavar="COLUMN", help="The column of prompts.")] = None,
    answer: Annotated[str | None, Option(metavar="COLUMN", help="The column of answers. '' is none.")] = None,
    context: Annotated[str | None, Option(metavar="COLUMN", help="Another that the model reads. '' is none.")] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Default: grpo, or the one that the rows call for.")
    ] = None,
    reward: Annotated[
        str | None, Option(metavar="NAME", help="A built-in, FILE.py:FUNCTION, or `own` for a template to fill in.")
    ] = None,
    rubric: Annotated[str | None, Option(metavar="TEXT", help="A judge's question, with yes as good.")] = None,
    judge: Annotated[str | None, Option(metavar="ID", help="The judge's model.")] = None,
    teacher: Annotated[str | None, Option(metavar="ID", help="The teacher, for gkd.")] = None,
    sft_first: Annotated[bool, Option("--sft-first", help="Also write an SFT run for it to start from.")] = False,
    to: Annotated[
        Path | None, Option(metavar="FILE", help="Default: run.toml, or sft.toml and grpo.toml with --sft-first.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace a file that exists.")] = False,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Write a session file for your data or a task. In a terminal and without --model, it asks about each choice."""
    columns = {"prompt": prompt, "answer": answer, "context": context, "instruction": instruction}
    others = {"method": method, "model": model, "reward": reward, "rubric": rubric, "judge": judge, "teacher": teacher}
    given = {key: text for key, text in columns.items() if text is not None}
    given |= {key: text for key, text in others.items() if text}
    if any(text != text.encode(errors="ignore").decode() for text in [*(data or []), *given.values()]):
        raise InputError("An argument is not text in this locale's encoding. Use a UTF-8 locale.")
    if rubric or judge:
        given.setdefault("reward", "judge")
    can_ask, printer = has_terminal() and not as_json, Printer()
    if not (data or can_ask):
        raise InputError("Name your data: tiller new FILE --model ID")
    source = Source(data or _typed("Which data file?"), parse_assignments(assignments or []), printer)
    proposal = choosing(Proposal(source, sft_first=sft_first), given, printer)
    if not (model or can_ask):
        offered = (f"  {name}  ({remark})" for name, remark in model_question(proposal).options.items())
        raise InputError("Choose a model with --model. These suit the data:", *offered)
    if not model:
        targets(to, proposal)  # A bad name is refused before the questions.
        proposal = _interview(Interview(proposal), printer)
    paths = targets(to, proposal)
    while not force and (taken := ", ".join(str(path) for path in paths if os.path.lexists(path))):
        if not can_ask:
            raise InputError(f"{taken} exists. Choose another name with --to, or replace it with --force.")
        reply = _typed(f"{taken} exists. Type y to replace it, or another name:")
        if reply.lower() in ("", "n", "no"):
            raise InputError("Nothing was written.")
        force = reply.lower() in ("y", "yes")
        paths = paths if force else targets(Path(reply.removesuffix(".toml") + ".toml"), proposal)
    written = write_files(proposal, paths, printer)
    _report(proposal, written, next_commands(proposal, paths), as_json)


def _report(proposal: Proposal, written: list[Path], commands: list[str], as_json: bool) -> None:
    roles, reward = proposal.examples.roles, proposal.reward
    if as_json:
        chosen = {
            "rows": proposal.source.size,
            "columns": roles,
            "method": proposal.method.name,
            "reward": reward or None,
        }
        print(json.dumps(chosen | {"files": list(map(str, written)), "next": commands}))
        return
    print(one_line(f"{Path(proposal.source.name).name}: {proposal.source.size} rows"))
    if not proposal.source.tasks:
        print(one_line("  " + "   ".join(f"{role} ← {column}" for role, column in roles.items())))
        if unused := ", ".join(proposal.examples.unused_columns):
            print(one_line(f"  Not shown to the model: {unused}. --prompt, --answer and --context choose others."))
    print("\nA row, as the model will see it")
    for label, text in preview(proposal):
        print(f"  {one_line(label):10}{textwrap.indent(printable(text), ' ' * 12).lstrip()}")
    print("\n" + one_line(f"{proposal.method.name} on {proposal.model}"))
    if reward:
        print(one_line(f"  reward {reward}  {REWARDS.get(reward, '')}".rstrip()))
    print("\n" + one_line(f"Wrote {', '.join(map(str, written))}. Next:"))
    for each in commands:
        print(f"  {each}")


def _interview(interview: Interview, printer: Printer) -> Proposal:
    print("Enter takes the first choice.")
    asked = interview.next_question()
    while asked:
        reply, proposed = _ask(asked), next(iter(asked.options))
        try:
            after = interview.after(asked, reply, printer)
            interview, asked = after, after.next_question()
        except InputError as error:
            if reply == proposed:  # Asking again would only come back to it.
                raise
            print(printable(error))
    print()
    return interview.proposal


def _ask(asked: Question) -> str:
    names = list(asked.options)
    print(f"\n{asked.title}")
    remarks = (remark[:_LONGEST_REMARK] for remark in asked.options.values())
    print_table(
        [[f"  {n}", name or NONE, remark] for n, (name, remark) in enumerate(zip(names, remarks, strict=True), 1)]
    )
    numbered = {"": names[0]} | {str(number): name for number, name in enumerate(names, 1)}
    while True:
        reply = _typed(f"A number, or {asked.other or 'a name'} [1]:")
        if reply in numbered:
            return numbered[reply]
        if reply in names or (asked.other and not reply.isdecimal()):
            return reply


def _typed(question: str) -> str:
    with suppress(EOFError):
        return input(f"{one_line(question)} ").strip()
    raise InputError("Nothing was written.")
