"""Commands that load a checkpoint: to evaluate it, to take it away, or to talk to it."""

import json
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from engine.core.commands import command
from engine.core.errors import InputError, TillerError
from engine.core.records import Metrics, Rollout
from engine.methods.reward import SCORE_HEAD
from engine.settings.keys import parse_assignments
from engine.trainer import Answering
from sessions.formatting.transcripts import ENDING_MARKS, in_lines, task_of
from sessions.formatting.wording import (
    describe_changes,
    describe_evaluation,
    describe_pass_at_k,
    describe_scores,
    one_line,
    printable,
)
from sessions.results import evaluating, exporting
from sessions.results.conversation import Conversation
from sessions.results.model_card import system_prompt_of
from sessions.store.home import find_session
from sessions.store.scores import chosen_step
from sessions.store.session import Session
from tiller.commands.options import AsJson, Assignments, CheckpointStep, Confirmed, MinReward, Run, Steps
from tiller.output.printing import Printer, agrees

_COMMANDS = "/again draws another reply, /new starts afresh, /answer TEXT and /image PATH go with the next prompt."
_EPISODES = "Type a task, or an empty line for a held-out one. /again plays anew, and /answer TEXT goes with the next."


def evaluate(
    name: Run,
    step: CheckpointStep = None,
    as_json: AsJson = False,
    data: Annotated[str | None, Option(metavar="FILE", help="Rows with the run's columns, or usual ones.")] = None,
    samples: Annotated[int | None, Option(min=1, help="Completions per row, and the largest k.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first rows.")] = None,
    target: Annotated[
        Path | None,
        Option("--to", metavar="FILE", help="Write the result and both models' completions; as .jsonl, only those."),
    ] = None,
    assignments: Assignments = None,
    kept: Annotated[bool, Option("--kept", help="Print the results that were kept, and evaluate nothing.")] = False,
) -> None:
    """Evaluate a checkpoint on the held-out rows or on a file, or play a saved agent."""
    session = find_session(name)
    trial = evaluating.Trial(data, samples, temperature, limit, parse_assignments(assignments or []))
    results = session.results.rows() if kept else [evaluating.evaluate(session, Printer(), step, trial, target)]
    for result in results:
        print(json.dumps(result) if as_json else "\n".join(_described(result)))


def _described(result: Metrics) -> list[str]:
    own = f"step {result['step']}  {describe_evaluation(result)}"
    if "start" not in result:
        return [own]
    lines = [one_line(f"{result['data'] or 'The held-out rows'}: {result['rows']} rows")]
    if "samples" in result:
        lines[0] += f", {result['samples']} samples each at temperature {result['temperature']:g}"
    if result.get("overrides"):
        lines.append(one_line(f"Overrides: {describe_changes(result['overrides'])}"))
    if "baseline" in result:
        lines.append(one_line(f"The start is {result['baseline']}."))
    if "trained_rows" in result:
        lines.append(f"{result['trained_rows']} of these rows were trained on.")
    lines += [f"start  {describe_evaluation(result['start'])}", own]
    if passes := describe_pass_at_k(result):
        lines += [*passes, "Intervals are 95%, over the rows."]
    return lines


def export(
    name: Run,
    target: Annotated[
        str,
        Option("--to", metavar="DIR", help="A new or empty folder, or hf://USER/NAME; for rows, a new file."),
    ],
    step: CheckpointStep = None,
    as_json: AsJson = False,
    kind: Annotated[
        exporting.Kind,
        Option("--as", help="For PEFT; a whole model; one for Ollama; rows for dpo or sft; or the metrics."),
    ] = "adapter",
    steps: Steps = None,
    least: MinReward = None,
    dtype: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="Of a whole model: float32, bfloat16, float16, 8-bit, 6-bit or 4-bit. Default: what keeps the update.",
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the model's own code run, though the session is not yours.")
    ] = False,
    is_public: Annotated[bool, Option("--public", help="Let the hub's repository be public.")] = False,
    is_confirmed: Confirmed = False,
) -> None:
    """Write a checkpoint for mlx-lm, transformers or Ollama, or send it to the hub; or write rows or a table."""
    session = find_session(name)
    request = exporting.Request(kind, step, dtype, trust_remote_code, steps, least, is_public)

    def confirm() -> bool:
        return is_confirmed or not sys.stdin.isatty() or agrees("Send them?", sys.stderr)

    report = exporting.export(session, target, request, Printer(), confirm)
    if report.get("uploaded") is False:
        raise TillerError("Nothing was sent. Answer y, or add --yes.")
    print(json.dumps(report) if as_json else "\n".join(map(one_line, _described_export(session, report, target))))


