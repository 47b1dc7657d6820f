import json
import random
from contextlib import closing
from statistics import fmean

import gymnasium
import numpy as np
import pytest

from engine.core.control import Control
from engine.experiments.disco import trainer as disco
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from presets import find_toml
from tests.builders.agents import write_disco_project

CENTRED = "def shaped(observation, action, reward):\n    return reward - abs(observation[0]) + 10 * action\n"


class Grid(gymnasium.Env):
    """Shaped like MiniGrid, with actions from -1, an array that it reuses, and no time limit."""

    action_space = gymnasium.spaces.Discrete(3, start=-1)
    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(-600, 600, (3, 3), np.int64), mission=gymnasium.spaces.Text(9)
    )

    def __init__(self, unseeded=False):
        self._image, self._unseeded = np.zeros((3, 3), np.int64), unseeded

    def reset(self, *, seed=None, options=None):
        self._image[:] = random.SystemRandom().randrange(10**6) * self._unseeded
        return {"image": self._image, "mission": "go"}, {}

    def step(self, action):
        self._image[0, 0] += action
        return {"image": self._image, "mission": "go"}, float(action), False, False, {}


gymnasium.register("TillerGrid-v0", Grid)


def batches_of(toml, monkeypatch, steps):
    seen, update = [], disco.update
    monkeypatch.setattr(disco, "update", lambda *given: seen.append(given[2]) or update(*given))
    with closing(build_trainer(load_settings(toml), Control())) as trainer:
        return [trainer.step(Control()) for _ in range(steps)], seen


@pytest.mark.parametrize(
    "changes",
    [
        {
            "method.replay_batch": 3,
            "method.replay_size": 5,
            "method.max_episode_steps": 9,
            "method.bootstrap_time_limit": True,
        },
        {"method.environment": "FrozenLake-v1", "method.environment_options": {"map_name": "8x8"}},
        {"method.environment": "Blackjack-v1"},
        {"method.environment": "TillerGrid-v0", "method.eval_episodes": 1},
    ],
    ids=["CartPole with replay", "a random grid", "tuples", "a dictionary"],
)
@pytest.mark.slow
def test_resumed_and_forked_equal_uninterrupted(tiller, tmp_path, changes):
    toml = write_disco_project(tmp_path, changes, CENTRED)
    tiller("run", toml, "--dir", tmp_path / "whole")
    tiller("run", toml, "--dir", tmp_path / "parts", set=["train.steps=2"])
    assert "not exact" not in tiller("resume", tmp_path / "parts", set=["train.steps=6"]).output
    tiller("fork", tmp_path / "whole", "--step", 3, "--dir", tmp_path / "fork")
    tiller("resume", tmp_path / "fork")
    assert tiller.history(tmp_path / "whole") == tiller.history(tmp_path / "parts") == tiller.history(tmp_path / "fork")
    played = tiller.json("eval", tmp_path / "parts")[0]
    assert played == {"step": 6} | tiller.json("metrics", tmp_path / "whole")[-1]["eval"]
    assert all(row["grad_norm"] > 0 for row in tiller.json("metrics", tmp_path / "whole"))


@pytest.mark.slow
def test_episodes_go_on_across_updates_and_their_returns_are_unshaped(tiller, tmp_path):
    tiller("run", write_disco_project(tmp_path, {"train.steps": 30, "train.checkpoint_every": 0}, CENTRED))
    running, ended = [0, 0], []
    for metrics in tiller.json("metrics", "agent-1"):
        rollouts = tiller.json("rollouts", "agent-1", "--step", metrics["step"])
        for step, index in np.ndindex(8, 2):
            running[index] += 1
            if step in rollouts[index]["ends"]:
                ended.append(running[index])
                running[index] = 0
        assert metrics["episode_return"] == (pytest.approx(fmean(ended[-10:])) if ended else None)
        assert (metrics["episodes"], [each["episode_return"] for each in rollouts]) == (len(ended), running)
        for each in rollouts:
            shaped = 8 - sum(abs(seen[0]) for seen in each["observations"]) + 10 * sum(each["token_ids"])
            assert each["reward"] == each["rewards"]["shaped"] == pytest.approx(shaped, abs=1e-3)
        assert metrics["actions"][1] == fmean(action for each in rollouts for action in each["token_ids"])
    assert len(ended) > 10


def test_the_rule_gets_shaped_rewards_and_ends_with_the_next_observation(tmp_path, monkeypatch):
    changes = {
        "method.environment": "TillerGrid-v0",
        "method.max_episode_steps": 4,
        "method.bootstrap_time_limit": True,
    }
    shaping = "def shaped(observation, action, reward, next_observation): return next_observation[0] + 100 * reward"
    _, (first, second) = batches_of(write_disco_project(tmp_path, changes, shaping), monkeypatch, 2)
    moves, places = np.array(first.action_SB) - 1, np.array(first.observation_SBF)[..., 0]
    assert np.array(first.reward_SB)[1:].tolist() == (places + 101 * moves)[:-1].tolist()
    assert np.flatnonzero(np.array(first.done_SB)[:, 0]).tolist() == [4]
    assert np.flatnonzero(np.array(first.unfinished_SB)[:, 0]).tolist() == [4]
    assert np.flatnonzero(np.array(second.done_SB)[:, 0]).tolist() == [0, 4]
    assert not places[4].any()
    assert places[1:4].tolist() == moves[:3].cumsum(axis=0).tolist()


