"""The values are those of TRL 1.20's GRPOTrainer and `get_soft_overlong_punishment`, on the same scores."""

import pytest

from engine.core.control import Control
from engine.rewards.built_in import soft_overlong_reward
from engine.rewards.scorer import Scorer
from tests.builders.text import bare_settings, group_of, write_project

SCORES = [[(1, 30), (0, 10), (0, 50), (1, None)], [(0, 20)] * 4, [(1, 5), (None, None), (0, 7), (0, 0)]]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"method.scale_rewards": "batch"},
            [1.11796, -1.43738, 1.11796, -0.79854, 0, 0, 0, 0, 0.91566, 0, -0.23424, -0.68142],
        ),
        (
            {"method.multi_objective_aggregation": "normalize_then_sum"},
            [1.21761, -1.28792, -1.1473, 1.21761, 0, 0, 0, 0, 1.64298, 0, -0.75324, -0.88974],
        ),
    ],
)
def test_advantages_over_a_whole_step_are_trls(tmp_path, changes, expected):
    (file := tmp_path / "given.py").write_text("a = lambda text, _: eval(text)[0]\nb = lambda text, _: eval(text)[1]")
    rewards = [{"name": name, "file": str(file), "weight": weight} for name, weight in {"a": 2, "b": 0.1}.items()]
    scorer = Scorer(bare_settings(changes | {"rewards": rewards}))
    groups = scorer.score([group_of(list(map(str, scores))) for scores in SCORES], Control())
    scorer.close()
    assert [each.advantage for group in groups for each in group.rollouts] == pytest.approx(expected, abs=2e-5)


def test_the_soft_overlong_penalty_is_trls():
    assert [soft_overlong_reward(n, 100, 20) for n in (1, 80, 81, 90, 100, 101)] == [0, 0, -0.05, -0.5, -1, -1]
    scorer = Scorer(bare_settings({"rewards": [{"name": "soft_overlong"}], "method.max_completion_length": 10}))
    [group] = scorer.score([group_of(["a" * 8, "a" * 9, "a" * 10])], Control())
    assert [each.reward for each in group.rollouts] == [0, -0.5, -1]


def test_masked_completions_leave_the_loss_as_in_trl(tiller, tmp_path, chat_model):
    """At a ratio of 1, DAPO's loss is minus the mean advantage of the tokens that count."""
    changes = {"method.name": "dapo", "method.mask_truncated_completions": True, "method.max_completion_length": 16}
    tiller("run", write_project(tmp_path, chat_model, changes | {"train.steps": 1}), "--name", "run")
    rows = tiller.json("rollouts", "run")
    ended = [(row["advantage"], len(row["token_ids"])) for row in rows if row["finish"] == "stop"]
    assert 0 < len(ended) < len(rows)
    assert sum(row["advantage"] for row in rows) == pytest.approx(0, abs=1e-6)
    expected = -sum(advantage * tokens for advantage, tokens in ended) / sum(tokens for _, tokens in ended)
    assert tiller.json("metrics", "run")[0]["loss"] == pytest.approx(expected, abs=1e-5)
    tiller("run", tmp_path / "run.toml", "--name", "all-cut", set=["method.max_completion_length=1", "seed=1"])
    assert tiller.json("metrics", "all-cut")[0]["step"] == 1
