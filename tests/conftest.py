import json
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import engine  # noqa: F401 (loads OpenBLAS before any test module imports MLX)
from benchmarks.terminal import Terminal
from engine.core.control import Control
from engine.models import probe
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from tests.builders.judges import serving
from tests.builders.responses import write_method_project
from tests.builders.sessions import written_session
from tests.builders.text import new_session, write_model
from tests.builders.vision import VISION_ARCHITECTURES, shrink_deepseeks_sam, write_vision_model
from tiller.cli import app


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TILLER_HOME", str(tmp_path / "home"))
    for name in ("NO_COLOR", "TILLER_TRACEBACK", "TILLER_DISCO_WEIGHTS", "VISUAL", "LANG", "LC_ALL", "LC_MESSAGES"):
        monkeypatch.delenv(name, raising=False)


_OF_THE_PASSES = ("models", "training", "sampling", "doctor", "sessions/running/test_machine")
_passed = set()


@pytest.fixture(autouse=True)
def probed_once(request, monkeypatch):
    """The probe is a fifth of a tiny run. Outside the tests of the passes, a network need pass each check only once."""

    def obstacle(trials, name, usual=probe._obstacle):
        key = name, len(trials), repr(trials[0].backend.network)
        if key not in _passed and (found := usual(trials, name)):
            return found
        _passed.add(key)
        return None

    if not request.node.nodeid.removeprefix("tests/").removeprefix("engine/").startswith(_OF_THE_PASSES):
        monkeypatch.setattr(probe, "_obstacle", obstacle)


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
    def __call__(self, *arguments, status=0, set=(), typed=None):
        assignments = [part for assignment in set for part in ("--set", assignment)]
        result = CliRunner().invoke(app, [*map(str, arguments), *assignments], typed, catch_exceptions=False)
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


@pytest.fixture(scope="session")
def tiller():
    return CommandLine()


@pytest.fixture(scope="session")
def train_once(tiller, tmp_path_factory):
    """Trains the project that `write` makes in a folder. What it returns puts both back as they were then.

    A session holds absolute paths, so every test gets it in the same place, and listed in the test's own home.
    """

    def training(write):
        folder, kept = (tmp_path_factory.mktemp(name) for name in ("trained", "kept"))
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("TILLER_HOME", str(folder / "home"))
            tiller("run", write(folder / "project"), "--dir", folder / "run")
        shutil.copytree(folder, kept, symlinks=True, dirs_exist_ok=True)

        def restoring():
            shutil.rmtree(folder)
            shutil.copytree(kept, folder, symlinks=True)
            shutil.copytree(kept / "home", os.environ["TILLER_HOME"], symlinks=True, dirs_exist_ok=True)
            return folder / "run"

        return restoring

    return training


@pytest.fixture
def build_method(tmp_path, chat_model):
    with ExitStack() as stack:

        def building(name, changes=None, rows=None, model=chat_model):
            settings = load_settings(write_method_project(tmp_path, model, name, changes, rows))
            return stack.enter_context(closing(build_trainer(settings, Control())))

        yield building


ENDLESS = {"train.steps": 1_000_000, "train.eval_every": 0, "train.checkpoint_every": 50}


@pytest.fixture
def endless(tmp_path, chat_model):
    return lambda changes=None, name="project": new_session(tmp_path / name, chat_model, ENDLESS | (changes or {}))


@pytest.fixture
def terminal(tmp_path):
    """Opens terminals. Whatever they leave running on this test's files is ended afterwards."""
    opened = []

    def opening(*command, **options):
        opened.append(Terminal(command, **options))
        return opened[-1]

    yield opening
    for each in opened:
        each.close()
    for process in psutil.process_iter(["cmdline"]):
        if any(part.startswith(f"{tmp_path}/") for part in process.info["cmdline"] or []):
            process.kill()


@pytest.fixture
def written(tmp_path, chat_model):
    return written_session(tmp_path / "project", chat_model)


@pytest.fixture(scope="module")
def small_sam():
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_deepseeks_sam(monkeypatch)
        yield


@pytest.fixture(scope="module", params=[*VISION_ARCHITECTURES, "4-bit"])
def each_vision_model(request, tmp_path_factory, small_sam):
    is_quantised = request.param == "4-bit"
    architecture = "qwen2_5_vl" if is_quantised else request.param
    return write_vision_model(tmp_path_factory.mktemp(architecture), architecture, is_quantised)


@pytest.fixture
def endpoint():
    with serving() as served:
        yield served