def test_replay_adds_recent_trajectories_to_the_fresh_ones(tmp_path, monkeypatch):
    toml = write_disco_project(tmp_path, {"method.replay_batch": 3, "method.replay_size": 4})
    _, batches = batches_of(toml, monkeypatch, 5)
    starts = [[tuple(each) for each in batch.observation_SBF[0].tolist()] for batch in batches]
    assert list(map(len, starts)) == [2, 4, 5, 5, 5]
    assert set(starts[4][2:]) < {*starts[2][:2], *starts[3][:2]}


def test_an_edit_is_tried_on_stored_steps(tiller, tmp_path):
    tiller("run", write_disco_project(tmp_path, {"train.steps": 2}), "--dir", tmp_path / "run")
    added = [f"rewards.shaped.file={tmp_path / 'shaping.py'}", "train.steps=3"]
    for body, said in [("(a, b): return 1", "(observation, action, reward)"), ("(a, b, c): return a[9]", "IndexError")]:
        (tmp_path / "shaping.py").write_text(f"def shaped{body}")
        assert said in tiller("resume", tmp_path / "run", set=added, status=2).output
    (tmp_path / "shaping.py").write_text("def shaped(observation, action, reward): return -reward")
    assert "mean reward 8.00 → -8.00" in tiller("resume", tmp_path / "run", set=added).output
    assert [row["step_reward"] for row in tiller.json("metrics", tmp_path / "run")] == [1, 1, -1]


def test_the_export_plays_in_numpy_alone(tiller, tmp_path):
    tiller("run", write_disco_project(tmp_path, {"method.torso": [8, 6]}))
    tiller("export", "agent-1", "--to", tmp_path / "out", "--step", 5)
    agent = np.load(tmp_path / "out/agent.npz", allow_pickle=False)
    assert json.loads(str(agent["about"]))["environment"] == "CartPole-v1"
    rollout = tiller.json("rollouts", "agent-1", "--step", 6)[0]
    hidden = np.maximum(rollout["observations"] @ agent["torso.0.w"] + agent["torso.0.b"], 0)
    logits = (hidden @ agent["torso.1.w"] + agent["torso.1.b"]) @ agent["policy.w"] + agent["policy.b"]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert logprobs[range(8), rollout["token_ids"]] == pytest.approx(rollout["logprobs"], abs=2e-4)


def test_a_fork_may_have_another_seed_and_more_environments(tiller, tmp_path):
    tiller("run", write_disco_project(tmp_path, {"method.replay_batch": 2}))
    changes = ["seed=1", "method.num_environments=3", "method.rollout_length=5", "train.steps=8"]
    assert "fork" in tiller("resume", "agent-1", set=changes[1:], status=2).output
    tiller("fork", "agent-1", "--dir", tmp_path / "fork", set=changes)
    assert "not exact" not in tiller("resume", tmp_path / "fork").output
    assert [each["tokens"] for each in tiller.json("rollouts", tmp_path / "fork", "--step", 8)] == [5, 5, 5]
    for change in ("method.environment=Acrobot-v1", "method.torso=[4]", "method.name=gspo_lab"):
        assert "even in a fork" in tiller("fork", "agent-1", set=[change], status=2).output


def test_an_environment_that_ignores_its_seed_is_named_on_resuming(tiller, tmp_path):
    changes = {"method.environment": "TillerGrid-v0", "method.environment_options": {"unseeded": True}}
    tiller("run", write_disco_project(tmp_path, changes | {"train.steps": 1, "train.eval_every": 0}))
    assert "TillerGrid-v0 does not repeat" in tiller("resume", "agent-1", set=["train.steps=2"]).output


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("method.environment=Pendulum-v1", "discrete ones"),
        ("method.environment=CartPol-v1", "CartPole"),
        ("method.environment=absent_package:Game-v0", "absent_package"),
        ("method.environment_options={ gravity = 1 }", "method.environment_options: "),
        ("method.torso=[]", "method.torso"),
        ("model.name=x", "model: disco has no use for this"),
        ("train.batch_size=2", "train.batch_size: disco has no use for this"),
        ("rewards.cer.function=cer", "the built-ins score text"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_session(tiller, tmp_path, change, said):
    assert said in tiller("run", write_disco_project(tmp_path), set=[change], status=2).output
    assert tiller.json("list") == []


@pytest.mark.slow
def test_the_rule_learns_to_balance_and_random_weights_do_not(shared_reference):
    """One seed, and as many updates for the control as the rule needed. `benchmarks/control.py` measures whole runs."""

    def returns(weights, updates):
        settings = load_settings(find_toml("disco-cartpole"), {"method.weights": str(weights)})
        with closing(build_trainer(settings, Control())) as trainer:
            for _ in range(updates):
                metrics = trainer.step(Control()).metrics
                yield metrics["episode_return"] if metrics["episodes"] >= 10 else 0

    with closing(returns(shared_reference / "disco_103.npz", 400)) as learning:
        needed = next((update for update, mean in enumerate(learning, 1) if mean > 100), None)
    assert needed
    assert max(returns("random", needed)) < 50
