"""Commands that load a checkpoint: to evaluate it, or to take it away."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from engine.settings.alignment_methods import Reward
from sessions.home import find_session
from sessions.results import evaluate_checkpoint, export_checkpoint
from sessions.wording import describe_evaluation, printable
from tiller.commands.options import AsJson, CheckpointStep, Run
from tiller.headless import Printer


def evaluate(name: Run, step: CheckpointStep = None, as_json: AsJson = False) -> None:
    """Evaluate a checkpoint on the held-out rows, or play a saved agent."""
    figures = evaluate_checkpoint(find_session(name), step, Printer(sys.stderr))
    print(json.dumps(figures) if as_json else f"step {figures['step']}  {describe_evaluation(figures)}")


def export(
    name: Run,
    target: Annotated[Path, typer.Option("--to", metavar="DIR", help="A new or empty folder.")],
    step: CheckpointStep = None,
    as_json: AsJson = False,
) -> None:
    """Write the adapter for mlx-lm or mlx-vlm, checked by loading it back; or an agent, or the lab's report."""
    report = export_checkpoint(find_session(name), step, target, Printer(sys.stderr))
    if as_json:
        print(json.dumps(report))
        return
    if "file" in report:
        print(printable(f"Exported step {report['step']} to {report['file']}."))
        return
    model = target if report["whole_model"] else f"{report['base_model']} --adapter-path {target}"
    print(f"Exported step {report['step']}. Loaded back, its logits are within {report['reload_difference']:.2g}.")
    if not report["change_from_start"]:
        print("They are also the starting model's logits: this checkpoint has learned nothing.")
    if report["head"] == Reward.head:
        print(f"Use it: tiller run ppo --set method.reward_model={target}")
        return
    command, image = ("mlx_vlm", " --image FILE") if report["library"] == "mlx-vlm" else ("mlx_lm", "")
    print(f"Try it: {command}.generate --model {model}{image} --prompt '…'")
