"""The update, against the authors' implementation and on cases that its values cannot tell apart."""

import re

import mlx.core as mx
import numpy as np
import pytest

from engine.core.control import Control
from engine.experiments.disco.agent import forward, new_agent
from engine.experiments.disco.learner import Learner, adam_step, update
from engine.experiments.disco.rule import Beliefs, Rule
from engine.experiments.disco.values import Batch, Moments, estimate, squash, unsquash
from engine.experiments.disco.weights import SHAPES, TRAJECTORY, load_rule_weights, random_weights


def close(ours, theirs, tolerance):
    np.testing.assert_allclose(np.array(ours), theirs, atol=tolerance, rtol=0)


def test_consecutive_updates_match_the_authors(shared_reference):
    known = dict(np.load(shared_reference / "disco_updates.npz"))
    weights = load_rule_weights(str(shared_reference / "disco_103.npz"), 0, Control())
    assert {name: weights[f"{name}/w"].shape for name in SHAPES} == SHAPES
    agent = {key.removeprefix("initial/"): mx.array(known[key]) for key in known if key.startswith("initial/")}
    torso = [agent[name].shape[1] for name in sorted(agent) if re.fullmatch(r"torso\.\d+\.w", name)]
    observed, actions = known["update0/observation"].shape[-1], known["update0/policy_logits"].shape[-1]
    sizes = observed, actions, torso, agent["cell.w"].shape[1] // 4, agent["q.0.w"].shape[1]
    assert {name: each.shape for name, each in new_agent(*sizes, 0).items()} == {
        name: each.shape for name, each in agent.items()
    }
    rule = Rule(weights)
    learner = Learner.starting_from(agent, rule)
    for number in range(sum(key.endswith("/loss") for key in known)):
        own = {key.partition("/")[2]: known[key] for key in known if key.startswith(f"update{number}/")}
        given = [mx.array(own[name]) for name in ("observation", "action", "behaviour_logits", "reward", "done")]
        batch = Batch(*given, mx.zeros(own["reward"].shape))
        close(forward(learner.agent, batch.observation_SBF).policy, own["policy_logits"], 1e-3)
        made = update(learner, rule, batch, 0.01)
        learner, values = made.learner, made.values
        loosely = {"q_value": values.q_SBA, "q_target": values.return_TB, "advantage": values.advantage_TB}
        loosely |= {"normalized_advantage": values.normal_advantage_TB, "action_advantage": values.action_advantage_SBA}
        loosely |= dict(zip(("policy_target", "y_target", "z_target"), made.targets, strict=True))
        for name, ours in loosely.items():
            close(ours, own[name], 1e-3)
        tightly = {"loss": made.loss, "gradient_norm": made.gradient_norm}
        tightly |= {"lifetime_hidden": learner.lifetime.hidden, "lifetime_cell": learner.lifetime.cell}
        tightly |= {f"gradient/{name}": made.gradient[name] for name in agent if number == 0}
        for name, ours in tightly.items():
            close(ours, own[name], 1e-4)
    for name in agent:
        close(learner.agent[name], known[f"final/{name}"], 1e-4)


def small_case(steps=4, **fields):
    random = np.random.default_rng(0)
    batch = Batch(
        mx.array(random.normal(size=(steps, 2, 3)), mx.float32),
        mx.array(random.integers(2, size=(steps, 2))),
        mx.zeros((steps, 2, 2)),
        mx.ones((steps, 2)),
        mx.zeros((steps, 2), mx.bool_),
        mx.zeros((steps, 2)),
    )._replace(**fields)
    agents = [new_agent(3, 2, [8], 4, 4, seed) for seed in (0, 1)]
    for agent, lean in zip(agents, (2.0, -2.0), strict=True):
        agent["policy.b"] = mx.array([lean, 0.0])
    outputs = [forward(agent, batch.observation_SBF) for agent in agents]
    return batch, agents, outputs, estimate(batch, *outputs, Moments(mx.array(0.0), mx.array(0.0)), 1)


def test_the_target_copys_z_is_weighted_by_the_agents_policy():
    batch, _, outputs, values = small_case()
    weights = random_weights(0)
    weights["lstm/mlp_1/~/linear_0/w"] *= 1e3  # So that the actions' summaries differ.
    agent, target = map(Beliefs.of, outputs)
    features, _ = Rule(weights).encode(TRAJECTORY, batch, agent, target, values)
    hidden = mx.maximum(target.z_SBAF @ weights["lstm/mlp_1/~/linear_0/w"], 0)
    z = (hidden @ weights["lstm/mlp_1/~/linear_1/w"])[..., 0]
    right, wrong = (np.array((each.policy_SBA * z).sum(axis=-1)) for each in (agent, target))
    assert np.abs(right - wrong).max() > 1e-2
    close(features[..., 19], right[:-1], 1e-5)
    close(features[..., 20], right[1:], 1e-5)


def test_adams_direction_is_clipped_and_the_target_follows_the_old_weights():
    one = {"w": mx.ones(3)}
    stale = {"m": {"w": mx.zeros(3)}, "v": {"w": mx.array([0.0, 0.0, 4.0])}}
    learner = Learner(one, {"w": mx.zeros(3)}, **stale, moments=None, lifetime=None, updates=100_000)
    moved = adam_step(learner, {"w": mx.array([2.0, -2.0, 2.0])}, 0.1)
    close(moved.agent["w"], [0.9, 1.1, 0.99], 1e-6)  # Unclipped, the first two would move by 0.316.
    close(moved.target["w"], [0.1] * 3, 1e-6)


def test_an_end_cuts_the_return_and_a_time_limit_keeps_the_value_of_where_it_stood():
    done = mx.array([[False] * 2, [False] * 2, [True] * 2, [False] * 2])
    values = small_case(done_SB=done, unfinished_SB=done * mx.array([0.0, 10.0]))[3]
    close(values.return_TB[1], [1, 1 + 0.997 * 10], 1e-5)


def test_unsquash_inverts_squash():
    x = mx.array([-20000.0, -3.5, -1e-3, 0.0, 0.25, 333.0])
    np.testing.assert_allclose(np.array(unsquash(squash(x))), np.array(x), rtol=1e-5, atol=1e-6)


def test_an_update_that_is_not_finite_changes_nothing():
    batch, (agent, _), *_ = small_case(reward_SB=mx.full((4, 2), float("inf")))
    rule = Rule(random_weights(0))
    learner = Learner.starting_from(agent, rule)
    made = update(learner, rule, batch, 0.1)
    assert (made.gradient_norm, made.learner is learner) == (None, True)


def test_first_weights_are_truncated_normals():
    agent = new_agent(4, 2, [512, 512], 128, 128, 0)
    for name, deviation in {"y.w": 0.01, "torso.1.w": 512**-0.5, "cell.w": 130**-0.5}.items():
        assert float(mx.abs(agent[name]).max()) == pytest.approx(2 * deviation, rel=0.01)
        assert float(agent[name].std()) == pytest.approx(0.8796 * deviation, rel=0.02)
    assert not any(weight.any() for name, weight in agent.items() if name.endswith(".b"))
