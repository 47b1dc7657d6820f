import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from engine.core.events import Notice
from sessions.tracking.reporters import Reporters
from tests.builders.text import Recorder, new_session, write_project

pytestmark = pytest.mark.slow
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    for name in ("TRACKIO_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


@pytest.fixture
def reported(offline, tiller, tmp_path, chat_model):
    """A run of four steps, resumed after two, and the reward of each."""

    def running(tracker):
        toml = write_project(tmp_path, chat_model, {"train.report_to": [tracker], "train.steps": 2})
        said = tiller("run", toml, "--dir", run := tmp_path / "run").output
        assert "Reporting to" not in said + tiller("resume", run, set=["train.steps=4"]).output
        return [(row["step"], pytest.approx(row["reward"])) for row in tiller.json("metrics", run)]

    return running


def test_tensorboard_reads_back_every_step_once(reported, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rewards = reported("tensorboard")
    events = EventAccumulator(str(tmp_path / "run" / "trackers" / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/reward")] == rewards
    assert [each.step for each in events.Scalars("eval/reward")] == [0, 2, 4]
    assert b"say " in b"".join(events.Tensors("samples")[0].tensor_proto.string_val)


def wandb_rows(run):
    rows = []
    for file in sorted((run / "trackers").glob("wandb/offline-*/*.wandb")):
        printed = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", file])
        rows += [record["history"]["item"] for record in map(json.loads, printed.splitlines()) if "history" in record]
    return rows


def test_evaluations_that_come_after_their_steps_were_sent_are_reported(offline, tmp_path, chat_model):
    session = new_session(
        tmp_path / "project", chat_model, {"train.report_groups_every": 0, "train.report_to": "wandb"}
    )
    interval = {"overall_pass_at_1": {"value": 0.5, "low": 0.25, "high": 0.75}}
    for steps, evaluated in (([1, 2], []), ([3], [1, 2, 3])):
        session.metrics.append({"step": step, "reward": step / 10} for step in steps)
        session.evaluations.append({"step": step, "reward": step / 100} | interval for step in evaluated)
        with closing(Reporters(session, control := Recorder())) as reporters:
            reporters.look()
        assert control.of(Notice) == []
    rows = wandb_rows(session.folder)
    assert [(row["train/step"], row["train/reward"]) for row in rows if "train/reward" in row] == [
        (step, step / 10) for step in (1, 2, 3)
    ]
    names = ("step", "reward", "pass_at_1", "pass_at_1_low", "pass_at_1_high")
    assert [[row[f"eval/{name}"] for name in names] for row in rows if "eval/reward" in row] == [
        [step, step / 100, 0.5, 0.25, 0.75] for step in (1, 2, 3)
    ]
    # The service keeps one row for each of its own steps.
    assert len({row["_step"] for row in rows}) == len(rows)
    assert not [path for path in session.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_weights_and_biases_reads_back_every_step_once(reported, tmp_path):
    rewards, rows = reported("wandb"), wandb_rows(tmp_path / "run")
    assert [row["eval/step"] for row in rows if "eval/reward" in row] == [0, 2, 4]
    assert [row["_step"] for row in rows] == [0, 1, 2, 3, 4]
    assert [(row["_step"], row["train/reward"]) for row in rows if "train/reward" in row] == rewards
    table = json.loads(next((tmp_path / "run" / "trackers").rglob("samples*.table.json")).read_text())
    assert (table["columns"][:2], len(table["data"])) == (["prompt", "completion"], 4)


def test_trackio_reads_back_every_step_once(reported, tmp_path):
    rewards = reported("trackio")
    with closing(sqlite3.connect(tmp_path / "trackio_dir" / "tiller.db")) as database:
        rows = [(step, json.loads(text)) for step, text in database.execute("select step, metrics from metrics")]
    assert [(step, row["train/reward"]) for step, row in rows if "train/reward" in row] == rewards
    assert "say " in json.dumps([row.get("samples") for _, row in rows])


def test_a_tracker_that_fails_is_reported_and_the_run_goes_on(tiller, tmp_path, chat_model, monkeypatch):
    (broken := tmp_path / "broken").mkdir()
    (broken / "wandb.py").write_text(
        f"def init(**_):\n    print('{KEY}')\n    raise OSError('no route for {KEY}')\nTable = None"
    )
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("PYTHONPATH", str(broken))
    said = tiller("run", write_project(tmp_path, chat_model, {"train.report_to": "wandb"}), "--name", "run").output
    assert "Reporting to wandb has stopped" in said
    assert "no route for $WANDB_API_KEY" in said
    assert next(tmp_path.rglob("wandb.log")).read_text() == "$WANDB_API_KEY\n"
    assert len(tiller.json("metrics", "run")) == 4
