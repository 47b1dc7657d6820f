"""Commands that load a checkpoint: to evaluate it, or to take it away."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from engine.core.commands import command
from engine.core.errors import InputError
from engine.core.records import LEAST_UPDATE_KEPT, Metrics
from engine.methods.reward import SCORE_HEAD
from engine.settings.keys import parse_assignments
from sessions.formatting.wording import describe_evaluation, describe_pass_at_k, one_line
from sessions.results.checkpoints import evaluate_checkpoint, export_as
from sessions.results.export_rows import export_table
from sessions.results.model_card import describe_images, system_prompt_of
from sessions.results.testing import Trial, run_trial
from sessions.rollouts.query_words import parse_steps
from sessions.store.home import find_session
from sessions.store.session import Session
from tiller.commands.options import AsJson, Assignments, CheckpointStep, MinReward, Run, Steps
from tiller.output.printing import Printer


def evaluate(
    name: Run,
    step: CheckpointStep = None,
    as_json: AsJson = False,
    data: Annotated[
        str | None, typer.Option("--data", metavar="FILE", help="Rows like the run's own, to evaluate on.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option("--samples", min=1, help="Completions per row, and the largest k.")
    ] = None,
    temperature: Annotated[float | None, typer.Option("--temperature", min=0, help="0 is greedy.")] = None,
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Use only the first rows.")] = None,
    target: Annotated[
        Path | None,
        typer.Option("--to", metavar="FILE", help="Write the result and its completions; as .jsonl, only those."),
    ] = None,
    assignments: Assignments = None,
    kept: Annotated[
        bool, typer.Option("--kept", help="Print the results that were kept, and evaluate nothing.")
    ] = False,
) -> None:
    """Evaluate a checkpoint on the held-out rows or on a file, or play a saved agent."""
    session, printer = find_session(name), Printer(sys.stderr)
    trial = Trial(data, samples, temperature, limit, parse_assignments(assignments or []))
    if kept:
        results = list(session.results.rows())
    elif target or trial != Trial():
        results = [run_trial(session, step, trial, printer, target)]
    else:
        results = [evaluate_checkpoint(session, step, printer)]
    for result in results:
        print(json.dumps(result) if as_json else "\n".join(_described(result)))


def _described(result: Metrics) -> list[str]:
    own = f"step {result['step']}  {describe_evaluation(result)}"
    if "start" not in result:
        return [own]
    drawn = (
        f", {result['samples']} samples each at temperature {result['temperature']:g}" if "samples" in result else ""
    )
    heading = one_line(f"{result['data'] or 'The held-out rows'}: {result['rows']} rows{drawn}")
    passes = describe_pass_at_k(result)
    return [
        heading,
        *([f"{result['trained_rows']} of these rows were trained on."] if "trained_rows" in result else []),
        f"start  {describe_evaluation(result['start'])}",
        own,
        *passes,
        *["Intervals are 95%, over the rows."] * bool(passes),
    ]


def export(
    name: Run,
    target: Annotated[
        Path, typer.Option("--to", metavar="DIR", help="A new or empty folder; for rows or a table, a new file.")
    ],
    step: CheckpointStep = None,
    as_json: AsJson = False,
    kind: Annotated[
        Literal["adapter", "peft", "fused", "pairs", "sft", "csv"],
        typer.Option("--as", help="For PEFT; a whole model; the stored groups as rows for dpo or sft; or the metrics."),
    ] = "adapter",
    steps: Steps = None,
    least: MinReward = None,
    precision: Annotated[
        Literal["float32", "bfloat16", "float16", "8-bit", "6-bit", "4-bit", "8bit", "6bit", "4bit"] | None,
        typer.Option(
            "--dtype",
            metavar="TYPE",
            help="For --as fused: float32, bfloat16, float16, 8-bit, 6-bit or 4-bit. Default: what keeps the update.",
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run, though the session is not yours.")
    ] = False,
) -> None:
    """Write the adapter for mlx-lm or mlx-vlm, checked by loading it back; or an agent, or the lab's report."""
    session, takes_rows = find_session(name), kind in ("pairs", "sft")
    if not takes_rows and (steps or least is not None):
        raise InputError("--steps and --min-reward choose the rows of --as pairs and --as sft only.")
    if precision and kind != "fused":
        raise InputError("--dtype chooses the precision of --as fused only.")
    if takes_rows or kind == "csv":
        count = export_table(session, kind, target, parse_steps(steps) if steps else (step, step), least)
        print(
            json.dumps({"file": str(target), "rows": count})
            if as_json
            else one_line(f"Wrote {count} rows to {target}.")
        )
        return
    printer = Printer(sys.stderr)
    report = export_as(session, kind, step, target, printer, precision, trust_remote_code)
    if report.get("base_is_for_mlx"):
        printer.say(
            "warning: its base was converted for MLX. In transformers, load the model that it was converted from."
        )
    if session.settings.model.quantize and not report["whole_model"]:
        printer.say(
            "warning: it was trained on a base quantised as it loaded, so on the unquantised one it differs a little."
        )
    if (kept := report.get("update_kept")) is not None and kept < LEAST_UPDATE_KEPT:
        printer.say(
            f"warning: rounding to {report['dtype']} lost {1 - kept:.1%} of the update, so this is not the model that "
            "was trained. Leave out --dtype to keep it."
        )
    elif precision and report["reload_difference"] > report["change_from_start"] > 0:
        printer.say(
            f"warning: rounding to {report['dtype']} moved the logits by {report['reload_difference']:.2g}, and "
            f"training only by {report['change_from_start']:.2g}. Evaluate this model before you rely on it."
        )
    if report.get("library") == "mlx-vlm" and not report["whole_model"] and describe_images(session.settings.data):
        printer.say(
            "warning: with an adapter, mlx-vlm prepares images as the base does, and not as the run did. "
            "--as fused keeps the run's settings."
        )
    if as_json:
        print(json.dumps(report))
        return
    if "file" in report:
        print(one_line(f"Exported step {report['step']} to {report['file']}."))
        return
    print(f"Exported step {report['step']}. Loaded back, its logits are within {report['reload_difference']:.2g}.")
    if "dtype" in report:
        print(f"Its weights are {report['dtype']}" + ("." if kept is None else f", and hold {kept:.1%} of the update."))
    if not report["change_from_base"]:
        print("They are also the starting model's logits: this checkpoint has learned nothing.")
    elif not report["change_from_start"]:
        print("It holds what model.adapter held, and this run has not changed that.")
    print(one_line(_how_to_use(session, report, target)))


def _how_to_use(session: Session, report: Metrics, target: Path) -> str:
    if report["head"] == SCORE_HEAD:
        return f"Use it: {command('tiller', 'run', 'ppo', '--set', f'method.reward_model={target.absolute()}')}"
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
