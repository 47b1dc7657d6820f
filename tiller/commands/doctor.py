"""`tiller doctor`: what this machine offers, what to fix, and whether training works on it."""

import json
import os
import platform
import shutil
import sys
import time
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import psutil
from typer import Argument, Exit, Option

from engine.core.errors import InputError
from engine.core.records import finite
from engine.host.blas import INSTALL_HINT, load_openblas
from engine.host.home import home
from engine.settings import Settings
from engine.settings.keys import parse_assignments
from presets import find_toml, with_bundled_paths
from sessions.editing.earlier_runs import load_run_settings
from sessions.formatting.wording import describe_size, number, one_line
from tiller.commands.options import AsJson, Assignments
from tiller.output.printing import Printer

_PACKAGES = ("mlx-tiller", "mlx", "mlx-lm", "mlx-vlm", "transformers", "datasets", "textual")
_LOW_DISK_GB = 5
_MATRIX_SIDE = 1024
_HEADINGS = ("precision", "model", "method", "log-probs", "gradient", "resume", "export", "result")
_ERRORS = ("logprob_error", "gradient_error", "resume_error", "export_error")
_VERDICTS = {True: "quicker", False: "slower", None: "no clear difference"}


def doctor(
    source: Annotated[
        str | None, Argument(metavar="[PRESET_OR_TOML]", help="The run whose real model --train or --speed tries.")
    ] = None,
    train: Annotated[
        bool, Option("--train", help="Train tiny models in every precision, and check the results.")
    ] = False,
    speed: Annotated[
        bool, Option("--speed", help="Time each fast path on and off. Later runs take what was quicker.")
    ] = False,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Show the device, memory, BLAS and versions, and what to fix; or prove that training works here, or time it."""
    if train and speed:
        raise InputError("Give --train or --speed, and run the other afterwards.")
    if (source and not (train or speed)) or (assignments and not source):
        raise InputError(
            "To try a run's real model, write: tiller doctor --train PRESET_OR_TOML [--set KEY=VALUE], or with --speed."
        )
    settings = (
        with_bundled_paths(load_run_settings(find_toml(source), parse_assignments(assignments or [])))
        if source
        else None
    )
    problems: list[str] = []
    memory = psutil.virtual_memory()
    report = {
        "system": platform.platform(),
        "python": f"{platform.python_version()} ({sys.executable})",
        **_device(problems),
        "memory": f"{memory.total / 1e9:.1f} GB, of which {memory.available / 1e9:.1f} available",
        "sessions": _sessions_folder(problems),
        **{name: _version(name, problems) for name in _PACKAGES},
    }
    if train and report["device"] != "none":
        machine = report | {"python": platform.python_version()}  # A bug report is no place for the user's paths.
        if settings:
            _train_real_model(settings, machine, as_json)
        else:
            _train_tiny_models(machine, as_json)
    elif speed and report["device"] != "none":
        _time_paths(settings, report["device"], as_json)
    elif as_json:
        print(json.dumps(report | {"problems": problems}))
    else:
        for name, value in report.items():
            print(one_line(f"{name:<13}{value}"))
        print("\n" + ("\n".join(f"To fix: {one_line(problem)}" for problem in problems) or "Nothing to fix."))
    if report["device"] == "none":
        raise Exit(1)


def _device(problems: list[str]) -> dict[str, Any]:
    try:
        import mlx.core as mx

        from engine.host.device import compute_dtype, device_name, lacks_fast_blas, on_cpu
    except ImportError as error:
        problems.append(f"MLX does not load ({error}). It needs Linux, or Apple silicon and an arm64 Python.")
        return {"device": "none"}
    if lacks_fast_blas():
        problems.append(f"MLX is using its own slow BLAS. {INSTALL_HINT}")
    matrix = mx.ones((_MATRIX_SIDE, _MATRIX_SIDE))
    mx.eval(matrix @ matrix)
    started = time.perf_counter()
    mx.eval(matrix @ matrix)
    speed = 2 * _MATRIX_SIDE**3 / (time.perf_counter() - started) / 1e9
    cpu_blas = "OpenBLAS" if load_openblas() else "MLX's own"
    return {
        "device": device_name(),
        "precision": str(compute_dtype("auto") or "each checkpoint's own").removeprefix("mlx.core."),
        "blas": f"{cpu_blas if on_cpu() else 'on the GPU'}, {speed:.0f} GFLOP/s in float32",
    }


def _sessions_folder(problems: list[str]) -> str:
    folder = home().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_gb = shutil.disk_usage(existing).free / 1e9
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        problems.append(f"{folder} cannot be written. Set TILLER_HOME to a folder that can.")
    if free_gb < _LOW_DISK_GB:
        problems.append(f"Only {free_gb:.1f} GB is free for checkpoints. Make room, or set TILLER_HOME.")
    return f"{folder}, {free_gb:.0f} GB free"


def _version(package: str, problems: list[str]) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        problems.append(f"{package} is not installed. Install Tiller again from its clone.")
        return "missing"


def _train_tiny_models(machine: dict[str, Any], as_json: bool) -> None:
    from engine.doctor.trials import run_trials  # Loads MLX.

    if not as_json:
        print(f"Training tiny models on the {machine['device']}. Errors are against float32 on the CPU.\n")
        print(_row(*_HEADINGS))
    failures: list[str] = []
    for outcome in run_trials():
        errors = ("-" if (error := getattr(outcome, name)) is None else f"{error:.2g}" for name in _ERRORS)
        result = "FAILED" if outcome.problems else "ok"
        row = _row(outcome.precision, outcome.architecture, outcome.method, *errors, result)
        print(json.dumps(_without_nan(asdict(outcome))) if as_json else row, flush=True)
        if outcome.problems:
            failures += [row, *(f"  {one_line(problem)}" for problem in outcome.problems)]
    _conclude(machine, [_row(*_HEADINGS), *failures] if failures else [], as_json)


def _train_real_model(settings: Settings, machine: dict[str, Any], as_json: bool) -> None:
    from engine.doctor.real_step import try_real_step  # Loads MLX.

    report = try_real_step(settings, Printer())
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


def _time_paths(settings: Settings | None, device: str, as_json: bool) -> None:
    from engine.doctor.speed import time_paths, time_stand_ins  # Loads MLX.
    from engine.training.timings import timings_file

    for report in [time_paths(settings, Printer())] if settings else time_stand_ins(Printer()):
        print(json.dumps(report) if as_json else "\n".join(_timing_lines(report, device)), flush=True)
    notes = [f"Runs of about these sizes that begin from now on follow this. It is kept in {timings_file()}."]
    if settings is None:
        notes.append("To time your own model and data, write: tiller doctor --speed RUN.toml")
    elif settings.train.fast_paths is not None:
        notes.append("This run lists train.fast_paths, which overrules it.")
    print("\n".join(map(one_line, notes)), file=sys.stderr if as_json else sys.stdout)


def _timing_lines(report: dict[str, Any], device: str) -> list[str]:
    shape, layout = report["shape"], "{:<18}{:>9}{:>9}{:>10}  {:<21}{}".format
    rows = "completions of up to" if shape["samples"] else "rows with responses of about"
    lines = [
        one_line(f"{report['method']} on {report['model']}, in {report['precision']}, on the {device}"),
        f"A step has {shape['rows']} {rows} {shape['completion_tokens']} tokens, and prompts of about "
        f"{shape['prompt_tokens']}.",
        layout("path", "on", "off", "speed-up", "verdict", "later runs"),
    ]
    for row in report["paths"]:
        on, off = row["seconds_on"], row["seconds_off"]
        verdict, taken = _VERDICTS[row["is_quicker"]], "on" if row["is_taken"] else "off"
        lines.append(layout(row["path"], f"{on:.2f} s", f"{off:.2f} s", f"{off / on:.2f}×", verdict, taken))
    return [*lines, ""]


def _conclude(machine: dict[str, Any], failures: list[str], as_json: bool) -> None:
    if not failures:
        print("\nTraining works on this machine.", file=sys.stderr if as_json else sys.stdout)
        return
    facts = [f"{name:<13}{value}" for name, value in machine.items() if name != "sessions"]
    block = ["\nTraining failed here. Please paste this into a bug report:\n", "```", *facts, "", *failures, "```"]
    print("\n".join(block), file=sys.stderr if as_json else sys.stdout)
    raise Exit(1)


def _row(precision: str, architecture: str, method: str, *others: str) -> str:
    return f"{precision:<11}{architecture:<13}{method:<10}{''.join(f'{each:<11}' for each in others)}".rstrip()


def _without_nan(outcome: dict[str, Any]) -> dict[str, Any]:
    return outcome | {name: outcome[name] and finite(outcome[name]) for name in _ERRORS}
