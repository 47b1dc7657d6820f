from collections import Counter

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.curriculum.bandit import Bandit
from engine.data.curriculum.feed import Feed
from engine.data.dataset import load_dataset
from engine.settings import CurriculumSettings, DataSettings
from tests.builders.text import write_rows


def bandit(**settings):
    return Bandit(["a", "b", "c"], CurriculumSettings(**settings))


def test_scores_and_probabilities_follow_the_formula():
    learner = bandit()
    for name, success in {"a": 0, "b": 0.25, "c": 1}.items():
        learner.observe(name, success)
    assert [record["score"] for record in learner.state().values()] == pytest.approx([0.4, 0.55, 0.4])
    assert list(learner.probabilities().values()) == pytest.approx([0.172186, 0.655628, 0.172186], abs=1e-6)


def test_the_constants_are_settings():
    learner = bandit(initial_score=1, decay=0.5, temperature=1, exploration=0)
    learner.observe("a", 0)
    assert learner.probabilities()["a"] == pytest.approx(0.232697, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "chances"),
    [
        ({"mode": "uniform"}, [1 / 3] * 3),
        ({"mode": "target-only"}, [0, 0, 1]),
        ({"mode": "target-only", "target": "a"}, [1, 0, 0]),
    ],
)
def test_the_other_modes_ignore_scores(settings, chances):
    learner = bandit(**settings)
    learner.observe("b", 0.1)
    assert list(learner.probabilities().values()) == chances


@pytest.fixture
def dataset(tmp_path):
    rows = [{"prompt": f"q{n}", "topic": "rare" if n < 2 else "usual"} for n in range(20)]
    settings = {"source": str(write_rows(tmp_path / "a.jsonl", rows)), "holdout": 0, "columns": {"bucket": "topic"}}
    return load_dataset(DataSettings.model_validate(settings), Control())


def test_without_a_curriculum_each_epoch_has_every_row_in_a_new_order(dataset):
    feed = Feed(dataset, 0, None)
    first, second = ([each.row for each in feed.draw(1, range(20), lambda *_: True)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_a_curriculum_draws_by_any_column(dataset):
    feed = Feed(dataset, 0, CurriculumSettings(mode="uniform"))
    drawn = Counter(
        dataset.train.examples[feed.draw(step, range(1), lambda *_: True)[0].row].bucket for step in range(400)
    )
    assert 160 < drawn["rare"] < 240
    with pytest.raises(InputError, match="rare, usual"):
        feed.configure(CurriculumSettings(target="other"))
