"""The trainer of `ppo`. Its value head sits on the policy's own hidden states."""

from dataclasses import dataclass, field, replace
from statistics import fmean

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.events import GroupsUpdated, Progress
from engine.core.records import Group, Metrics, Rollout, finite
from engine.learners.micro_batches import MicroBatch, plan_passes
from engine.methods.alignment_methods import Ppo
from engine.objectives.ppo import Floats, generalised_advantages, ppo_loss, token_rewards, whitened
from engine.policies.reference import Reference
from engine.training.collect import Task, sampled_weights
from engine.training.gradients import Measured, accumulate, descend
from engine.training.rewarded_trainer import RewardedTrainer


@dataclass
class Trajectory:
    """A completion, with what stays fixed over a step's epochs. Each array has a value per token."""

    token_ids: list[int]
    weights: list[float]
    score: float
    kl: float = field(init=False)
    logprobs: Floats = field(init=False)
    values: Floats = field(init=False)
    returns: Floats = field(init=False)
    advantages: Floats = field(init=False)


class PpoTrainer(RewardedTrainer):
    @property
    def _method(self) -> Ppo:
        assert isinstance(self._settings.method, Ppo)
        return self._settings.method

    def _load_other_models(self, control: Control) -> None:
        super()._load_other_models(control)
        self._reference = Reference(self.policy, False, control)

    def _learn(self, tasks: list[Task], groups: list[Group], control: Control) -> tuple[Metrics, list[Group]]:
        by_group = [[self._trajectory(rollout) for rollout in group.rollouts] for group in groups]
        trajectories = [each for group in by_group for each in group]
        prompts = (task.prompt.token_ids for task in tasks)
        batches = plan_passes(self.policy, control.ranks.own(list(zip(prompts, by_group, strict=True))))
        for index, batch in enumerate(batches):
            control.emit(Progress("reference", index, len(batches)))
            control.poll()
            self._estimate_advantages(batch)
        _share_estimates(by_group, control)
        for each, advantages in zip(trajectories, whitened([each.advantages for each in trajectories]), strict=True):
            each.advantages = advantages
        groups = [
            replace(group, rollouts=list(map(_described, group.rollouts, own)))
            for group, own in zip(groups, by_group, strict=True)
        ]
        control.emit(GroupsUpdated(groups))

        figures = self._run_epochs(
            batches, sum(weight > 0 for each in trajectories for weight in each.weights), control
        )
        returns, values = (
            np.concatenate([getattr(each, name) for each in trajectories]) for name in ("returns", "values")
        )
        return figures | {
            "kl": finite(sum(each.kl for each in trajectories) / len(values)),
            "value": finite(fmean(values)),
            "explained_variance": finite(1 - (returns - values).var() / returns.var()) if returns.var() else None,
        }, groups

    def _trajectory(self, rollout: Rollout) -> Trajectory:
        weights = sampled_weights(self.policy.chat, rollout, self._method.loss_modifiers)
        return Trajectory(rollout.token_ids, weights, rollout.reward or 0.0)

    def _estimate_advantages(self, batch: MicroBatch[Trajectory]) -> None:
        method, given = self._method, (batch.prompts, batch.completions, self._method.temperature)
        arrays = (*self.policy.logprobs_and_head(*given), self._reference.logprobs(*given))
        logprobs_BT, values_BT, reference_BT = (np.array(array, np.float64) for array in arrays)
        for row, each in enumerate(batch.rollouts):
            each.logprobs, each.values, reference_T = (
                array[row, : len(each.token_ids)] for array in (logprobs_BT, values_BT, reference_BT)
            )
            each.kl = float((each.logprobs - reference_T).sum())
            rewards_T = token_rewards(each.score, each.logprobs, reference_T, method.kl_coef)
            each.advantages = generalised_advantages(rewards_T, each.values, method.gamma, method.lam)
            each.returns = each.advantages + each.values

    def _run_epochs(self, batches: list[MicroBatch[Trajectory]], tokens: int, control: Control) -> Metrics:
        method = self._method

        def measure(batch: MicroBatch[Trajectory]) -> Measured:
            def fixed(name: str) -> mx.array:
                return batch.per_token([list(map(float, getattr(each, name))) for each in batch.rollouts])

            result = ppo_loss(
                method,
                *self.policy.logprobs_and_head(batch.prompts, batch.completions, method.temperature),
                old_logprobs_BT=fixed("logprobs"),
                old_values_BT=fixed("values"),
                advantages_BT=fixed("advantages"),
                returns_BT=fixed("returns"),
                weights_BT=fixed("weights"),
                step_tokens=tokens,
            )
            parts = {"policy_loss": result.policy_loss, "value_loss": result.value_loss}
            return result.loss, parts | {"clipped": result.clipped_BT.sum()}

        figures: Metrics = {"updates": 0, "clipped_fraction": 0.0}
        for epoch in range(method.num_ppo_epochs):
            total = accumulate(self.policy, batches, measure, control, batches)
            names = ("policy_loss", "value_loss", "clipped")
            sums = {name: control.ranks.sum(sum(float(found[name]) for found in total.found)) for name in names}
            made = descend(
                self._optimizer, total.loss, total.by_weight, self._settings.train, self._steps_done + 1, control
            )
            if epoch == 0:
                figures |= made | {name: finite(sums[name]) for name in ("policy_loss", "value_loss")}
            if made["grad_norm"] is None:
                break
            figures["updates"] += 1
            figures["clipped_fraction"] += sums["clipped"] / (max(tokens, 1) * method.num_ppo_epochs)
        return figures


def _share_estimates(by_group: list[list[Trajectory]], control: Control) -> None:
    """Each rank has made those of its own groups, and advantages are whitened over all."""
    if control.ranks.size == 1:
        return
    names = ("logprobs", "values", "returns", "advantages")
    own = [
        [[each.kl, *(getattr(each, name).tolist() for name in names)] for each in group]
        for group in control.ranks.own(by_group)
    ]
    for group, estimates in zip(by_group, control.ranks.gather(own), strict=True):
        for each, (kl, *arrays) in zip(group, estimates, strict=True):
            vars(each).update(zip(names, map(np.array, arrays), strict=True), kl=kl)


def _described(rollout: Rollout, trajectory: Trajectory) -> Rollout:
    """Its advantage is the mean of its tokens', and its value is what the head expected before the first."""
    details = {"kl": finite(trajectory.kl), "value": finite(float(trajectory.values[0]))}
    return replace(rollout, advantage=finite(fmean(trajectory.advantages)), details=details)
