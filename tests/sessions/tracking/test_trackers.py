import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.builders.text import write_project

pytestmark = pytest.mark.slow


@pytest.fixture
def reported(tiller, tmp_path, chat_model, monkeypatch):
    """A run of four steps, resumed after two, and the reward of each."""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    for name in ("TRACKIO_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))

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


def test_weights_and_biases_reads_back_every_step_once(reported, tmp_path):
    rewards, rows = reported("wandb"), []
    for file in sorted((tmp_path / "run" / "trackers").glob("wandb/offline-*/*.wandb")):
        printed = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", file])
        rows += [record["history"]["item"] for record in map(json.loads, printed.splitlines()) if "history" in record]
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
    (broken / "wandb.py").write_text("def init(**_):\n    raise OSError('no route')\nTable = None")
    monkeypatch.setenv("PYTHONPATH", str(broken))
    said = tiller("run", write_project(tmp_path, chat_model, {"train.report_to": "wandb"}), "--name", "run").output
    assert "Reporting to wandb has stopped" in said
    assert "no route" in said
    assert len(tiller.json("metrics", "run")) == 4
