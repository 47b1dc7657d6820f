"""Runs one side on one work, in a process of its own and in the environment that it needs."""

import json
import os
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.speed import ours
from benchmarks.speed.works import WORKS, write_rows
from engine.host.home import home

ROOT = Path(__file__).parents[2]
_LORA_PEER = "mlx-lm-lora==5.10.2"


def run_side(side: str, work: str, steps: int, dtype: str, gsm8k: Path | None = None) -> dict[str, Any]:
    python = _peer_python() if side == "mlx-lm-lora" else Path(sys.executable)
    module = "benchmarks.speed." + ("ours" if side == ours.NAME else "peers")
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(WORKS[work], steps + 1, Path(folder), gsm8k)
        command = [str(python), "-m", module, side, work, str(rows), str(steps), dtype]
        environment = os.environ | {"TILLER_HOME": folder}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"{side} failed on {work}:\n{done.stderr[-3000:]}")
        found: dict[str, Any] = json.loads(rows.with_name("measured.json").read_text())
    return found


def _peer_python() -> Path:
    """Its own environment, since it brings other packages, with the same MLX as Tiller's."""
    folder = home() / "benchmarks" / f"{_LORA_PEER}-mlx-{version('mlx')}"
    if not (folder / "ready").exists():
        venv.create(folder, clear=True, with_pip=True, symlinks=True)
        mlx = f"mlx{'[cpu]' * (sys.platform == 'linux')}=={version('mlx')}"
        subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", _LORA_PEER, mlx], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"
