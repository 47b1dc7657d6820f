import pytest

from tests.builders.text import new_session


@pytest.fixture
def session(tmp_path, chat_model):
    """One that would train for longer than any test."""
    return new_session(tmp_path / "project", chat_model, {"train.steps": 100_000, "train.eval_every": 0})
