"""An evaluation's completions: how they are kept, which reward judges them, and comparing under one reward."""

import json
import shutil
from statistics import fmean

import pytest

from sessions.store.session import Session
from tests.builders.text import write_project

CODE = """
def neat(response, truth): return 1
def vowels(response, truth): return int("a" in response or "e" in response)
"""
REWARDS = [{"name": name, "file": "rewards.py"} for name in ("neat", "vowels")]
SETTINGS = {"rewards": REWARDS, "curriculum": None, "train.eval_samples": 4, "train.steps": 2, "train.batch_size": 1}


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    return train_once(lambda folder: write_project(folder, chat_model, SETTINGS | {"train.success": "vowels"}, CODE))


@pytest.fixture
def run(trained):
    return trained()


def test_they_are_kept_with_the_usual_fields_and_give_the_figures(tiller, run):
    rows, figures = tiller.json("rollouts", run, "--held-out", "--step", 2), tiller.json("metrics", run)[-1]["eval"]
    assert rows[0].keys() == tiller.json("rollouts", run)[0].keys()
    assert [row["id"] for row in rows] == [f"h2-{group}-{index}" for group in range(4) for index in range(4)]
    assert (fmean(row["reward"] for row in rows), figures["success"]) == (figures["reward"], "vowels")
    for bucket, share in figures["pass_at_1"].items():
        assert 1 > share == fmean(row["rewards"]["vowels"] for row in rows if row["bucket"] == bucket)
    assert {row["step"] for row in tiller.json("rollouts", run, "--same-prompt", "h2-1-0")} == {0, 2}
    assert "pass@1 (vowels)" in tiller("metrics", run).stdout
    assert "at steps 0, 2" in tiller("rollouts", run, "--held-out", "--step", 1, status=2).output
    assert "must be one of the rewards" in tiller("resume", run, set=["train.success=x"], status=2).output


def test_an_evaluation_that_is_made_again_is_kept_once(tiller, run):
    before = tiller.json("rollouts", run, "--held-out")
    Session(run).evaluations.drop_after(1)
    tiller("resume", run)
    assert tiller.json("rollouts", run, "--held-out") == before


def test_runs_are_compared_under_the_newest_rewards(tiller, run, tmp_path):
    (tmp_path / "new.py").write_text("def vowels(response, truth): return len(response)")
    tiller(
        "fork",
        run,
        "--name",
        "new",
        set=[f"rewards.vowels.file={tmp_path / 'new.py'}", "train.steps=3", "train.eval_every=0"],
    )
    tiller("resume", "new")
    rows = tiller.json("rollouts", run, "--held-out")
    expected = [fmean(1 + len(row["completion"]) for row in rows if row["step"] == step) for step in (0, 2)]
    for arm in tiller.json("compare", "new", run):
        assert ([point["mean"] for point in arm["held_out"]["reward"]], arm["scored_by"]) == (expected, "new v2")
    assert f"{expected[1]:.2f} (step 2)" in tiller("compare", "new").stdout
    [old, _] = tiller.json("compare", run, "new", "--under", run)
    assert old["held_out"]["reward"][-1]["mean"] == tiller.json("metrics", run)[-1]["eval"]["reward"]

    shutil.rmtree(tmp_path / "home/code-run")  # As if it were someone else's.
    assert "never run the reward code" in tiller("compare", "new").stdout
    assert tiller.json("compare", "new", "--under", "new")[0]["caveats"] == []
    Session(run).held_out.path.unlink()
    [old, _] = tiller.json("compare", run, "new", "--under", "new")
    assert ("reward" in old["held_out"], "steps 0, 2" in old["caveats"][0]) == (False, True)


def test_figures_on_other_rows_are_marked(tiller, run):
    tiller("fork", run, "--name", "other", set=["data.holdout=2"])
    table = tiller("compare", run, "other").stdout
    assert ("session" in table, "It is evaluated on other rows" in table) == (True, True)


def test_chat_keeps_its_history_and_scores_each_reply(tiller, run):
    typed = "say a?\n/again\nand b?\n/new\nand b?\n"
    replies = [json.loads(line) for line in tiller("chat", run, "--json", typed=typed).stdout.splitlines()]
    assert [reply["prompt"] for reply in replies] == ["say a?", "say a?", "and b?", "and b?"]
    assert replies[0]["completion"] != replies[1]["completion"]
    assert replies[2]["completion"] != replies[3]["completion"]
    for reply in (*replies, replies[0]["start"]):
        assert reply["reward"] == 1 + bool({"a", "e"} & set(reply["completion"]))
