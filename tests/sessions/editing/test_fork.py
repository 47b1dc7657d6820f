import pytest

from sessions.store.session import Session
from tests.builders.text import write_project

MENDED = "def vowels(response, ground_truth):\n    return 7.0\n"


@pytest.mark.parametrize("between", [[], ["plain"]])
def test_a_repair_stays_in_a_fork_that_goes_back_before_it(tiller, tmp_path, chat_model, between):
    tiller("run", write_project(tmp_path, chat_model), "--dir", tmp_path / "broken", set=["train.steps=2"])
    (tmp_path / "mended.py").write_text(MENDED)
    repair = [f"rewards.vowels.file={tmp_path / 'mended.py'}", "train.learning_rate=0.5", "train.steps=3"]
    tiller("fork", tmp_path / "broken", "--dir", parent := tmp_path / "mended", set=repair)
    for name in between:
        tiller("resume", parent)
        tiller("fork", parent, "--dir", parent := tmp_path / name)
    tiller("fork", parent, "--step", 0, "--dir", again := tmp_path / "again", set=["seed=1", "train.steps=1"])
    tiller("resume", again)
    [metrics] = tiller.json("metrics", again)
    assert (metrics["reward"], metrics["learning_rate"], Session(again).settings.seed) == (7.0, 0.5, 1)
