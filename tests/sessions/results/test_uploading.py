import pytest

import tiller as api
from engine.core.control import Control
from sessions.results.exporting import Request, export
from sessions.store.session import Session
from tests.builders.hub import Hub
from tests.builders.text import write_project


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    return train_once(lambda folder: write_project(folder, chat_model, {"train.steps": 1}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "cache").in_this_process(monkeypatch) as served:
        yield served


def test_an_export_is_listed_and_then_sent_privately(tiller, trained, hub):
    run = trained()
    assert export(Session(run), "hf://me/model", Request(), Control(), lambda: False)["uploaded"] is False
    assert not hub.main
    said = tiller("export", run, "--to", "hf://me/model").output
    files = hub.commits[hub.main["me/model"]]
    assert set(files) == {"README.md", "adapter_config.json", "adapters.safetensors", "generation_config.json"}
    assert all(name in said for name in files)
    assert hub.private == {"me/model"}
    assert not any(str(run.parents[1]).encode() in content for content in files.values())

    assert api.open(run).export("hf://me/open", public=True)["private"] is False
    sent = dict(hub.main)
    assert "exists and is public" in tiller("export", run, "--to", "hf://me/open", "--as", "peft", status=2).output
    assert "USER/NAME" in tiller("export", run, "--to", "hf://model", status=2).output
    assert (hub.main, hub.private) == (sent, {"me/model"})


@pytest.mark.parametrize("private", ["{folder}/notes.txt", "k3y-0123456789abcdef"])
def test_nothing_is_sent_with_a_path_or_a_secret(tiller, trained, hub, monkeypatch, private):
    run = trained()
    fork = api.open(run).fork(0, {"data.system": f"Read {private.format(folder=run.parent)}"})
    monkeypatch.setenv("GRADER_KEY", "k3y-0123456789abcdef")
    monkeypatch.setattr("sessions.results.model_card.system_prompt_of", lambda session, _: session.settings.data.system)
    assert "README.md holds" in tiller("export", fork.folder, "--to", "hf://me/model", status=2).output
    assert not hub.main
