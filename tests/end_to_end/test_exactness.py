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


@pytest.mark.slow
def test_ten_steps_and_ten_more_equal_twenty(tiller, tmp_path):
    straight, resumed, fork = (tmp_path / name for name in ("straight", "resumed", "fork"))
    tiller("run", "addition", "--dir", straight, set=[*SMALL, "train.steps=20"])
    tiller("run", "addition", "--dir", resumed, set=[*SMALL, "train.steps=10"])
    tiller("resume", resumed, set=["train.steps=20"])
    expected = tiller.history(straight)
    assert len(expected[1]) == 20 * 6 * 8
    assert tiller.history(resumed) == expected

    tiller("fork", resumed, "--step", 10, "--dir", fork)
    shutil.rmtree(resumed)
    assert len(tiller.history(fork)[0]) == 10
    tiller("resume", fork)
    assert tiller.history(fork) == expected


@pytest.mark.slow
def test_resuming_is_exact_after_a_reward_edit_and_a_fork_takes_no_later_edit(tiller, tmp_path):
    once, twice, plain = (tmp_path / name for name in ("once", "twice", "plain"))
    for run in (once, twice):
        tiller("run", "addition", "--dir", run, set=[*SMALL, "train.steps=5"])
    tiller("resume", once, set=[*EDIT, "train.steps=20"])
    tiller("resume", twice, set=[*EDIT, "train.steps=10"])
    tiller("resume", twice, set=["train.steps=20"])
    edited = tiller.history(once)
    assert tiller.history(twice) == edited
    assert [row["reward_version"] for row in edited[0]] == [1] * 5 + [2] * 15

    tiller("run", "addition", "--dir", plain, set=[*SMALL, "train.steps=20"])
    assert tiller.history(plain) != edited
    for step, expected in ((5, tiller.history(plain)), (10, edited)):
        tiller("fork", once, "--step", step, "--dir", tmp_path / f"fork-{step}")
        tiller("resume", tmp_path / f"fork-{step}")
        assert tiller.history(tmp_path / f"fork-{step}") == expected


@pytest.mark.slow
def test_a_moved_lora_session_resumes_with_its_reference_and_without_the_original_reward(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path / "project", chat_model, {"method.num_iterations": 2, "train.warmup_steps": 3})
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
def test_a_signalled_process_resumes_to_the_same_end(tiller, tmp_path, sent, state):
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
    steps = f"train.steps={listed['step'] + 3}"
    tiller("resume", set=[steps])
    tiller("run", "addition", "--dir", tmp_path / "straight", set=[*SMALL, steps])
    assert tiller.history(run) == tiller.history(tmp_path / "straight")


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
