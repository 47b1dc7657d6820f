"""Summaries of scored groups, for a step's metrics and for evaluation."""

from collections.abc import Callable, Iterable
from statistics import fmean

import numpy as np

from engine.core.records import Group, Metrics, Rollout, finite
from engine.rewards.ocr_metrics import closest_answer, compute_ocr_metrics
from engine.settings.rewards import TRANSCRIPTION_REWARDS, RewardSettings

# Rounding alone can set the same weights this far apart in two passes.
_TIED_MARGIN = 1e-5


def rollout_metrics(groups: list[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward": _mean(rollout.reward for rollout in rollouts),
        "rewards": {name: _mean(each.rewards[name] for each in rollouts) for name in rollouts[0].rewards},
        "length": fmean(len(rollout.token_ids) for rollout in rollouts),
        "cut_fraction": fmean(rollout.finish == "length" for rollout in rollouts),
        "unscored_fraction": fmean(set(rollout.rewards.values()) == {None} for rollout in rollouts),
    }


def spread_metrics(groups: list[Group]) -> Metrics:
    """Whether each reward varies, and how closely reward follows length among completions that compete."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    known = {
        name: [score for each in rollouts if (score := each.rewards[name]) is not None] for name in rollouts[0].rewards
    }
    rivals = [group.rollouts for group in groups] if len(groups[0].rollouts) > 1 else [rollouts]
    pairs = np.array([[(each.reward or 0.0, len(each.token_ids)) for each in group] for group in rivals], float)
    centred = (pairs - pairs.mean(axis=1, keepdims=True)).reshape(-1, 2)
    rewards, lengths = (centred / np.maximum(np.abs(centred).max(axis=0), _TIED_MARGIN)).T
    varies = min(np.abs(rewards).max(), np.abs(lengths).max()) == 1
    return {
        "reward_ranges": {name: [min(scores), max(scores)] if scores else None for name, scores in known.items()},
        "length_correlation": finite(float(np.corrcoef(rewards, lengths)[0, 1])) if varies else None,
    }


def transcription_metrics(groups: list[Group], rewards: list[RewardSettings], has_images: bool) -> Metrics:
    """`cer`, `wer` and `exact_match`, for a run that reads images or is rewarded for its characters."""
    if not has_images and not any(reward.callee in TRANSCRIPTION_REWARDS for reward in rewards):
        return {}
    pairs = [
        (rollout.completion, answer)
        for group in groups
        for rollout in group.rollouts
        if (answer := closest_answer(rollout.completion, group.answer)) is not None
    ]
    if not pairs:
        return {}
    completions, answers = zip(*pairs, strict=True)
    return compute_ocr_metrics(completions, answers, any(reward.case_sensitive for reward in rewards))


def preference_metrics(groups: list[Group]) -> Metrics:
    """Of pairs. `accuracy` is the share whose chosen response has the higher reward."""
    margins = [group.rollouts[0].details["margin"] for group in groups]
    return {
        "accuracy": _mean(map(_agreement, margins)),
        "margin": _mean(margins),
        "chosen_reward": _mean(group.rollouts[0].reward for group in groups),
        "rejected_reward": _mean(group.rollouts[1].reward for group in groups),
    }


def label_metrics(groups: list[Group]) -> Metrics:
    """`accuracy` is the share of responses whose implicit reward has its label's sign."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    desirable, undesirable = (
        _mean(each.reward for each in rollouts if each.details["label"] is label) for label in (True, False)
    )
    signed = (each.reward and each.reward * (1 if each.details["label"] else -1) for each in rollouts)
    return {
        "accuracy": _mean(map(_agreement, signed)),
        "margin": None if desirable is None or undesirable is None else desirable - undesirable,
        "chosen_reward": desirable,
        "rejected_reward": undesirable,
        "z": _mean(each.details["z"] for each in rollouts),
    }


def _agreement(margin: float | None) -> float | None:
    """A tie, such as every pair's before the first update, counts as half."""
    return None if margin is None else 0.5 if abs(margin) < _TIED_MARGIN else float(margin > 0)


def tied_fraction(groups: list[Group]) -> float:
    return fmean(not any(rollout.advantage for rollout in group.rollouts) for group in groups)


def pass_at_1(groups: list[Group], bucket_order: list[str], success: Callable[[Rollout], float | None]) -> Metrics:
    """The share of samples that fully succeed, by bucket. Data with no buckets has one, `all`."""
    passed: dict[str, list[bool]] = {name: [] for name in bucket_order or ["all"]}
    for group in groups:
        scores = map(success, group.rollouts)
        passed.setdefault(group.bucket or "all", []).extend(score >= 1 for score in scores if score is not None)
    return {name: fmean(outcomes) for name, outcomes in passed.items() if outcomes}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
