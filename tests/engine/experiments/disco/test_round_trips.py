"""How often a GPU would have to stop and wait for Python. That cannot be timed on a CPU, so it is counted."""

from collections import Counter
from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest

from engine.core.control import Control
from engine.experiments.disco import experience
from engine.experiments.disco.agent import new_agent, policy_logits
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from tests.builders.agents import write_disco_project


def round_trips(monkeypatch, work):
    counts = Counter()

    def count(owner, name, kind, applies=lambda *_: True):
        usual = getattr(owner, name)

        def counted(*given, **named):
            counts[kind] += applies(*given)
            return usual(*given, **named)

        patch.setattr(owner, name, counted)

    with monkeypatch.context() as patch:
        count(mx, "eval", "evaluations")
        for name in ("tolist", "item", "__float__", "__int__", "__bool__"):
            count(mx.array, name, "reads")
        for name in ("array", "asarray"):
            count(np, name, "reads", lambda first, *_: isinstance(first, mx.array))
        work()
    return dict(counts)


@pytest.mark.parametrize("rollout_length", [8, 24])
def test_a_step_waits_twice_however_long_it_plays(as_on_a_gpu, tmp_path, monkeypatch, rollout_length):
    changes = {"rollout_length": rollout_length, "max_episode_steps": 5, "bootstrap_time_limit": True}
    toml = write_disco_project(tmp_path, {f"method.{key}": value for key, value in changes.items()})
    with closing(build_trainer(load_settings(toml), Control())) as trainer:
        counts = round_trips(monkeypatch, lambda: trainer.step(Control()))
    # The policy's one folded layer is two arrays, and the update's figures are one.
    assert counts == {"evaluations": 2, "reads": 3}


@pytest.mark.parametrize(("most_work", "reads"), [(experience.MOST_HOST_WORK, 0), (0, 1)])
def test_only_a_large_policy_plays_on_the_device_and_both_give_the_agents_logits(
    as_on_a_gpu, monkeypatch, most_work, reads
):
    random = np.random.default_rng(0)
    agent = {name: mx.array(random.normal(size=w.shape)) for name, w in new_agent(3, 4, [8, 6, 7], 4, 4, 0).items()}
    observations = random.normal(size=(5, 3)).astype(np.float32)
    monkeypatch.setattr(experience, "MOST_HOST_WORK", most_work)
    actor = experience.Actor(agent, len(observations))
    assert round_trips(monkeypatch, lambda: actor.logits(observations)).get("reads", 0) == reads
    expected = np.array(policy_logits(agent, mx.array(observations)))
    np.testing.assert_allclose(actor.logits(observations), expected, atol=1e-4)
