"""What the methods that learn from given responses have in common. Each supplies its objective and its figures."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from itertools import islice
from statistics import fmean

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.events import GroupsUpdated, Progress
from engine.core.randomness import Key
from engine.core.records import Group, Metrics, StepResult, finite
from engine.data.examples import Examples
from engine.learners.micro_batches import MicroBatch, plan_passes
from engine.methods.base import WeightedMethod
from engine.objectives.likelihood import Likelihood
from engine.tokens.tasks import Row, Target, prepare_row
from engine.training.collect import add_token_texts, show_images
from engine.training.gradients import Arrays, Measured, accumulate, descend
from engine.training.step import LanguageTrainer

Batch = MicroBatch[Target]
Objective = Callable[[Batch], Measured]
# Held-out rows are measured this many at a time, as if each lot were a step.
_ROWS_EVALUATED_AT_ONCE = 64


class ResponseTrainer(LanguageTrainer):
    length_limits = ("max_prompt_length", "max_length")

    @abstractmethod
    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        """The loss of each batch of these rows. Whatever needs no gradient is worked out first."""

    @abstractmethod
    def _figures(self, groups: list[Group]) -> Metrics:
        """Of groups whose rollouts have been recorded."""

    def step(self, control: Control) -> StepResult:
        step = self._steps_done + 1
        rows, skipped = self._draw_rows(control)
        groups = [row.as_group(step, number, show_images(row.images, control)) for number, row in enumerate(rows)]
        for row, group in zip(rows, groups, strict=True):
            add_token_texts(self.policy.chat, group, row.conversations[0].context if row.conversations else row.prompt)
        control.emit(GroupsUpdated(copy.deepcopy(groups)))  # Their figures are yet to be written in.
        batches = self._plan(control.ranks.own(rows))
        total = accumulate(self.policy, batches, self._objective(rows, batches, control), control, batches)
        for batch, found in zip(batches, total.found, strict=True):
            self._record(batch, found)
        groups = control.ranks.gather_groups(control.ranks.own(groups))
        made = descend(self._optimizer, total.loss, total.by_weight, self._settings.train, step, control)
        length = fmean(len(rollout.token_ids) for group in groups for rollout in group.rollouts)
        metrics = made | {"updates": int(made["grad_norm"] is not None), **self._figures(groups), "length": length}
        return self._finish_step(metrics, groups, skipped)

    def evaluate(self, control: Control) -> Metrics | None:
        held_out, seed = self._dataset.held_out, self._settings.seed
        prepared = (self._prepare(held_out.examples, index, (seed, "evaluation", index)) for index in held_out.indices)
        waiting, summed_loss = filter(None, prepared), 0.0
        groups: list[Group] = []
        while rows := list(islice(waiting, _ROWS_EVALUATED_AT_ONCE)):
            control.emit(Progress("evaluating", len(groups), len(held_out.indices)))
            rows = self._for_evaluation(rows, control)
            batches = self._plan(control.ranks.own(rows))
            objective = self._objective(rows, batches, _Unreported(control))
            for batch in batches:
                control.poll()
                loss, found = objective(batch)
                mx.eval(loss, found)
                summed_loss += float(loss) * len(rows)
                self._record(batch, found)
            groups += control.ranks.gather_groups(
                [row.as_group(self._steps_done, 0, []) for row in control.ranks.own(rows)]
            )
        if not groups:
            return None
        counts = {"rows": len(groups), "skipped_rows": len(held_out.indices) - len(groups)}
        return {"loss": finite(control.ranks.sum(summed_loss) / len(groups)), **self._figures(groups), **counts}

    def _draw_rows(self, control: Control) -> tuple[list[Row], int]:
        return self._draw(self._prepare, control)

    def _prepare(self, examples: Examples, index: int, key: Key) -> Row | None:
        assert isinstance(self._settings.method, WeightedMethod)
        return prepare_row(self.policy, self._settings.method, examples, index)

    def _for_evaluation(self, rows: list[Row], control: Control) -> list[Row]:
        return rows

    def _plan(self, rows: list[Row]) -> list[Batch]:
        return self._pack([(row.prompt, row.targets) for row in rows])

    def _pack(self, groups: list[tuple[list[int], list[Target]]]) -> list[Batch]:
        return plan_passes(self.policy, groups, divisible=False)

    def _record(self, batch: Batch, found: Arrays) -> None:
        """`logprobs` has a value per token. `reward`, and any other array, has one per response."""
        for row, target in enumerate(batch.rollouts):
            rollout = target.rollout
            for name, array in found.items():
                if name == "logprobs":
                    reply_T = array[row, len(target.token_ids) - len(rollout.token_ids) : len(target.token_ids)]
                    rollout.logprobs = [each for each in map(finite, np.array(reply_T).tolist()) if each is not None]
                elif name == "reward":
                    rollout.reward = finite(float(array[row]))
                else:
                    rollout.details[name] = finite(float(array[row]))


def likelihood(batch: Batch, logprobs_BT: mx.array) -> Likelihood:
    return Likelihood.of(logprobs_BT, batch.per_token([target.weights for target in batch.rollouts]))


def without_gradient(compute: Callable[..., mx.array], batches: list[Batch], control: Control) -> dict[int, Likelihood]:
    """Of each batch, by its `id`, under the model whose `logprobs` is given."""
    found = {}
    for index, batch in enumerate(batches):
        control.emit(Progress("reference", index, len(batches)))
        control.poll()
        found[id(batch)] = likelihood(batch, compute(batch.prompts, batch.completions, 1.0))
        mx.eval(found[id(batch)].sum_B)
    return found


class _Unreported(Control):
    """Keeps a step's phases off the screen during an evaluation."""

    def __init__(self, control: Control) -> None:
        self._control, self.ranks = control, control.ranks

    def poll(self) -> None:
        self._control.poll()
