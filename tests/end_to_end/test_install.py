"""Tiller as it reaches a user: installed, and run from outside the checkout."""

import os
import subprocess

import pytest

from tests.builders.text import CHECKOUT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_tool_runs_addition(tmp_path, source):
    environment = os.environ | {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--wheel", "--out-dir", tmp_path, CHECKOUT)
        [package] = tmp_path.glob("*.whl")
    run("uv", "tool", "install", package)
    assert "Finished at step 3" in run(tmp_path / "bin" / "tiller", "run", "addition", "--set", "train.steps=3")
