"""The learning half of a step: from scored groups to new weights."""

from dataclasses import dataclass

import mlx.core as mx

from engine.core.control import Control
from engine.core.events import Progress
from engine.core.records import Group, Metrics, Rollout, finite
from engine.learners.micro_batches import MicroBatch, by_divided_prompt, plan_passes
from engine.models.policy import Policy, Weights
from engine.objectives.group import TokenCounts, group_loss, kl_estimate
from engine.settings import GroupMethod, Settings
from engine.training.collect import sampled_weights
from engine.training.gradients import Measured, accumulate, descend
from engine.training.optimizer import Optimizer


@dataclass
class Pass:
    """A micro-batch, with the log-probabilities that stay fixed over a step's iterations."""

    batch: MicroBatch[Rollout]
    reference_BT: mx.array | None = None
    old_BT: mx.array | None = None


@dataclass
class Gradient:
    loss: float
    clipped_tokens: int
    by_weight: Weights


def learn(
    policy: Policy,
    optimizer: Optimizer,
    settings: Settings,
    prompts: list[list[int]],
    groups: list[Group],
    control: Control,
) -> Metrics:
    method, step = settings.method, groups[0].step
    assert isinstance(method, GroupMethod)
    weights = [sampled_weights(policy.chat, each, method.loss_modifiers) for group in groups for each in group.rollouts]
    size = TokenCounts(len(weights), max(1, sum(weight > 0 for each in weights for weight in each)))

    def plan(teaching: bool) -> list[Pass]:
        chosen = [
            (prompt, group.rollouts)
            for prompt, group in control.ranks.own(list(zip(prompts, groups, strict=True)))
            if _teaches(group, method) == teaching
        ]
        return list(map(Pass, plan_passes(policy, chosen)))

    passes = plan(teaching=True)
    has_kl = bool(method.beta or method.track_kl)
    measured = passes + plan(teaching=False) if has_kl else []
    if measured:
        _add_reference(policy, measured, method.temperature, control)

    figures: Metrics = {"loss": 0.0, "grad_norm": 0.0, "weight_change": 0.0, "updates": 0}
    clipped_tokens = 0
    for iteration in range(method.num_iterations if any(_teaches(group, method) for group in groups) else 0):
        gradient = accumulate_gradient(policy, method, passes, size, control)
        made = descend(optimizer, gradient.loss, gradient.by_weight, settings.train, step, control)
        if iteration == 0:
            figures |= made
        if made["grad_norm"] is None:
            break
        figures["updates"] += 1
        clipped_tokens += gradient.clipped_tokens
    kl = control.ranks.sum(sum(map(_summed_kl, measured))) / sum(map(len, weights))
    return figures | {
        "kl": finite(kl) if has_kl else None,
        "clipped_fraction": control.ranks.sum(clipped_tokens) / (size.tokens * method.num_iterations),
    }


def accumulate_gradient(
    policy: Policy, method: GroupMethod, passes: list[Pass], size: TokenCounts, control: Control
) -> Gradient:
    def measure(each: Pass) -> Measured:
        batch = each.batch
        logprobs_BT = policy.logprobs(batch.prompts, batch.completions, method.temperature)
        # The first iteration's policy is the one that sampled. Its own figures, unlike the sampler's, hold
        # no rounding that a narrow clip range would take for movement.
        old_BT = mx.stop_gradient(logprobs_BT) if each.old_BT is None else each.old_BT
        advantages_B = mx.array([rollout.advantage or 0.0 for rollout in batch.rollouts])
        weights_BT = batch.per_token(
            [sampled_weights(policy.chat, one, method.loss_modifiers) for one in batch.rollouts]
        )
        result = group_loss(method, logprobs_BT, old_BT, each.reference_BT, advantages_B, weights_BT, size)
        return result.loss, {"clipped": result.clipped_BT.sum(), "old": old_BT}

    total = accumulate(policy, passes, measure, control, [each.batch for each in passes])
    for each, found in zip(passes, total.found, strict=True):
        each.old_BT = found["old"]
    return Gradient(total.loss, sum(int(found["clipped"]) for found in total.found), total.by_weight)


def _add_reference(policy: Policy, passes: list[Pass], temperature: float, control: Control) -> None:
    with policy.as_reference():
        for prompt, places in by_divided_prompt([each.batch for each in passes]):
            control.emit(Progress("reference", places[0], len(passes)))
            with policy.given(policy.prompt_as_read(prompt) if prompt else None):
                for each in (passes[place] for place in places):
                    control.poll()
                    each.reference_BT = policy.logprobs(each.batch.prompts, each.batch.completions, temperature)
                    mx.eval(each.reference_BT)


def _teaches(group: Group, method: GroupMethod) -> bool:
    """A tied group has no advantage, so only a KL penalty gives it a gradient."""
    return bool(method.beta) or any(rollout.advantage for rollout in group.rollouts)


def _summed_kl(each: Pass) -> float:
    assert each.reference_BT is not None
    batch = each.batch
    sampled_BT = batch.per_token([rollout.logprobs for rollout in batch.rollouts])
    kl_BT = kl_estimate(sampled_BT if each.old_BT is None else each.old_BT, each.reference_BT)
    return float(mx.where(batch.mask(), kl_BT, 0).sum())
