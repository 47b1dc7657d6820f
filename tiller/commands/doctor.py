"""`tiller doctor`: what this machine offers, and what to fix."""

import json
import os
import platform
import shutil
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated, Any

import psutil
import typer

from engine.core.errors import InputError
from engine.host.blas import INSTALL_HINT, load_openblas
from engine.host.home import home
from sessions.formatting.wording import one_line
from tiller.commands.options import AsJson, Assignments
from tiller.commands.training_doctor import train_real_model, train_tiny_models

_PACKAGES = ("mlx-tiller", "mlx", "mlx-lm", "mlx-vlm", "transformers", "datasets", "textual")
_LOW_DISK_GB = 5
_MATRIX_SIDE = 1024


def doctor(
    source: Annotated[
        str | None, typer.Argument(metavar="[PRESET_OR_TOML]", help="With --train, take one step of its real model.")
    ] = None,
    train: Annotated[
        bool, typer.Option("--train", help="Train tiny models in every precision, and check the results.")
    ] = False,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Show the device, memory, BLAS and versions, and what to fix; or prove that training works here."""
    if (source and not train) or (assignments and not source):
        raise InputError("To try a run's real model, write: tiller doctor --train PRESET_OR_TOML [--set KEY=VALUE]")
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
        if source:
            train_real_model(source, assignments or [], machine, as_json)
        else:
            train_tiny_models(machine, as_json)
    elif as_json:
        print(json.dumps(report | {"problems": problems}))
    else:
        for name, value in report.items():
            print(one_line(f"{name:<13}{value}"))
        print("\n" + ("\n".join(f"To fix: {one_line(problem)}" for problem in problems) or "Nothing to fix."))
    if report["device"] == "none":
        raise typer.Exit(1)


def _device(problems: list[str]) -> dict[str, Any]:
    try:
        import mlx.core as mx

        from engine.host.device import compute_dtype, lacks_fast_blas, on_cpu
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
        "device": f"{'CPU' if on_cpu() else 'GPU'} ({mx.device_info().get('device_name', 'unnamed')})",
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
