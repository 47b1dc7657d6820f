"""The update, against the authors' implementation and on cases that its values cannot tell apart."""

import re

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.experiments.disco.agent import forward, new_agent
from engine.experiments.disco.learner import Learner, _worked_out, adam_numbers, adam_step, update
from engine.experiments.disco.rule import Rule
from engine.experiments.disco.values import Batch, Moments, estimate, moment_weight, squash, unsquash
from engine.experiments.disco.weights import SHAPES, TRAJECTORY, load_rule_weights, random_weights


def close(ours, theirs, tolerance):
    np.testing.assert_allclose(np.array(ours), theirs, atol=tolerance, rtol=0)


def test_consecutive_updates_match_the_authors(shared_reference, either_library):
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
        close(forward(learner.agent, batch.observation_SBF)[0].policy.logits, own["policy_logits"], 1e-3)
        made = update(learner, rule, batch, 0.01)
        learner, values = made.learner, made.values
        loosely = {"q_value": values.q_SBA, "q_target": values.return_TB, "advantage": values.advantage_TB}
        loosely |= {"normalized_advantage": values.normal_advantage_TB, "action_advantage": values.action_advantage_SBA}
        loosely |= dict(zip(("policy_target", "y_target", "z_target"), [t.logits for t in made.targets], strict=True))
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
    outputs = [forward(agent, batch.observation_SBF)[0] for agent in agents]
    return batch, agents, outputs, estimate(batch, *outputs, Moments(mx.array(0.0), mx.array(0.0)), moment_weight(1))


