import pytest

from engine.core.control import Control
from sessions.results.general import check_general
from sessions.store.session import Session
from tests.builders.general import write_literate_model
from tests.builders.responses import write_method_project

SILENT = [{"prompt": f"What is {n}?", "completion": " "} for n in range(14)]


@pytest.mark.slow
def test_a_run_that_falls_silent_is_worse_than_its_base_even_as_a_later_runs_start(tiller, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.general.check._REPLY_TOKENS", 4)
    model = write_literate_model(tmp_path / "model")
    changes = {"train.general_check": True, "train.learning_rate": 0.03, "train.steps": 12, "train.eval_every": 12}
    toml = write_method_project(tmp_path / "project", model, "sft", changes | {"data.holdout": 0}, SILENT)
    told = tiller("run", toml, "--dir", tmp_path / "first").output
    for words in (
        "general accuracy 0.00",
        "forgetting what it knew",
        "replies are empty",
        "train.replay",
    ):
        assert words in told
    later = [f"model.adapter={tmp_path / 'first'}", "train.steps=1", "train.learning_rate=0", "train.eval_every=0"]
    tiller("run", toml, "--dir", tmp_path / "second", set=later)
    found = check_general(second := Session(tmp_path / "second"), Control(), prompts=["What is it?"])
    assert (found["problem"], found["worse"], found["worse_in"], found["prompts"]) == (None, True, ["empty"], 200)
    assert found["own"][0]["before"] != found["own"][0]["after"] == ""
    assert found["after"] == Session(tmp_path / "first").evaluations.last()["general"]["after"]
    monkeypatch.delattr("engine.training.keeping.check_state")
    assert check_general(second, Control(), prompts=["What is it?"]) == found


def test_a_toy_model_has_no_check_and_still_answers_the_users_prompts(tiller, tmp_path, chat_model):
    toml = write_method_project(tmp_path / "project", chat_model, "sft", {"train.steps": 1, "train.eval_every": 0})
    tiller("run", toml, "--dir", tmp_path / "run")
    found = check_general(Session(tmp_path / "run"), Control(), prompts=["say 1?"])
    assert found["worse"] is None
    assert "tokenizer or context" in found["problem"]
    assert [each["prompt"] for each in found["own"]] == ["say 1?"]
