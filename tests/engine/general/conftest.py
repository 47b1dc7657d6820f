import pytest

from engine.general.prompts import check_items
from tests.builders.general import write_literate_model


@pytest.fixture(scope="package")
def literate(tmp_path_factory):
    return write_literate_model(tmp_path_factory.mktemp("literate"))


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr("engine.general.check.check_items", lambda: check_items()[:40:5])
    for name, value in {
        "_REPLY_TOKENS": 4,
        "_OWN_REPLY_TOKENS": 4,
        "_THINKING_TOKENS": 9,
        "_FEWEST_PROMPTS": 8,
    }.items():
        monkeypatch.setattr(f"engine.general.check.{name}", value)
    monkeypatch.setattr("engine.general.replay._REPLY_TOKENS", 4)
