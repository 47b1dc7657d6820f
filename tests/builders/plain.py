"""A step of GRPO with no KL, beside one plain pass over each whole sequence."""

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.models.vision.features import embed
from engine.models.vision.passes import plain_logits
from engine.training import step as step_module


def step_with_gradient(trainer, monkeypatch, spread=0.05):
    """The step's batch and gradient, with no update made. The adapter is first made to matter."""
    policy, seen = trainer.policy, {}
    policy.set_weights(
        {name: spread * mx.random.normal(each.shape, key=mx.random.key(1)) for name, each in policy.weights().items()}
    )
    monkeypatch.setattr(step_module.Optimizer, "updates_made", 1)  # It is no longer the reference.
    with_sequences = step_module.with_sequences
    monkeypatch.setattr(step_module, "with_sequences", lambda *given: seen.setdefault("batch", with_sequences(*given)))

    def apply(gradient, *_):
        seen["gradient"] = gradient.by_weight
        return step_module.Update(gradient.loss, gradient.aux, 1.0)

    monkeypatch.setattr(trainer.optimizer, "apply", apply)
    result = trainer.step(Control())
    return seen["batch"], seen["gradient"], result


def check_against_a_plain_pass(policy, batch, gradient):
    episodes = [
        (task.prompt, each) for task, group in zip(batch.tasks, batch.groups, strict=True) for each in group.rollouts
    ]

    def logprobs(prompt, rollout):
        if prompt.image_inputs:
            logits = plain_logits(policy.network, prompt, embed(policy.network, prompt), mx.array([rollout.token_ids]))[
                0
            ]
        else:
            logits = policy.network(mx.array([prompt.token_ids + rollout.token_ids]))[0, len(prompt) - 1 : -1]
        chosen = mx.take_along_axis(
            nn.log_softmax(policy.allowed(logits)), mx.array(rollout.token_ids)[:, None], axis=-1
        )
        return chosen[:, 0] * mx.array(rollout.mask or 1)

    def loss():
        rows = [logprobs(prompt, each) for prompt, each in episodes]
        means = [-each.advantage * row.sum() / each.length for row, (_, each) in zip(rows, episodes, strict=True)]
        return mx.stack(means).mean(), rows

    assert any((not each.mask or 0 in each.mask) and each.advantage for _, each in episodes)
    policy.network.train()
    (_, rows), tree = nn.value_and_grad(policy.network, loss)()
    for row, (_, rollout) in zip(rows, episodes, strict=True):
        np.testing.assert_allclose(rollout.logprobs, row, atol=2e-4)
    plain = dict(tree_flatten(tree))
    largest = max(float(mx.abs(each).max()) for each in plain.values())
    assert largest > 0
    for name, wanted in plain.items():
        np.testing.assert_allclose(gradient[name], wanted, atol=1e-3 * largest)
