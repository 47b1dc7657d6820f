"""Resumed, recovered and forked runs, against uninterrupted ones."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from sessions.store.session import Session
from tests.builders.text import FIXTURES, VOWELS, wait_until, write_project

SMALL = ["train.batch_size=6", "train.checkpoint_every=5", "train.eval_every=0"]
EDIT = ["rewards.near_miss.weight=0.5", "train.learning_rate=1e-4"]


@pytest.fixture(scope="module")
def straight(tiller, tmp_path_factory):
    """The history of fifteen steps that never stopped."""
    folder = tmp_path_factory.mktemp("straight")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TILLER_HOME", str(folder))
        tiller("run", "addition", set=[*SMALL, "train.steps=15"])
        return tiller.history("addition-1")


@pytest.mark.slow
def test_resumes_and_forks_are_exact_before_and_after_a_reward_edit(tiller, tmp_path, straight):
    once, twice, early, late = (tmp_path / name for name in ("once", "twice", "early", "late"))
    tiller("run", "addition", "--dir", once, set=[*SMALL, "train.steps=5"])
    shutil.copytree(once, twice)
    tiller("resume", once, set=[*EDIT, "train.steps=15"])
    tiller("resume", twice, set=[*EDIT, "train.steps=10"])
    tiller("resume", twice, set=["train.steps=15"])
    edited = tiller.history(once)
    assert tiller.history(twice) == edited != straight
    assert len(edited[1]) == 15 * 6 * 8
    assert [row["reward_version"] for row in edited[0]] == [1] * 5 + [2] * 10

    tiller("fork", once, "--step", 5, "--dir", early)
    tiller("fork", once, "--step", 10, "--dir", late)
    shutil.rmtree(once)
    assert len(tiller.history(late)[0]) == 10
    tiller("resume", early, late)
    assert (tiller.history(early), tiller.history(late)) == (straight, edited)


@pytest.mark.slow
def test_a_moved_lora_session_resumes_with_its_reference_and_without_the_original_reward(tiller, tmp_path, chat_model):
    toml = write_project(
        tmp_path / "project", chat_model, {"method.beta": 0.04, "method.num_iterations": 2, "train.warmup_steps": 3}
    )
    tiller("run", toml, "--dir", tmp_path / "straight")
    tiller("run", toml, "--dir", tmp_path / "first", set=["train.steps=2"])
    (tmp_path / "first").rename(tmp_path / "moved")
    toml.with_name("rewards.py").unlink()
    tiller("resume", tmp_path / "moved", set=["train.steps=4"])
    assert tiller.history(tmp_path / "moved") == tiller.history(tmp_path / "straight")


@pytest.mark.slow
def test_damaged_checkpoints_are_passed_over_and_edits_replayed(tiller, tmp_path, chat_model):
    run = tmp_path / "run"
    tiller("run", write_project(tmp_path / "project", chat_model), "--dir", run)
    (tmp_path / "project" / "rewards.py").write_text(VOWELS.replace("aeiou", "xyz"))
    tiller("resume", run, "--reload-rewards", set=["train.steps=6"])
    expected = tiller.history(run)
    for step in (4, 6):
        os.truncate(run / "checkpoints" / f"step-{step:06}" / "arrays.safetensors", 100)
    for name in ("journal.jsonl", "rollouts.jsonl"):
        os.truncate(run / name, (run / name).stat().st_size - 5)
    output = tiller("resume", run).stdout
    assert "step 6 is damaged" in output
    assert "checkpoint at step 2" in output
    assert tiller.history(run) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "state"), [(signal.SIGINT, "stopped"), (signal.SIGKILL, "crashed")])
def test_a_signalled_process_resumes_to_the_same_end(tiller, tmp_path, straight, sent, state):
    run, settings = tmp_path / "run", [part for each in SMALL for part in ("--set", each)]
    command = [sys.executable, "-m", "tiller", "run", "addition", "--dir", run, *settings]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: Session(run).steps_done >= 7)
        finally:
            process.send_signal(sent)
        errors = process.communicate(timeout=60)[1]
    [listed] = tiller.json("list")
    assert listed["state"] == state
    if sent == signal.SIGINT:
        assert process.returncode == 1
        assert f"Saved at step {listed['step']}" in errors
    tiller("resume", set=["train.steps=15"])
    assert tiller.history(run) == straight


@pytest.mark.slow
def test_a_format_1_session_opens_whole_and_resumes(tiller, tmp_path):
    run = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    metrics, rollouts = tiller.history(run)
    assert [(row["step"], row["reward_version"]) for row in metrics] == [(1, 1), (2, 2)]
    assert len(rollouts) == 2 * 2 * 8
    tiller("fork", run, "--step", 1, "--dir", tmp_path / "fork", set=["rewards.near_miss.weight=0.5"])
    tiller("resume", tmp_path / "fork")
    redone = tiller.json("metrics", tmp_path / "fork")[1]
    assert (redone["reward"], redone["grad_norm"]) == pytest.approx(
        (metrics[1]["reward"], metrics[1]["grad_norm"]), 1e-3
    )
    tiller("resume", run, set=["train.steps=3"])
    resumed = tiller.history(run)[0]
    assert (resumed[:2], resumed[2]["step"], resumed[2]["reward_version"]) == (metrics, 3, 2)
