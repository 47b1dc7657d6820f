"""Runs one side on one work, in a process of its own. Every side has Tiller's Python, MLX and mlx-lm."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.works import OURS, WORKS, package_of, write_rows
from engine.host.home import home
from engine.training.timings import timings_file

ROOT = Path(__file__).parents[2]
_VERSIONS = {"unsloth-zoo": "2026.12.13", "inductive-mlxrl": "0.2.4", "mlx-lm-lora": "5.10.2"}
_UNSLOTH = {"UNSLOTH_ZOO_DISABLE_GPU_INIT": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


def run_side(side: str, work: str, steps: int, dtype: str, gsm8k: Path | None = None) -> dict[str, Any]:
    """Its figures, or the `failure` that ended it."""
    package = package_of(side)
    module = "benchmarks.speed." + ("ours" if side in OURS else "peers")
    path = {"PYTHONPATH": str(_installed(package))} if package in _VERSIONS else {}
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(WORKS[work], steps + 1, Path(folder), gsm8k)
        if timings_file().exists():  # Tiller takes the paths that `tiller doctor --speed` found, as any run would.
            shutil.copy(timings_file(), folder)
        command = [sys.executable, "-m", module, side, work, str(rows), str(steps), dtype]
        environment = os.environ | _UNSLOTH | path | {"TILLER_HOME": folder}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            print(f"{side} failed on {work}:\n{done.stderr[-3000:]}", file=sys.stderr)
            return {"failure": f"exit status {done.returncode}"}
        found: dict[str, Any] = json.loads(rows.with_name("measured.json").read_text())
    return found


def _installed(package: str) -> Path:
    """A folder with that peer alone. Its own requirements would bring torch, or another MLX."""
    requirement = f"{package}=={_VERSIONS[package]}"
    folder = home() / "benchmarks" / requirement
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", str(folder)]
    subprocess.run(["uv", "pip", "install", *options, requirement], check=True)
    return folder
