import json

import pytest

from sessions.store.session import Session
from tests.builders.text import write_project, write_rows

QUICK = {"curriculum": None, "data.holdout": None, "train.steps": 2, "train.batch_size": 9, "method.num_generations": 2}


def rows(numbers):
    return [{"prompt": f"say {n}?", "answer": str(n)} for n in numbers]


def prompts(run):
    """All that were ever trained on, and all that were ever held out."""
    return [{row["prompt"] for row in log.rows()} for log in (Session(run).rollouts, Session(run).held_out)]


@pytest.fixture
def run(tiller, tmp_path, chat_model):
    """It has trained on all of its 18 training rows."""
    toml = write_project(tmp_path, chat_model, QUICK)
    write_rows(tmp_path / "rows.jsonl", rows(range(20)))
    tiller("run", toml, "--dir", tmp_path / "run")
    assert list(map(len, prompts(tmp_path / "run"))) == [18, 2]
    return tmp_path / "run"


@pytest.mark.parametrize(("added", "held"), [(10, 2), (40, 6)])
def test_after_rows_are_added_the_held_out_prompts_stay_and_no_trained_one_joins_them(tiller, run, added, held):
    write_rows(run.parent / "rows.jsonl", rows(range(20 + added))[::-1] + rows(range(20)))
    tiller("resume", run, "--accept-changes", set=["train.steps=4", "train.batch_size=40"])
    tiller("resume", run, set=["train.steps=5"])
    trained, held_out = prompts(run)
    assert (len(trained), len(held_out), trained & held_out) == (20 + added - held, held, set())


def test_a_fork_does_not_evaluate_on_what_its_parent_trained_on(tiller, run):
    test = write_rows(run.parent / "test.jsonl", rows(range(10, 25)))
    trained = prompts(run)[0]
    tiller("fork", run, "--dir", fork := run.parent / "fork", set=[f"data.eval_source={test}", "train.steps=3"])
    for steps in (3, 4):  # The second time, the journal is all that it goes by.
        tiller("resume", fork, set=[f"train.steps={steps}"])
        held_out = {group.prompt for group in Session(fork).held_out_groups(steps)}
        assert held_out == {row["prompt"] for row in rows(range(10, 25))} - trained
        assert held_out.isdisjoint(prompts(fork)[0])


def test_a_run_that_starts_from_another_holds_out_nothing_which_that_trained_on(tiller, run):
    write_rows(run.parent / "rows.jsonl", rows(range(24)))
    later = run.parent / "later"
    tiller("run", run.parent / "run.toml", "--dir", later, set=[f"model.adapter={run}", "data.holdout=5"])
    assert len(prompts(later)[1]) == 5
    assert prompts(later)[1].isdisjoint(prompts(run)[0])


def test_a_test_on_a_file_says_how_many_of_its_rows_were_trained_on(tiller, run):
    test = write_rows(run.parent / "test.jsonl", rows(range(25)))
    assert "18 of these rows were trained on." in tiller("eval", run, "--data", test).stdout
    [result] = tiller.json("eval", run, "--data", test, "--step", 0)
    assert (result["rows"], result["trained_rows"]) == (25, 0)


def test_a_session_that_divided_its_rows_by_position_stops_evaluating_on_repeats(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, QUICK | {"data.holdout": 8, "train.eval_every": 0})
    write_rows(tmp_path / "rows.jsonl", rows(range(20)) + rows(range(10)))
    tiller("run", toml, "--dir", run := tmp_path / "run", set=["train.steps=1", "train.batch_size=1"])
    entries = [{key: each for key, each in entry.items() if key != "partition"} for entry in Session(run).entries]
    Session(run).journal.path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    tiller("resume", run, set=["train.steps=2", "train.batch_size=22", "train.eval_every=2"])
    trained, held_out = prompts(run)
    assert (Session(run).training_rows, trained & held_out) == (22, set())
    assert 0 < len(held_out) < 8
