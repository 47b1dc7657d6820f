import psutil
import pytest

from benchmarks.terminal import Terminal
from tests.builders import new_session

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
