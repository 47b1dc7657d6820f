"""Held-out metrics, from the same pieces as a step. Nothing is differentiated, and no state changes."""

import time
from collections import Counter
from dataclasses import replace
from itertools import chain, islice, repeat
from pkgutil import resolve_name
from typing import Any

import mlx.core as mx

from engine.core.control import Control, Relay, Unshown
from engine.core.events import Event, GroupsUpdated, HeldOutScored, HeldOutUpdated, Progress
from engine.core.records import Group, Metrics, finite
from engine.data.dataset import Dataset
from engine.learners.batch import Learner, Update
from engine.methods.metrics import rollout_metrics
from engine.methods.success import ALL_ROWS
from engine.models.load import Models
from engine.models.weights.names import context_length
from engine.rewards.ocr_metrics import closest_answer, compute_ocr_metrics
from engine.rewards.success import success_candidates
from engine.settings import Settings
from engine.settings.rewards import TRANSCRIPTION_REWARDS, RewardSettings
from engine.tokens.tasks import TaskEncoder
from engine.training.collect import collect, with_sequences
from engine.training.scoring import Scoring

# Rows with responses are measured this many at a time, as if each lot were a step.
_RESPONSES_AT_ONCE = 64
# Small, so that there is soon something to see.
_FIRST_LOTS = (2, 6)


class _Streaming(Relay):
    """Tells of a lot's groups as held-out ones, numbered after those that are `done`, and keeps its phases back."""

    def __init__(self, control: Control, total: int) -> None:
        super().__init__(control)
        self.is_shown, self._total, self._began = control.is_shown, total, time.monotonic()
        self.done: list[Group] = []

    def numbered(self, groups: list[Group]) -> list[Group]:
        return [replace(group, group=len(self.done) + group.group) for group in groups]

    def report(self, written: int = 0) -> None:
        seconds = time.monotonic() - self._began
        self._control.emit(Progress("evaluating", len(self.done) + written, self._total, seconds))

    def emit(self, event: Event) -> None:
        if isinstance(event, GroupsUpdated):
            self.report(sum(all(each.finish for each in group.rollouts) for group in event.groups))
            self._control.emit(HeldOutUpdated(self.numbered(event.groups)))
        elif not isinstance(event, Progress):
            self._control.emit(event)


def evaluate(
    settings: Settings, models: Models, dataset: Dataset, scoring: Scoring, step: int, control: Control
) -> Metrics | None:
    method, train, policy, held_out = settings.method, settings.train, models.policy, dataset.held_out
    sampling, at_once, budget = settings.evaluation_sampling, _RESPONSES_AT_ONCE, policy.budget
    if sampling and method.needs.rewards:
        at_once = max(1, train.batch_size * sampling.copies // train.eval_samples)
        sampling = replace(sampling, copies=train.eval_samples)
        settings = _with_room_for_any_prompt(settings, policy.config, sampling.max_length)
    encoder = TaskEncoder(policy.chat, policy.config, settings, scoring.tools(control))
    # The keys leave out the step, so evaluations differ by the policy and not by luck.
    encoded = (
        encoder.encode(held_out.examples, index, (settings.seed, "evaluation", index)) for index in held_out.indices
    )
    waiting, streaming, summed_loss = filter(None, encoded), _Streaming(control, len(held_out.indices)), 0.0
    # A lot at a time, since each task holds its pixels. All of a lot's images are read before anything is written.
    first_lots = _FIRST_LOTS if dataset.has_images and method.needs.rewards else ()
    sizes = chain((min(size, at_once) for size in first_lots), repeat(at_once))
    try:
        policy.budget = replace(budget, settings=settings)
        while tasks := list(islice(waiting, next(sizes))):
            streaming.report()
            batch = collect(policy, tasks, step, sampling, streaming, pool=scoring.scorer.pool)
            scoring.score(batch, held_out.examples, streaming)
            if not method.needs.rewards:
                batch = with_sequences(batch, policy.chat, method)
                for loss in _losses(resolve_name(method.learner)(method, models, batch, Unshown(control)), control):
                    summed_loss += loss * len(tasks)
            streaming.done += streaming.numbered(batch.groups)
    finally:
        policy.budget = budget
        control.emit(HeldOutUpdated([]))
        control.emit(Progress(""))
    scoring.scorer.judges.check_answers()
    if not (groups := streaming.done):
        return None
    control.emit(HeldOutScored(groups))
    rows = len(held_out.indices) if method.needs.rewards else len(groups)
    counts: Metrics = {"rows": rows, "skipped_rows": len(held_out.indices) - len(groups), "prompts": held_out.digest}
    if dataset.weights and not settings.data.eval_source:
        by_source = {name: [group for group in groups if group.bucket == name] for name in dataset.weights}
        figures = rollout_metrics if method.needs.rewards else method.metrics
        counts |= {"sources": {name: figures(own) | {"rows": len(own)} for name, own in by_source.items() if own}}
    if not method.needs.rewards:
        return {"loss": finite(control.ranks.sum(summed_loss) / len(groups))} | method.metrics(groups) | counts
    sizes_of_buckets = Counter(held_out.examples.buckets[index] or ALL_ROWS for index in held_out.indices)
    by_bucket = {name: sizes_of_buckets[name] for name in [*dataset.bucket_order, ALL_ROWS] if sizes_of_buckets[name]}
    return (
        rollout_metrics(groups)
        | transcription_metrics(groups, settings.rewards, dataset.has_images)
        | success_candidates(settings).figures(groups, by_bucket)
        | counts
        | {"rows_by_bucket": by_bucket, "temperature": sampling and sampling.temperature}
    )


def _with_room_for_any_prompt(settings: Settings, config: dict[str, Any], completion_length: int) -> Settings:
    """`data.max_prompt_length` bounds the cost of training. A test counts every row that the model can read."""
    limit = max(settings.data.max_prompt_length, (context_length(config) or 0) - completion_length)
    return settings.model_copy(update={"data": settings.data.model_copy(update={"max_prompt_length": limit})})


def _losses(learner: Learner[Any], control: Control) -> list[float]:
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
    return compute_ocr_metrics(completions, answers, all(each.case_sensitive is not False for each in rewards))
