"""Tiller as it reaches a user: installed, and run from outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.builders.text import CHECKOUT

pytestmark = pytest.mark.slow


def test_an_installed_tool_runs_addition(tmp_path):
    """uv builds a wheel from what is committed, so this also finds a file that the wheel or git leaves out."""
    environment = os.environ | {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run("uv", "tool", "install", "--python", sys.executable, f"git+{CHECKOUT.as_uri()}")
    assert "Finished at step 3" in run(tmp_path / "bin" / "tiller", "run", "addition", "--set", "train.steps=3")
