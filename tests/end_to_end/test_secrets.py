import os

import pytest

import tiller as api
from tests.builders.text import write_project

pytestmark = pytest.mark.slow
KEY = "made-up-9f3a7c1e5b2d8046"


def graded(completions, credential, log_extra, log_metric, trainer_state, **_):
    print("calling with", KEY)
    log_extra("request", [{"auth": credential}] * len(completions))
    log_metric(f"calls with {KEY}", 1)
    if trainer_state.global_step == 3:
        raise ValueError(f"refused: {credential!r}")
    return [float(credential == f"Bearer {KEY}" and os.environ["GRADER_KEY"] == KEY)] * len(completions)


def with_key(row):
    return row | {"auth": KEY}


def holding_the_key(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if KEY.encode() in path.read_bytes() or KEY in str(path)]


def test_a_run_uses_a_secret_and_resumes_without_storing_it(tiller, tmp_path, chat_model, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", KEY)
    toml = write_project(tmp_path / "project", chat_model, {"train.steps": 1, "curriculum": None})
    reward = {"function": graded, "args": {"credential": f"Bearer {KEY}"}}
    run = api.train(toml, [reward], changes={"data.map": with_key, "train.report_to": "tensorboard"})
    tiller("resume", run.folder, set=["train.steps=2", "rewards.graded.args.credential=wrong"])
    tiller(
        "resume",
        run.folder,
        set=["train.steps=3", "train.eval_every=0", f"rewards.graded.args.credential=Bearer {KEY}"],
    )
    assert [row["reward"] for row in run.metrics()] == [1, 0, 1]
    assert "refused: 'Bearer $GRADER_KEY'" in tiller("resume", run.folder, set=["train.steps=4"], status=1).output
    assert "calling with $GRADER_KEY" in (run.folder / "rewards.log").read_text()
    run.export(tmp_path / "adapter")
    assert holding_the_key(run.folder, tmp_path / "adapter") == []

    monkeypatch.delenv("GRADER_KEY")
    with pytest.raises(api.TillerError, match="GRADER_KEY"):
        run.resume()


def test_a_sweep_over_secrets_names_their_variables(tiller, tmp_path, chat_model, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", KEY)
    changes = {"train.steps": 1, "train.eval_every": 0, "sweep.rewards.vowels.args.key": [KEY, "none"]}
    toml = write_project(tmp_path / "project", chat_model, changes, "def vowels(response, key): return len(key)")
    tiller("run", toml, "--dir", sweep := tmp_path / "sweep")
    assert api.open(sweep / "env-GRADER_KEY").metrics()[0]["reward"] == len(KEY)
    assert holding_the_key(sweep) == []
