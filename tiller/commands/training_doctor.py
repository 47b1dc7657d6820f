"""`tiller doctor --train`: prints each trial as it ends, and a block for a bug report if one fails."""

import json
import sys
from dataclasses import asdict
from typing import Any

import typer

from engine.core.records import finite
from engine.settings.keys import parse_assignments
from presets import find_toml, with_bundled_paths
from sessions.editing.earlier_runs import load_run_settings
from sessions.formatting.wording import describe_size, number, one_line
from tiller.output.printing import Printer

_HEADINGS = ("precision", "model", "method", "log-probs", "gradient", "resume", "export", "result")
_ERRORS = ("logprob_error", "gradient_error", "resume_error", "export_error")


def train_tiny_models(machine: dict[str, Any], as_json: bool) -> None:
    from engine.doctor.trials import run_trials  # Loads MLX.

    if not as_json:
        print(f"Training tiny models on the {machine['device']}. Errors are against float32 on the CPU.\n")
        print(_row(*_HEADINGS))
    failures = []
    for outcome in run_trials():
        errors = ("-" if (error := getattr(outcome, name)) is None else f"{error:.2g}" for name in _ERRORS)
        row = _row(
            outcome.precision, outcome.architecture, outcome.method, *errors, "FAILED" if outcome.problems else "ok"
        )
        print(json.dumps(_without_nan(asdict(outcome))) if as_json else row, flush=True)
        failures += [row, *(f"  {one_line(problem)}" for problem in outcome.problems)] if outcome.problems else []
    _conclude(machine, [_row(*_HEADINGS), *failures] if failures else [], as_json)


def train_real_model(source: str, assignments: list[str], machine: dict[str, Any], as_json: bool) -> None:
    settings = with_bundled_paths(load_run_settings(find_toml(source), parse_assignments(assignments)))
    from engine.doctor.real_step import try_real_step  # Loads MLX.

    report = try_real_step(settings, Printer(sys.stderr))
    sizes = {name: describe_size(report[f"{name}_bytes"]) for name in ("estimated", "step_peak", "peak")}
    path = "packed" if report["packs_rows"] else "shared-prompt" if report["shares_prompts"] else "plain"
    lines = [
        one_line(f"{report['method']} on {report['model']}, in {report['precision']}"),
        f"One step took {report['seconds']:.1f} s, with loss {number(report['loss'], 'z.4f')} and gradient norm "
        f"{number(report['grad_norm'], '.3g')}, on the {path} path.",
        f"Measured memory: {sizes['step_peak']} in that step, and {sizes['peak']} with rows of the longest length.",
        f"Estimated memory: {sizes['estimated']}, which is {report['ratio']:.2f} of the measured peak.",
    ]
    print(json.dumps(report) if as_json else "\n".join(lines))
    _conclude(machine, [*lines, *report["problems"]] if report["problems"] else [], as_json)


def _conclude(machine: dict[str, Any], failures: list[str], as_json: bool) -> None:
    if not failures:
        print("\nTraining works on this machine.", file=sys.stderr if as_json else sys.stdout)
        return
    facts = [f"{name:<13}{value}" for name, value in machine.items() if name != "sessions"]
    block = ["\nTraining failed here. Please paste this into a bug report:\n", "```", *facts, "", *failures, "```"]
    print("\n".join(block), file=sys.stderr if as_json else sys.stdout)
    raise typer.Exit(1)


def _row(precision: str, architecture: str, method: str, *others: str) -> str:
    return f"{precision:<11}{architecture:<13}{method:<10}{''.join(f'{each:<11}' for each in others)}".rstrip()


def _without_nan(outcome: dict[str, Any]) -> dict[str, Any]:
    return outcome | {name: outcome[name] and finite(outcome[name]) for name in _ERRORS}
