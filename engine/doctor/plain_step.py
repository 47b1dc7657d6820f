"""A step worked out again in the plainest way: in float32 on the CPU, one whole sequence at a time.

It shares neither the passes nor the objectives of training, so that a fault in those cannot cancel out.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from PIL import Image

from engine.core.records import Group
from engine.host.device import on_plain_cpu
from engine.models.policy import Policy, Weights
from engine.models.weights.precision import in_float32
from engine.tokens.prompt import Prompt

_DPO_BETA = 0.1


def plain_step(
    policy: Policy, weights: Weights, groups: list[Group], images: Sequence[Image.Image]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The log-probability of each token of the groups, and the gradient of their loss, for an adapter of `weights`."""
    prompts = [policy.chat.encode(group.prompt, images) for group in groups]
    with on_plain_cpu():
        network = in_float32(policy.network).train()

        def logprobs() -> list[list[mx.array]]:
            return [
                [
                    _logprobs(policy, network, prompt, each.token_ids) * mx.array(each.mask or 1)
                    for each in group.rollouts
                ]
                for prompt, group in zip(prompts, groups, strict=True)
            ]

        network.update(tree_unflatten([(name, mx.zeros_like(weight)) for name, weight in weights.items()]))
        reference = logprobs()
        network.update(tree_unflatten(list(weights.items())))

        def loss() -> tuple[mx.array, mx.array]:
            by_group = logprobs()
            losses = [_group_loss(*each) for each in zip(groups, by_group, reference, strict=True)]
            return mx.stack(losses).mean(), mx.concatenate([row for rows in by_group for row in rows])

        (_, flat), gradient = nn.value_and_grad(network, loss)()
        return np.array(flat), {name: np.array(each) for name, each in dict(tree_flatten(gradient)).items()}


def _logprobs(policy: Policy, network: nn.Module, prompt: Prompt, completion: list[int]) -> mx.array:
    tokens = mx.array([[*prompt.token_ids, *completion]])
    if inputs := dict(prompt.image_inputs):
        inputs.pop("attention_mask", None)
        logits_1TV = network(tokens, inputs.pop("pixel_values"), **inputs).logits
    else:
        logits_1TV = network(tokens)
    logprobs_T: mx.array = -nn.losses.cross_entropy(
        policy.allowed(logits_1TV[0, len(prompt) - 1 : -1]), mx.array(completion)
    )
    return logprobs_T


def _group_loss(group: Group, logprobs: list[mx.array], reference: list[mx.array]) -> mx.array:
    """DPO's for a pair. Otherwise what GRPO's gradient is the gradient of, on its first iteration."""
    if group.rollouts[0].advantage is None:
        chosen, rejected = (own.sum() - theirs.sum() for own, theirs in zip(logprobs, reference, strict=True))
        return mx.logaddexp(0, -_DPO_BETA * (chosen - rejected))
    return -mx.stack(
        [(each.advantage or 0) * own.sum() / each.length for each, own in zip(group.rollouts, logprobs, strict=True)]
    ).mean()
