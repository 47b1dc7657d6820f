"""Held-out metrics, from the same pieces as a step. Nothing is differentiated, and no state changes."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pkgutil import resolve_name
from statistics import fmean

import mlx.core as mx

from engine.core.control import Control, Unshown
from engine.core.events import Progress
from engine.core.records import Group, Metrics, Rollout, finite
from engine.data.examples import Dataset
from engine.learners.batch import Learner, Update
from engine.methods.metrics import rollout_metrics
from engine.policies.reference import Models
from engine.rewards.ocr_metrics import closest_answer, compute_ocr_metrics
from engine.settings import Settings
from engine.settings.rewards import TRANSCRIPTION_REWARDS, RewardSettings
from engine.tokens.tasks import TaskEncoder
from engine.training.collect import collect, with_sequences
from engine.training.scoring import Scoring

# Rows with responses are measured this many at a time, as if each lot were a step.
_RESPONSES_AT_ONCE = 64


def evaluate(
    settings: Settings, models: Models, dataset: Dataset, scoring: Scoring, step: int, control: Control
) -> Metrics | None:
    method, train, policy, held_out = settings.method, settings.train, models.policy, dataset.held_out
    sampling, at_once = method.sampling, _RESPONSES_AT_ONCE
    if sampling and train.eval_temperature is not None:
        sampling = replace(sampling, temperature=train.eval_temperature)
    if sampling and method.needs.rewards:
        at_once = max(1, train.batch_size * sampling.copies // train.eval_samples)
        sampling = replace(sampling, copies=train.eval_samples)
    encoder = TaskEncoder(policy.chat, policy.backend.config, settings)
    # The keys leave out the step, so evaluations differ by the policy and not by luck.
    encoded = (
        encoder.encode(held_out.examples, index, (settings.seed, "evaluation", index)) for index in held_out.indices
    )
    waiting, groups, summed_loss = filter(None, encoded), list[Group](), 0.0
    while tasks := list(islice(waiting, at_once)):  # A lot at a time, since each task holds its pixels.
        control.emit(Progress("evaluating", len(groups), len(held_out.indices)))
        batch = collect(policy, tasks, step, sampling, Unshown(control))
        scoring.score(batch, held_out.examples, Unshown(control))
        if not method.needs.rewards:
            batch = with_sequences(batch, policy.chat, method)
            for loss in _losses(resolve_name(method.learner)(method, models, batch, Unshown(control)), control):
                summed_loss += loss * len(tasks)
        groups += batch.groups
    if not groups:
        return None
    counts = {"rows": len(groups), "skipped_rows": len(held_out.indices) - len(groups)}
    if not method.needs.rewards:
        return {"loss": finite(control.ranks.sum(summed_loss) / len(groups))} | method.metrics(groups) | counts
    return (
        rollout_metrics(groups)
        | transcription_metrics(groups, settings.rewards, dataset.has_images)
        | {"pass_at_1": pass_at_1(groups, dataset.bucket_order, scoring.scorer.success)}
        | counts
    )


def _losses(learner: Learner, control: Control) -> list[float]:
    """Of each micro-batch. The learner records its results on the batch's groups."""
    parts, outputs = learner.prepare()[0], []
    for part in parts:
        control.poll()
        outputs.append(learner.loss(part))
        mx.eval(outputs[-1].loss, outputs[-1].aux)
    learner.report(parts, [Update(None, [output.aux for output in outputs])])
    return [float(output.loss) for output in outputs]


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


def pass_at_1(groups: list[Group], bucket_order: list[str], success: Callable[[Rollout], float | None]) -> Metrics:
    """The share of samples that fully succeed, by bucket. Data with no buckets has one, `all`."""
    passed: dict[str, list[bool]] = {name: [] for name in bucket_order or ["all"]}
    for group in groups:
        scores = map(success, group.rollouts)
        passed.setdefault(group.bucket or "all", []).extend(score >= 1 for score in scores if score is not None)
    return {name: fmean(outcomes) for name, outcomes in passed.items() if outcomes}
