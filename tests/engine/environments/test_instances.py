from contextlib import closing
from dataclasses import replace

import pytest

from engine.core.control import Control
from engine.core.records import Rollout
from engine.environments.pool import Interface
from engine.rewards.scorer import Scorer
from tests.builders.text import bare_settings, group_of


@pytest.mark.parametrize(
    ("secret", "reward", "diverged"), [("0.5", 0.5, None), ("random.Random().random()", None, "Box.get_reward")]
)
def test_an_edited_reward_is_told_from_a_state_that_no_reply_shows(tmp_path, secret, reward, diverged):
    (file := tmp_path / "world.py").write_text(f"import random\nclass Box:\n  def get_reward(self): return {secret}")
    stored = Rollout("8", [], [], "stop", turns=[{"role": "assistant", "content": "8"}], episode={"reward": 1.0})
    group = replace(group_of([]), rollouts=[stored], environment={"seed": 1})
    settings = bare_settings({"environment": {"file": str(file), "name": "Box"}, "rewards": []})
    with closing(Scorer(settings)) as scorer:
        scorer.pool._interface = Interface([], False, True)  # Describing it imports transformers.
        [rollout] = scorer.rescore([group], Control())[0].rollouts
    assert (rollout.counted_reward, rollout.episode.get("diverged")) == (reward, diverged)
