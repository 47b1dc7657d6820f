import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

import engine  # noqa: F401 (loads OpenBLAS before any test module imports MLX)
from tests.builders import write_model
from tests.vision_builders import write_vision_model
from tiller.cli import app


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TILLER_HOME", str(tmp_path / "home"))
    for name in ("NO_COLOR", "TILLER_TRACEBACK", "TILLER_DISCO_WEIGHTS", "VISUAL", "LANG", "LC_ALL", "LC_MESSAGES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A random two-layer Llama with a character tokenizer and a chat template."""
    return write_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """A random model of SmolVLM's architecture."""
    return write_vision_model(tmp_path_factory.mktemp("vision-model"))


def shared(name):
    folder = Path(__file__).parents[2] / "shared" / name
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"../shared/{name} is absent")
    return folder


@pytest.fixture
def shared_inputs():
    return shared("inputs")


@pytest.fixture
def shared_reference():
    return shared("reference")


class CommandLine:
    def __call__(self, *arguments, status=0, set=()):
        assignments = [part for assignment in set for part in ("--set", assignment)]
        result = CliRunner().invoke(app, [*map(str, arguments), *assignments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "Traceback" not in result.output
        return result

    def json(self, *arguments):
        return [json.loads(line) for line in self(*arguments, "--json").stdout.splitlines()]

    def history(self, run):
        """What must be the same in two runs that are the same."""
        metrics = [
            {key: value for key, value in row.items() if key not in ("seconds", "seconds_by_phase", "eval")}
            for row in self.json("metrics", run)
        ]
        return metrics, self.json("rollouts", run)


@pytest.fixture
def tiller():
    return CommandLine()
