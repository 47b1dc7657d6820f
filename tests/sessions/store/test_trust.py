import json

import pytest

from engine.core.errors import InputError
from sessions.store.home import find_session
from sessions.store.trust import as_trusted
from tests.builders.text import bare_settings, write_model, write_project
from tests.tui.driving import using
from tui.repair.exporting import ExportPage


@pytest.fixture
def ran(tiller, tmp_path):
    """The file that the model's own code makes. The run is in `run`."""
    model, ran = write_model(tmp_path / "model"), tmp_path / "ran"
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    (model / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\nfrom mlx_lm.models.llama import Model, ModelArgs")
    changes = {"train.steps": 1, "train.eval_every": 0, "model.trust_remote_code": True}
    tiller("run", write_project(tmp_path, model, changes), "--dir", tmp_path / "run")
    ran.unlink()
    return ran


def test_export_runs_a_models_code_only_for_whoever_agreed_to_it(tiller, ran, tmp_path, monkeypatch):
    tiller("export", tmp_path / "run", "--to", tmp_path / "by-its-owner")
    ran.unlink()
    monkeypatch.setenv("TILLER_HOME", str(tmp_path / "someone-else"))
    for kind in ("adapter", "peft", "fused"):
        refused = tiller("export", tmp_path / "run", "--as", kind, "--to", tmp_path / "out", status=2)
        assert ("--trust-remote-code" in refused.stderr, ran.exists()) == (True, False)
    tiller("export", tmp_path / "run", "--as", "fused", "--to", tmp_path / "out", "--trust-remote-code")
    assert (ran.exists(), (tmp_path / "out" / "own.py").exists()) == (True, True)


def test_a_model_with_no_code_needs_no_consent_and_one_that_is_not_here_does(chat_model):
    trusting = {"model.trust_remote_code": True}
    assert not as_trusted(bare_settings(trusting | {"model.name": str(chat_model)}), False).model.trust_remote_code
    with pytest.raises(InputError, match="some/model has code that you have not run"):
        as_trusted(bare_settings(trusting), False)


@pytest.mark.slow
async def test_the_app_asks_first(ran, tmp_path, monkeypatch):
    monkeypatch.setenv("TILLER_HOME", str(tmp_path / "someone-else"))
    monkeypatch.chdir(tmp_path)
    async with using() as user:
        await user.app.push_screen(ExportPage(find_session("run")))
        await user.press("enter")
        await user.sees("run it")
        await user.press("escape", "enter")
        assert not ran.exists()
        await user.press("y")
        await user.sees("Exported to")
    assert ran.exists()
