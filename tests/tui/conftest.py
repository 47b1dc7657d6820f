import time

import pytest

from tests.builders.text import new_session
from tui.widgets.language import use_language


@pytest.fixture
def session(tmp_path, chat_model):
    """One that would train for longer than any test."""
    return new_session(tmp_path / "project", chat_model, {"train.steps": 100_000, "train.eval_every": 0})


@pytest.fixture(autouse=True)
def keys_wait_only_for_the_screen(monkeypatch):
    """After each key Textual's pilot waits up to two seconds for the whole process to rest, trainer included."""
    monkeypatch.setattr("textual._wait.process_time", time.thread_time)


@pytest.fixture(autouse=True)
def english():
    """The language is the process's, so an app that was left in Chinese would reach the next test."""
    use_language("en")
