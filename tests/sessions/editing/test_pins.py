import pytest

from tests.builders.text import write_project


def test_a_pin_is_checked_by_previews_edits_and_check(tiller, written, tmp_path):
    run, turned = written.folder, ["rewards.vowels.weight=-1"]
    tiller("pin", run, "1-0-0", "1-0-1", "--note", "shorter")
    tiller("pin", run, "3-0-0", "2-0-1")
    pins = tiller.json("pins", run)
    assert [(pin["better"]["completion"], pin["worse_reward"], pin["holds"]) for pin in pins] == [
        ("a", 3, False),
        ("c", 2, False),
    ]
    assert "Pin 1: ‘a’ 1.00 should beat ‘bbb’ 3.00." in tiller("rescore", run).stdout
    assert "Every pin holds (2)" in tiller("rescore", run, set=turned).stdout
    assert "Pins that do not hold: 2 of 2" in tiller("check", run, status=1).stdout
    assert "Every pin holds" in tiller("check", run / "session.toml", set=turned).stdout
    assert "Pin 2" in tiller("check", run.parent / "run.toml", "--pins", run, status=1).stdout
    assert "Every pin holds" not in tiller("check", run.parent / "run.toml").stdout


def test_a_tie_does_not_hold_and_a_pair_is_pinned_one_way_only(tiller, written):
    tiller("pin", written.folder, "1-1-0", "1-1-1")
    tiller("pin", written.folder, "1-1-1", "1-1-0")
    assert [(pin["better"]["completion"], pin["holds"]) for pin in tiller.json("pins", written.folder)] == [
        ("o", False)
    ]
    tiller("unpin", written.folder, 1)
    assert tiller.json("pins", written.folder) == []


@pytest.mark.parametrize(
    ("ids", "said"),
    [
        (("1-0-0", "9-0-0"), "no completion 9-0-0"),
        (("1-0-0", "x"), "not a completion's id"),
        (("1-0-0",) * 2, "same text"),
    ],
)
def test_a_bad_pin_is_refused(tiller, written, ids, said):
    assert said in tiller("pin", written.folder, *ids, status=2).output


def test_a_pin_passes_to_a_fork_from_before_its_step_and_guards_its_edits(tiller, tmp_path, chat_model):
    tiller("run", write_project(tmp_path / "project", chat_model, {"train.steps": 1}), "--name", "parent")
    worst, *_, best = tiller.json("rollouts", "parent", "--sort", "reward")
    tiller("pin", "parent", best["id"], worst["id"])
    tiller("fork", "parent", "--step", 0, "--name", "fork")
    tiller("rm", "parent", "--yes")
    assert [pin["holds"] for pin in tiller.json("pins", "fork")] == [True]
    assert "Pins that do not hold: 1 of 1" in tiller("resume", "fork", set=["rewards.vowels.weight=-1"]).stdout
