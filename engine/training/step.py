"""The trainer of every language method. `LanguageTrainer.step` is the whole of a training step."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.core.records import Group, Metrics, Question, Rollout, StepResult, finite
from engine.core.state import State, under
from engine.data.curriculum.feed import Draw, Feed
from engine.data.dataset import load_dataset
from engine.data.fingerprints import model_fingerprints
from engine.episodes.starting import check_takes_turns
from engine.export.writing import Export
from engine.learners.batch import Batch, Learner, Update
from engine.learners.planning import plan_passes
from engine.methods.base import Method, Sampling
from engine.methods.metrics import judge_metrics
from engine.models.backend import FastPaths
from engine.models.load import Models, load_policy, model_commits
from engine.models.paths import PathChoice
from engine.settings import Settings
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.tasks import Task, TaskEncoder
from engine.training.agreement import Gap, gap_of, measured_gap
from engine.training.collect import best_of_rounds, collect, has_signal, with_sequences
from engine.training.evaluation import evaluate
from engine.training.gradients import Gradient, accumulate
from engine.training.keeping import Keeper
from engine.training.optimizer import Optimizer
from engine.training.schedule import learning_rate
from engine.training.scoring import Scoring, check_rows_suffice
from engine.training.timings import found_for
from engine.training.trying import answer_both_ways

_SMALLER_IMAGES = ", or give images fewer tokens with data.max_pixels or data.image_splitting = false"
# A gap that is less than this many times another may differ from it by chance.
_CLEARLY_MORE = 2


@dataclass
class _Attempt:
    """A step as far as its first gradient, with the weights as yet unchanged."""

    learner: Learner[Method]
    parts: list[MicroBatch]
    iterations: int
    sampled: list[Group]
    skipped: int
    gradient: Gradient = field(default_factory=Gradient)
    gap: Gap | None = None
    # What the step's metrics are to say of a gap that rounding does not explain.
    doubts: Metrics = field(default_factory=dict)
    # Of the first of its updates that had a replay.
    replay: Metrics = field(default_factory=dict)

    def gap_without_dropout(self, control: Control) -> Gap:
        """It takes passes of its own under dropout, and where the step needed none."""
        policy, groups = self.learner.models.policy, control.ranks.own(self.learner.batch.sequences)
        if self.gap and not policy.dropout.share:
            return self.gap
        return measured_gap(policy, self.parts if self.gap else plan_passes(policy.budget, groups), control)


class LanguageTrainer:
    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._steps_done, self._scoring = settings, 0, Scoring(settings)
        # A gap of up to this size has been looked into. It was dropout's, or the plain path had it too.
        self._known_gap = 0.0
        try:
            # Whatever is quick to check comes before the model, which may be a long download.
            control.emit(Progress("reading the data"))
            self.dataset = dataset = load_dataset(settings.pinned_data, control, settings.method, settings.partition)
            self._feed = Feed(dataset, settings.seed, settings.curriculum)
            check_rows_suffice(settings, dataset)
            self._scoring.load_functions(dataset, control)
            self._models = Models.load(settings, dataset.has_images, control)
            check_takes_turns(settings, self._models.policy.chat)
            self._models.choose(PathChoice.of(found_for(self._models.policy, dataset.train, control)))
            self._keeper = Keeper(self._models.policy)
            self._scoring.load_model(control)
            self.fingerprints = {"data.source": dataset.fingerprints, **model_fingerprints(settings)}
            self.rows, self.partition = len(dataset.train.indices), dataset.partition
            of_data = zip(settings.data.parts().values(), dataset.commits, strict=True)
            self.commits = model_commits(settings) | {part.hub_key: commit for part, commit in of_data if commit}
        except BaseException:
            self.close()
            raise
        self.policy, self.optimizer = self._models.policy, Optimizer(self._models.policy)

    def step(self, control: Control) -> StepResult:
        self.policy.probe.report(self._settings, control)
        step, before = self._steps_done + 1, self.state()
        attempt = self._attempt(step, control)
        if attempt.gap and not attempt.gap.is_explained:
            attempt = self._agreeing(attempt, step, before, control)
        with self.policy.arithmetic():
            updates = self._update(attempt, step, control)
        metrics = _update_metrics(updates) | attempt.learner.report(attempt.parts, updates) | attempt.replay
        if self._settings.method.sampling:
            metrics["logprob_gap"] = attempt.gap and finite(attempt.gap.size)
        return self._finish(attempt.learner.batch, attempt.sampled, metrics | attempt.doubts, attempt.skipped)

    def _attempt(self, step: int, control: Control) -> _Attempt:
        settings, policy, method = self._settings, self.policy, self._settings.method
        with policy.arithmetic():
            batch, sampled, skipped = self._sample(step, method.sampling_at(settings.seed, step), control)
            if step == settings.train.steps:
                self._scoring.scorer.judges.check_answers()
            batch = with_sequences(batch, policy.chat, method)
            batch.is_of_reference = not (self.optimizer.updates_made or settings.lora.dropout)
            learner: Learner[Method] = resolve_name(method.learner)(method, self._models, batch, control)
            attempt = _Attempt(learner, *learner.prepare(), sampled, skipped)
            if attempt.iterations:
                attempt.gradient = self._gradient(attempt, step, control)
                attempt.gap = gap_of(policy, ((part, part.fixed["old"]) for part in attempt.parts), control)
        return attempt

    def _gradient(self, attempt: _Attempt, step: int, control: Control) -> Gradient:
        learner, scaler = attempt.learner, self.optimizer.loss_scaler
        self.policy.dropout.step = self._settings.seed, step, control.ranks.rank
        gradient = accumulate(self.policy, attempt.parts, learner.loss, control, learner.batch.prefixes, scaler)
        learner.batch.prefixes.clear()  # They are of the weights that sampled.
        return gradient

    def _update(self, attempt: _Attempt, step: int, control: Control) -> list[Update]:
        updates: list[Update] = []
        for _ in range(attempt.iterations):
            gradient = self._gradient(attempt, step, control) if updates else attempt.gradient
            replay = self._keeper.add_replay(gradient, attempt.learner.batch, self.optimizer.loss_scaler, control)
            attempt.replay = attempt.replay or replay
            updates.append(self.optimizer.apply(gradient, self._settings.train, step))
            if updates[-1].grad_norm is None:
                control.emit(Notice(f"Step {step}: the gradient was not finite, so the update was skipped."))
                break
        return updates

    def _agreeing(self, fast: _Attempt, step: int, before: State, control: Control) -> _Attempt:
        """Of this attempt, whose gap is large, and one on the plain path, that which agrees with its sampler."""
        policy, gap = self.policy, fast.gap
        assert gap
        is_new = gap.size > self._known_gap
        if is_new and math.isfinite(gap.size):
            self._known_gap = _CLEARLY_MORE * gap.size
        if policy.dropout.share and (not is_new or (gap := fast.gap_without_dropout(control)).is_explained):
            return fast
        found = {"gap": finite(gap.size), "limit": gap.limit, "plain_gap": None, "fell_back": False}
        if is_new and policy.fast_paths != FastPaths():
            control.emit(Notice(f"Step {step}: the trainer disagrees with the sampler, so it tries the plain path."))
            after = self.state()
            self.restore(before)
            self._models.choose(policy.path_choice.made_plain(self._settings))
            plain = self._attempt(step, control)
            plain_gap = plain.gap_without_dropout(control).size
            found["plain_gap"] = finite(plain_gap)
            if _CLEARLY_MORE * plain_gap < gap.size:
                return replace(plain, doubts={"disagreement": found | {"fell_back": True}})
            self.restore(after)
        return replace(fast, doubts={"disagreement": found})

    def evaluate(self, control: Control) -> Metrics | None:
        with self.policy.arithmetic():
            figures = evaluate(self._settings, self._models, self.dataset, self._scoring, self._steps_done, control)
            return (figures or {}) | self._keeper.check(control) or None

    def state(self) -> State:
        feed, of_feed = self._feed.state()
        values = {"step": self._steps_done, "feed": feed, "with_images": self.dataset.has_images}
        values["adapter_config"] = self.policy.adapter_config  # So that another run can start from it.
        values |= {"fast_paths": asdict(self.policy.path_choice), "known_gap": self._known_gap} | self._keeper.state()
        if not (costs := self.policy.budget.costs).is_known:  # Measured again, it could give another plan.
            values["bytes_per_token"] = costs.per_token
        optimizer = self.optimizer.state()
        arrays = {f"feed/{name}": mx.array(array) for name, array in of_feed.items()}
        return State(optimizer.arrays | arrays, values | optimizer.values)

    def restore(self, state: State) -> None:
        self.optimizer.restore(state)
        arrays = {name: np.array(array) for name, array in under("feed", state.arrays).items()}
        self._feed.restore(state.values["feed"], arrays)
        self._keeper.restore(state.values)
        # No run is exact across devices, and what was found on one says nothing of another.
        if (paths := state.values.get("fast_paths")) and paths["device"] == self.policy.path_choice.device:
            self._models.choose(PathChoice(**paths))
            self._known_gap = state.values.get("known_gap", 0.0)
        self._steps_done, budget = state.values["step"], self.policy.budget
        if per_token := state.values.get("bytes_per_token"):
            self.policy.budget = replace(budget, costs=replace(budget.costs, per_token=per_token))

    def configure(self, settings: Settings) -> None:
        check_rows_suffice(settings, self.dataset)
        check_takes_turns(settings, self.policy.chat)
        self._keeper.prepare_for(settings)
        self._feed.configure(settings.curriculum)
        self._models.configure(settings)
        self._scoring.configure(settings)
        self._settings = settings

    def export(self, folder: Path) -> Metrics:
        return Export(self.policy, self.optimizer.master, folder).as_trained()

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        return stored_export(settings, state, folder, control).as_trained()

    def answer(self, question: Question, control: Control) -> list[Rollout]:
        return answer_both_ways(self.policy, self.dataset, self._scoring, question, control)

    def close(self) -> None:
        self._scoring.scorer.close()
        mx.clear_cache()

    def _sample(self, step: int, sampling: Sampling | None, control: Control) -> tuple[Batch, list[Group], int]:
        """The scored batch; under dynamic sampling, every group that was tried; and how many rows were too long."""
        size, rounds, skipped = self._settings.train.batch_size, list[Batch](), 0
        while len(rounds) < (most := self._settings.method.most_rounds):
            numbers = range(size * len(rounds), size * (len(rounds) + 1))
            draws = self._draw(step, numbers, sampling is not None, control)
            for earlier in rounds:
                earlier.prefixes.clear()
            with self._scoring.while_decoding(step, control) as early:
                on_finished, pool = early.add if early else None, self._scoring.scorer.pool
                tasks = [each.task for each in draws]
                rounds.append(collect(self.policy, tasks, step, sampling, control, on_finished, pool))
                self._scoring.score(rounds[-1], self.dataset.train.examples, control, early)
            self._feed.observe(draws, rounds[-1].groups, self._scoring.passed)
            skipped += sum(each.skipped for each in draws)
            if sum(has_signal(group) for each in rounds for group in each.groups) >= size:
                break
        if most == 1:
            return rounds[0], [], skipped
        batch = best_of_rounds(rounds, size)
        batch.groups = self._scoring.scorer.with_advantages(batch.groups)
        return batch, [group for each in rounds for group in each.groups], skipped

    def _draw(self, step: int, numbers: range, to_sample: bool, control: Control) -> list[Draw[Task]]:
        """Rows that are too long are passed over."""
        settings, examples = self._settings, self.dataset.train.examples
        encoder = TaskEncoder(self.policy.chat, self.policy.config, settings, self._scoring.tools(control))
        limits = {"data.max_prompt_length": settings.data.max_prompt_length}
        limits |= {} if settings.method.needs.rewards else {"data.max_length": settings.data.max_length}
        if to_sample:
            control.emit(Progress("prompt"))

        def prepare(group: int, row: int) -> Task | None:
            return encoder.encode(examples, row, (settings.seed, "sample", step, group), to_sample)

        if len(draws := self._feed.draw(step, numbers, prepare)) < len(numbers):
            advice = _SMALLER_IMAGES if examples.has_images else ""
            raise InputError(
                f"{' or '.join(limits)}: no prompt to draw from in {settings.data.label} fits in "
                f"{' and '.join(map(str, limits.values()))} tokens. Raise it{advice}."
            )
        for bucket in sorted(self._feed.unusable):
            control.emit(Notice(f"Every row of bucket '{bucket}' is over {' or '.join(limits)}, so it is passed over."))
        if any(each.skipped for each in draws):
            control.emit(Notice(f"Rows longer than {' or '.join(limits)} are skipped, and counted in skipped_rows."))
        return draws

    def _finish(self, batch: Batch, sampled: list[Group], metrics: Metrics, skipped: int) -> StepResult:
        """The figures are of all that was `sampled`. Those of the groups that did not tie would flatter the model."""
        method, sampled = self._settings.method, sampled or batch.groups
        metrics |= method.metrics(sampled) | ({"sampled_groups": len(sampled)} if method.most_rounds > 1 else {})
        metrics |= judge_metrics(sampled, [judge.name for judge in self._settings.judges if judge.weight > 0])
        if self._scoring.all_tie_at_failure(sampled):
            metrics["failed_completions"] = sum(len(group.rollouts) for group in sampled)
        for group in sampled:
            if group.bucket:
                self._feed.bandit.observe(group.bucket, self._scoring.success(group))
        self._steps_done += 1
        metrics["length"] = fmean(rollout.length for group in sampled for rollout in group.rollouts)
        metrics |= {"entropy": batch.entropy} if self._settings.method.needs.rewards else {}
        metrics["learning_rate"] = learning_rate(self._settings.train, self._steps_done)
        return StepResult(metrics | {"skipped_rows": skipped} | self._feed.metrics(), batch.groups)


def stored_export(settings: Settings, state: State, folder: Path, control: Control) -> Export:
    # An export makes only plain passes, so no other need be tried.
    settings = settings.model_copy(update={"train": settings.train.model_copy(update={"fast_paths": []})})
    policy = load_policy(settings, control, with_images=state.values.get("with_images", False))
    optimizer = Optimizer(policy)
    optimizer.restore(state)
    return Export(policy, optimizer.master, folder)


def _update_metrics(updates: list[Update]) -> Metrics:
    """Those of the first, which is the one made on the policy that the batch came from."""
    first = updates[0] if updates else Update(0.0, [], 0.0)
    made = sum(update.grad_norm is not None for update in updates)
    return {"loss": first.loss, "grad_norm": first.grad_norm, "weight_change": first.weight_change, "updates": made}
