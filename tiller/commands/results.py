"""Commands that load a checkpoint: to evaluate it, or to take it away."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from engine.core.errors import InputError
from engine.core.records import LEAST_UPDATE_KEPT
from engine.methods.reward import SCORE_HEAD
from sessions.analysis.export_rows import export_table
from sessions.analysis.query_words import parse_steps
from sessions.analysis.results import evaluate_checkpoint, export_checkpoint, fuse_checkpoint
from sessions.analysis.wording import describe_evaluation, one_line
from sessions.store.home import find_session
from tiller.commands.options import AsJson, CheckpointStep, MinReward, Run, Steps
from tiller.output.printing import Printer


def evaluate(name: Run, step: CheckpointStep = None, as_json: AsJson = False) -> None:
    """Evaluate a checkpoint on the held-out rows, or play a saved agent."""
    figures = evaluate_checkpoint(find_session(name), step, Printer(sys.stderr))
    print(json.dumps(figures) if as_json else f"step {figures['step']}  {describe_evaluation(figures)}")


def export(
    name: Run,
    target: Annotated[
        Path, typer.Option("--to", metavar="DIR", help="A new or empty folder; for rows or a table, a new file.")
    ],
    step: CheckpointStep = None,
    as_json: AsJson = False,
    kind: Annotated[
        Literal["adapter", "fused", "pairs", "sft", "csv"],
        typer.Option("--as", help="A whole model; the stored groups as rows for dpo or sft; or the metrics."),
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
    if kind == "fused":
        report = fuse_checkpoint(session, step, target, printer, precision and re.sub("-?bit", "-bit", precision))
    else:
        report = export_checkpoint(session, step, target, printer)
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
    if as_json:
        print(json.dumps(report))
        return
    if "file" in report:
        print(one_line(f"Exported step {report['step']} to {report['file']}."))
        return
    model = [str(target)] if report["whole_model"] else [report["base_model"], "--adapter-path", str(target)]
    print(f"Exported step {report['step']}. Loaded back, its logits are within {report['reload_difference']:.2g}.")
    if "dtype" in report:
        print(f"Its weights are {report['dtype']}" + ("." if kept is None else f", and hold {kept:.1%} of the update."))
    if not report["change_from_start"]:
        print("They are also the starting model's logits: this checkpoint has learned nothing.")
    if report["head"] == SCORE_HEAD:
        print(one_line(f"Use it: tiller run ppo --set method.reward_model={shlex.quote(str(target))}"))
        return
    command, image = ("mlx_vlm", " --image FILE") if report["library"] == "mlx-vlm" else ("mlx_lm", "")
    print(one_line(f"Try it: {command}.generate --model {shlex.join(model)}{image} --prompt '…'"))