def _described_export(session: Session, report: Metrics, target: str) -> list[str]:
    if "url" in report:
        seen_by = "private" if report["private"] else "public"
        return [f"Sent step {report['step']} to {report['url']}, which is {seen_by}."]
    if "step" not in report:
        return [f"Wrote {report['rows']} rows to {target}."]
    if "file" in report:
        return [f"Exported step {report['step']} to {report['file']}."]
    checked = "As written" if report["library"] == "ollama" else "Loaded back"
    lines = [f"Exported step {report['step']}. {checked}, its logits are within {report['reload_difference']:.2g}."]
    if "dtype" in report:
        kept = "" if report.get("update_kept") is None else f", and hold {report['update_kept']:.1%} of the update"
        lines.append(f"Its weights are {report['dtype']}{kept}.")
    if not report["change_from_base"]:
        lines.append("They are also the starting model's logits: this checkpoint has learned nothing.")
    elif not report["change_from_start"]:
        lines.append("It holds what model.adapter held, and this run has not changed that.")
    return [*lines, _how_to_use(session, report, Path(report["folder"]))]


def _how_to_use(session: Session, report: Metrics, target: Path) -> str:
    if report["head"] == SCORE_HEAD:
        return f"Use it: {command('tiller', 'run', 'ppo', '--set', f'method.reward_model={target.absolute()}')}"
    if report["library"] == "ollama":
        model = re.sub(r"[^a-z0-9]+", "-", session.name.lower())[:80].strip("-") or "tiller"
        creating = command("ollama", "create", model, "-f", target / "Modelfile")
        return f"Try it: {creating} && {command('ollama', 'run', model)}"
    system = system_prompt_of(session, report["step"])
    if report["library"] == "peft":
        loading = f"Try it: peft.PeftModel.from_pretrained(base, {str(target)!r}), where base is {report['base_model']}"
        return f"{loading} and the system prompt is {system!r}" if system else loading
    sees = report["library"] == "mlx-vlm"
    words = ["mlx_vlm.generate" if sees else "mlx_lm.generate", "--model"]
    words += [str(target)] if report["whole_model"] else [report["base_model"], "--adapter-path", str(target)]
    if report["extra_end_tokens"] and not report["whole_model"]:
        words += ["--eos-tokens" if sees else "--extra-eos-token", *report["extra_end_tokens"]]
    if system:
        words += ["--system" if sees else "--system-prompt", system]
    if sees:
        words += ["--image", "FILE"]
    return f"Try it: {command(*words, '--prompt', '…')}"


def chat(
    name: Run,
    step: CheckpointStep = None,
    as_json: AsJson = False,
    with_start: Annotated[bool, Option("--start/--no-start", help="Show the starting model's reply too.")] = True,
) -> None:
    """Talk to a checkpoint, and see each reply scored by the run's rewards. The run does not change."""
    session, printer = find_session(name), Printer()
    if not session.settings.method.writes:
        raise InputError(f"What {session.settings.method.name} trains does not answer prompts.")
    step, extras = session.checkpoints.require(chosen_step(session, step)), {"answer": "", "image": ""}
    conversation = Conversation(plays=session.settings.environment is not None)
    with evaluating.restored(session, step, printer) as trainer:
        assert isinstance(trainer, Answering)
        printer.say(f"{session.name} at step {step}. {_EPISODES if conversation.plays else _COMMANDS} Ctrl-D leaves.")
        for line in _typed_lines(takes_empty=conversation.plays):
            word, _, rest = line.partition(" ")
            if word == "/new":
                conversation.exchanges.clear()
            elif word in ("/answer", "/image"):
                extras[word[1:]] = rest.strip()
            elif question := conversation.again() if word == "/again" else conversation.next(line, **extras):
                try:
                    conversation.record(question, replies := trainer.answer(question, printer))
                except InputError as error:
                    printer.say(f"error: {error}")
                else:
                    _print_replies(question.text, step, replies if with_start else replies[:1], as_json)
                extras = dict.fromkeys(extras, "")


def _typed_lines(takes_empty: bool) -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` its editing keys and history)
    with suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) not in ("/quit", "/exit"):
            if line or takes_empty:
                yield line


def _print_replies(prompt: str, step: int, replies: list[Rollout], as_json: bool) -> None:
    task = task_of(replies[0])
    if as_json:
        keys = ["completion", "finish", "rewards", "reward"] + (["turns"] if replies[0].turns else [])
        now, *start = ({key: getattr(reply, key) for key in keys} for reply in replies)
        print(json.dumps({"prompt": task or prompt, **now} | ({"start": start[0]} if start else {})), flush=True)
        return
    if task:
        print(printable(f"task: {task}"))
    for name, reply in zip((f"step {step}", "start"), replies, strict=False):
        said = f" {reply.completion}"
        if reply.turns:
            said = "\n" + textwrap.indent(in_lines(reply), "  | ", lambda _: True)
        mark = f" [{ENDING_MARKS[reply.finish]}]" if reply.finish in ENDING_MARKS else ""
        print(printable(f"{name}:{said}{mark}"), flush=True)
        for line in describe_scores(reply):
            print(f"    {line}", flush=True)
