import pytest

from tests.builders.text import write_project

HALF_TIE = "def vowels(response, truth):\n    return int(truth) % 2 * sum(map(ord, response)) / 999\n"
DYNAMIC = {"method.dynamic_sampling": True, "method.max_resample_times": 20, "curriculum": None}


@pytest.mark.slow
def test_tied_groups_are_replaced_and_the_run_resumes_exactly(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, DYNAMIC, HALF_TIE)
    tiller("run", toml, "--name", "whole")
    rows = tiller.json("rollouts", "whole")
    assert (len(rows), {int(row["answer"]) % 2 for row in rows}) == (4 * 2 * 4, {1})
    tiller("run", toml, "--name", "parts", set=["train.steps=2"])
    tiller("resume", "parts", set=["train.steps=4"])
    assert tiller.history("parts") == tiller.history("whole")


def test_a_step_in_which_everything_ties_still_ends(tiller, tmp_path, chat_model):
    changes = DYNAMIC | {"method.max_resample_times": 2, "train.steps": 1}
    tiller("run", write_project(tmp_path, chat_model, changes, "def vowels(a, b): return 1"), "--name", "run")
    assert [row["advantage"] for row in tiller.json("rollouts", "run")] == [0] * 8