def plain_loss(agent, batch, targets, return_TB):
    """Layer by layer and for the actions taken, as the authors write it, for MLX to differentiate."""

    def layers(name, x, depth):
        for index in range(depth):
            x = (nn.relu(x) if index else x) @ agent[f"{name}.{index}.w"] + agent[f"{name}.{index}.b"]
        return x

    def layer(name, x):
        return x @ agent[f"{name}.w"] + agent[f"{name}.b"]

    def kl(target, logits):
        return nn.losses.kl_div_loss(nn.log_softmax(logits), nn.log_softmax(mx.stop_gradient(mx.array(target))))

    embedding = layers("torso", batch.observation_SBF, sum(name.startswith("torso") for name in agent) // 2)
    policy, root = layer("policy", embedding), layer("root", embedding[:-1])
    asked = mx.eye(policy.shape[-1])[batch.action_SB[:-1]]
    i, g, f, o = mx.split(layer("cell", mx.concatenate([asked, mx.tanh(root)], axis=-1)), 4, axis=-1)
    hidden = mx.sigmoid(o) * mx.tanh(mx.sigmoid(f + 1) * root + mx.sigmoid(i) * mx.tanh(g))
    position, q = squash(mx.array(return_TB))[..., None] + 300, nn.log_softmax(layers("q", hidden, 2))
    lower = mx.floor(position)
    below, above = (mx.take_along_axis(q, lower.astype(mx.int32) + offset, axis=-1) for offset in (0, 1))
    losses = (
        kl(targets.policy_TBA.logits, policy[:-1])
        + kl(targets.y_TBF.logits, layer("y", embedding[:-1]))
        + kl(targets.z_TBF.logits, layers("z", hidden, 2))
        + kl(policy[1:], layers("next_policy", hidden, 2)) * ~batch.done_SB[1:]
        - 0.2 * (below + (position - lower) * (above - below))[..., 0]
    )
    return (losses * ~batch.done_SB[:-1]).sum() / (~batch.done_SB[:-1]).sum()


@pytest.mark.parametrize("torso", [[8], [8, 6, 7]])
def test_the_written_out_gradient_is_mlxs_own_and_stays_in_float32(either_library, torso):
    random = np.random.default_rng(1)
    done, action = mx.array(random.random((6, 2)) < 0.3), mx.array(random.integers(3, size=(6, 2)))
    batch = small_case(6)[0]._replace(done_SB=done, action_SB=action, behaviour_SBA=mx.zeros((6, 2, 3)))
    agent = {
        name: w + 0.3 * mx.array(random.normal(size=w.shape)) for name, w in new_agent(3, 3, torso, 4, 5, 0).items()
    }
    rule = Rule(random_weights(0))
    made = update(Learner.starting_from(agent, rule), rule, batch, 0.1)
    loss, gradient = mx.value_and_grad(plain_loss)(agent, batch, made.targets, made.values.return_TB)
    close(made.loss, float(loss), 1e-5)
    assert made.gradient.keys() == gradient.keys()
    for name, expected in gradient.items():
        assert mx.abs(expected).max() > 1e-3
        close(made.gradient[name], expected, 1e-5)
    results = tree_flatten([made.gradient, made.values, made.targets])
    assert {np.asarray(each).dtype.name for _, each in results} == {"float32"}


def test_the_target_copys_z_is_weighted_by_the_agents_policy():
    batch, _, outputs, values = small_case()
    weights = random_weights(0)
    weights["lstm/mlp_1/~/linear_0/w"] *= 1e3  # So that the actions' summaries differ.
    agent, target = outputs
    features, _ = Rule(weights).encode(TRAJECTORY, batch, agent, target, values)
    hidden = mx.maximum(target.z.probabilities @ weights["lstm/mlp_1/~/linear_0/w"], 0)
    z = (hidden @ weights["lstm/mlp_1/~/linear_1/w"])[..., 0]
    right, wrong = (np.array((each.policy.probabilities * z).sum(axis=-1)) for each in (agent, target))
    assert np.abs(right - wrong).max() > 1e-2
    close(features[..., 19], right[:-1], 1e-5)
    close(features[..., 20], right[1:], 1e-5)


def test_adams_direction_is_clipped_and_the_target_follows_the_old_weights():
    one = {"w": mx.ones(3)}
    stale = {"m": {"w": mx.zeros(3)}, "v": {"w": mx.array([0.0, 0.0, 4.0])}}
    learner = Learner(one, {"w": mx.zeros(3)}, **stale, moments=None, lifetime=None, updates=100_000)
    moved = adam_step(learner, {"w": mx.array([2.0, -2.0, 2.0])}, adam_numbers(100_001, 0.1))
    close(moved.agent["w"], [0.9, 1.1, 0.99], 1e-6)  # Unclipped, the first two would move by 0.316.
    close(moved.target["w"], [0.1] * 3, 1e-6)


def test_an_end_cuts_the_return_and_a_time_limit_keeps_the_value_of_where_it_stood():
    done = mx.array([[False] * 2, [False] * 2, [True] * 2, [False] * 2])
    values = small_case(done_SB=done, unfinished_SB=done * mx.array([0.0, 10.0]))[3]
    close(values.return_TB[1], [1, 1 + 0.997 * 10], 1e-5)


def test_unsquash_inverts_squash():
    x = mx.array([-20000.0, -3.5, -1e-3, 0.0, 0.25, 333.0])
    np.testing.assert_allclose(np.array(unsquash(squash(x))), np.array(x), rtol=1e-5, atol=1e-6)


def test_an_update_that_is_not_finite_changes_nothing(either_library):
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


def test_the_update_traces_into_one_graph_as_a_gpu_compiles_it(as_on_a_gpu, tmp_path):
    """Exporting traces it as compiling does, which fails if anything in it reads an array."""
    batch, (agent, _), *_ = small_case()
    rule = Rule(random_weights(0))
    learner = Learner.starting_from(agent, rule)

    def figures(weight, numbers):
        return _worked_out(learner.arrays(), rule.weights, tuple(batch), weight, numbers)[1]

    numbers = mx.array(moment_weight(1)), adam_numbers(1, 0.1)
    mx.export_function(str(tmp_path / "update.mlxfn"), figures, *map(mx.ones_like, numbers))
    (traced,) = mx.import_function(str(tmp_path / "update.mlxfn"))(*numbers)
    close(traced[0], update(learner, rule, batch, 0.1).loss, 1e-5)
