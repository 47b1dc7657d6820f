"""Held-out metrics, from the same pieces as a step. Nothing is differentiated, and no state changes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, repeat
from pkgutil import resolve_name
from typing import Any

import mlx.core as mx

from engine.core.control import Control, Relay, Unshown
from engine.core.events import Event, GroupsUpdated, HeldOutScored, HeldOutUpdated, Progress
from engine.core.records import Group, Metrics, finite
from engine.data.dataset import Dataset
from engine.learners.batch import Batch, Learner, Update
from engine.methods.base import Sampling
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
# For a method that samples nothing itself: the completions in a lot, and the fewest tokens that each may have.
_SAMPLES_AT_ONCE, _LEAST_ROOM = 32, 16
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
    """A method that learns from given responses is measured on those. Rewards, if there are any, score samples."""
    evaluation = _Evaluation(settings, models, dataset, scoring, step, control)
    figures, groups = ({}, []) if settings.method.needs.rewards else evaluation.of_responses()
    if settings.scores_held_out:
        scores, samples = evaluation.of_samples(_sampling_after(settings, groups))
        for name, own in figures.get("sources", {}).items():
            scores.setdefault("sources", {})[name] = own | scores.get("sources", {}).get(name, {})
        figures, groups = figures | scores, samples or groups
    if not groups:
        return None
    control.emit(HeldOutScored(groups))
    return figures | {"prompts": dataset.held_out.digest}


def _sampling_after(settings: Settings, given: list[Group]) -> Sampling:
    """A method that samples nothing itself has no temperature, and takes its limit from the `given` responses."""
    train, sampling = settings.train, settings.evaluation_sampling
    if sampling is None:
        longest = max((rollout.length for group in given for rollout in group.rollouts), default=0)
        sampling = Sampling(settings.evaluation_temperature, max(2 * longest, _LEAST_ROOM))
    return replace(sampling, max_length=train.eval_max_length or sampling.max_length)


@dataclass(frozen=True)
class _Evaluation:
    """Each of its two passes gives its figures and its groups, which are empty if no row fits."""

    settings: Settings
    models: Models
    dataset: Dataset
    scoring: Scoring
    step: int
    control: Control

    def of_responses(self) -> tuple[Metrics, list[Group]]:
        method, rows, summed_loss = self.settings.method, self.dataset.held_out.indices, 0.0

        def measure(batch: Batch, _: Control) -> Batch:
            nonlocal summed_loss
            batch = with_sequences(batch, self.models.policy.chat, method)
            learner = resolve_name(method.learner)(method, self.models, batch, Unshown(self.control))
            for loss in _losses(learner, self.control):
                summed_loss += loss * len(batch.tasks)
            return batch

        sampling, sizes = self.settings.evaluation_sampling, repeat(_RESPONSES_AT_ONCE)
        if not (groups := self._groups(self.settings, rows, sampling, sizes, measure, to_sample=False)):
            return {}, []
        figures = {"loss": finite(self.control.ranks.sum(summed_loss) / len(groups))} | method.metrics(groups)
        counts = {"rows": len(groups), "skipped_rows": len(rows) - len(groups)}
        return figures | counts | self._by_source(groups, method.metrics), groups

    def of_samples(self, sampling: Sampling) -> tuple[Metrics, list[Group]]:
        settings, dataset, train = self.settings, self.dataset, self.settings.train
        examples, rows = dataset.held_out.examples, dataset.held_out.indices
        at_once = train.batch_size * sampling.copies
        if not settings.method.needs.rewards:
            rows, at_once = [index for index in rows if examples[index].is_question], _SAMPLES_AT_ONCE
        at_once = max(1, at_once // train.eval_samples)

        def score(batch: Batch, control: Control) -> Batch:
            self.scoring.score_samples(batch, examples, control)
            return batch

        # All of a lot's images are read before anything is written.
        sizes = chain((min(size, at_once) for size in _FIRST_LOTS if dataset.has_images), repeat(at_once))
        roomy = _with_room_for_any_prompt(settings, self.models.policy.config, sampling.max_length)
        groups = self._groups(roomy, rows, replace(sampling, copies=train.eval_samples), sizes, score, to_sample=True)
        self.scoring.scorer.judges.check_answers()
        if not groups:
            return {}, []
        counted = Counter(examples.buckets[index] or ALL_ROWS for index in rows)
        by_bucket = {name: counted[name] for name in [*dataset.bucket_order, ALL_ROWS] if counted[name]}
        return (
            rollout_metrics(groups)
            | transcription_metrics(groups, settings.rewards, dataset.has_images)
            | success_candidates(settings).figures(groups, by_bucket)
            | {"rows": len(rows), "skipped_rows": len(rows) - len(groups)}
            | self._by_source(groups, rollout_metrics)
            | {"rows_by_bucket": by_bucket, "temperature": sampling.temperature}
        ), groups

    def _groups(
        self,
        settings: Settings,
        rows: list[int],
        sampling: Sampling | None,
        sizes: Iterator[int],
        finish: Callable[[Batch, Control], Batch],
        to_sample: bool,
    ) -> list[Group]:
        """A lot at a time, since each task holds its pixels."""
        policy, control, examples = self.models.policy, self.control, self.dataset.held_out.examples
        encoder = TaskEncoder(policy.chat, policy.config, settings, self.scoring.tools(control))
        # The keys leave out the step, so evaluations differ by the policy and not by luck.
        encoded = (encoder.encode(examples, index, (settings.seed, "evaluation", index), to_sample) for index in rows)
        waiting, streaming, budget = filter(None, encoded), _Streaming(control, len(rows)), policy.budget
        try:
            policy.budget = replace(budget, settings=settings)
            while tasks := list(islice(waiting, next(sizes))):
                streaming.report()
                batch = collect(policy, tasks, self.step, sampling, streaming, pool=self.scoring.scorer.pool)
                streaming.done += streaming.numbered(finish(batch, streaming).groups)
        finally:
            policy.budget = budget
            control.emit(HeldOutUpdated([]))
            control.emit(Progress(""))
        return streaming.done

    def _by_source(self, groups: list[Group], figures: Callable[[list[Group]], Metrics]) -> Metrics:
        if not (sources := self.dataset.sources) or self.settings.data.eval_source:
            return {}
        by_source = {name: [each for each in groups if sources[each.bucket or ""] == name] for name in sources.values()}
        return {"sources": {name: figures(own) | {"rows": len(own)} for name, own in by_source.items() if own}}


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
