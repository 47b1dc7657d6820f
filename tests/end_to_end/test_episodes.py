"""Runs of episodes, from the command line."""

import signal
import subprocess
import sys

import pytest

from sessions.store.session import Session
from tests.builders.episodes import ADD, ECHO, write_episodes
from tests.builders.text import wait_until


@pytest.mark.slow
def test_a_run_resumes_and_forks_exactly_without_its_original_file(tiller, tmp_path, chat_model):
    toml = write_episodes(tmp_path / "project", chat_model, changes={"data": None, "curriculum": None})
    straight, resumed, fork = (tmp_path / name for name in ("straight", "resumed", "fork"))
    tiller("run", toml, "--dir", straight, set=["data.eval_limit=2"])
    tiller("run", toml, "--dir", resumed, set=["data.eval_limit=2", "train.steps=2"])
    toml.with_name("world.py").unlink()
    tiller("resume", resumed, set=["train.steps=4"])
    tiller("fork", straight, "--step", 2, "--dir", fork)
    tiller("resume", fork)
    metrics, rollouts = tiller.history(straight)
    assert tiller.history(resumed) == tiller.history(fork) == (metrics, rollouts)
    assert metrics[0]["turns"] > 1


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(tiller, tmp_path, chat_model):
    toml, killed = write_episodes(tmp_path / "project", chat_model, changes={"train.steps": 12}), tmp_path / "killed"
    tiller("run", toml, "--dir", tmp_path / "straight")
    with subprocess.Popen([sys.executable, "-m", "tiller", "run", toml, "--dir", killed]) as process:
        wait_until(lambda: (log := killed / "metrics.jsonl").exists() and log.read_text().count("\n") >= 3)
        process.send_signal(signal.SIGKILL)
    tiller("resume", killed)
    assert tiller.history(killed) == tiller.history(tmp_path / "straight")


def test_a_fault_stops_the_run_with_its_cause_and_an_edit_lets_it_go_on(tiller, tmp_path, chat_model):
    toml, run = write_episodes(tmp_path / "project", chat_model, changes={"train.eval_every": 0}), tmp_path / "run"
    toml.with_name("world.py").write_text(ECHO.replace("else None", "else 7"))
    assert "'Echo.respond' in world.py failed: it returned 7" in tiller("run", toml, "--dir", run, status=1).output
    (Session(run).working_copy / "world.py").write_text(ECHO)
    tiller("resume", run)
    assert [row["reward_version"] for row in tiller.json("metrics", run)] == [2] * 4


@pytest.mark.slow
def test_check_shows_the_schemas_and_the_prompt_after_reset(tiller, tmp_path, chat_model):
    toml = write_episodes(tmp_path / "project", chat_model, changes={"environment.tools": ["add"]})
    toml.with_name("world.py").write_text(ADD + ECHO.replace("{self.left}?", "after reset"))
    [report] = tiller.json("check", toml)
    assert report["environment"]["tools"][0]["function"]["name"] == "add"
    assert "? after reset<|end|>a:" in report["example"]["spans"][0][0][0]
    assert "add(a: integer, b: integer)" in tiller("check", toml).output
