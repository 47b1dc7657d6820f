"""The trainer of `gkd`. A step trains on the student's own samples, or on the data's responses."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Progress
from engine.core.randomness import Key, stream
from engine.core.records import Group, Metrics, Rollout, finite
from engine.data.examples import Examples
from engine.learners.responses import Batch, Objective, ResponseTrainer
from engine.methods.alignment_methods import Gkd
from engine.models.chunks import after
from engine.objectives.distillation import divergence, tempered_logprobs, weighted_divergence
from engine.policies.frozen import load_frozen
from engine.settings import Settings
from engine.tokens.tasks import Row, Target
from engine.training.collect import Task, generate, prepare_task, sampled_weights
from engine.training.gradients import Arrays, Measured

_DIFFERENCES_KEPT = 3
_MODELS = ("student", "teacher")


class GkdTrainer(ResponseTrainer):
    @property
    def _method(self) -> Gkd:
        assert isinstance(self._settings.method, Gkd)
        return self._settings.method

    def _check_data(self, settings: Settings) -> None:
        assert isinstance(settings.method, Gkd)
        examples = self._dataset.train.examples
        if settings.method.lmbda < 1 and examples.first_without_response is not None:
            raise InputError(
                f"{settings.data.source}, row {examples.first_without_response + 1}: found the columns "
                f"{', '.join(examples.column_names)}, but gkd needs a response to learn, as completion or a last "
                "reply, unless it trains on its own samples alone. Add one, or set method.lmbda = 1."
            )

    def _load_other_models(self, control: Control) -> None:
        self._teacher = load_frozen(self._settings, "teacher_model", self.policy, False, control)

    def _draw_rows(self, control: Control) -> tuple[list[Row], int]:
        step = self._steps_done + 1
        if stream(self._settings.seed, "own samples", step).random() >= self._method.lmbda:
            return super()._draw_rows(control)
        control.emit(Progress("prompt"))
        tasks, skipped = self._draw(partial(prepare_task, self.policy), control)
        return self._sample(tasks, step, self._method.temperature, control, streamed=True), skipped

    def _prepare(self, examples: Examples, index: int, key: Key) -> Row | None:
        """A held-out row with no response is left without targets, for `_for_evaluation` to sample."""
        if not examples[index].responses:
            task = prepare_task(self.policy, examples, index, key)
            return Row(task.example, task.prompt.token_ids, [], task=task) if task else None
        if row := super()._prepare(examples, index, key):
            row.targets[0].rollout.details["source"] = "data"
        return row

    def _for_evaluation(self, rows: list[Row], control: Control) -> list[Row]:
        tasks, chosen = [row.task for row in rows if row.task], self._settings.train.eval_temperature
        temperature = self._method.temperature if chosen is None else chosen
        sampled = self._sample(tasks, self._steps_done, temperature, control, streamed=False) if tasks else []
        return [row for row in rows if not row.task] + sampled

    def _sample(self, tasks: list[Task], step: int, temperature: float, control: Control, streamed: bool) -> list[Row]:
        method, limit = self._method, self._method.max_completion_length
        written = generate(
            self.policy, tasks, control, step=step, copies=1, temperature=temperature, limit=limit, streamed=streamed
        )
        rows = []
        for task, group in zip(tasks, written.groups, strict=True):
            rollout = replace(group.rollouts[0], details={"source": "student"})
            weights = sampled_weights(self.policy.chat, rollout, method.loss_modifiers)
            rows.append(Row(task.example, task.prompt.token_ids, [Target(rollout.token_ids, weights, rollout)]))
        return rows

    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        method, tokens = self._method, sum(row.targets[0].trained_tokens for row in rows)

        def measure(batch: Batch) -> Measured:
            teacher_ND = self._teacher.hidden(batch.prompts, batch.completions)
            mx.eval(teacher_ND)  # Its activations are then gone before the student's are made.

            def compare(student_NV: mx.array, rows: slice) -> list[mx.array]:
                teacher_NV = self._teacher.logits_of(after(teacher_ND[rows], [mx.stop_gradient(student_NV)]))
                both = [tempered_logprobs(logits, method.temperature) for logits in (student_NV, teacher_NV)]
                likeliest = [part for each in both for part in (each.argmax(axis=-1), each.max(axis=-1).exp())]
                return [divergence(method.beta, *both), *map(mx.stop_gradient, likeliest)]

            divergence_BT, *likeliest = self.policy.per_token(batch.prompts, batch.completions, compare)
            weights_BT = batch.per_token([target.weights for target in batch.rollouts])
            loss, divergence_BT = weighted_divergence(divergence_BT, weights_BT, tokens)
            names = [name for model in _MODELS for name in (model, f"{model}_probability")]
            return loss, {"divergence": divergence_BT, **dict(zip(names, likeliest, strict=True))}

        return measure

    def _record(self, batch: Batch, found: Arrays) -> None:
        arrays = {name: np.array(array) for name, array in found.items()}
        for row, target in enumerate(batch.rollouts):
            end = len(target.token_ids)
            reply = {name: array[row, end - len(target.rollout.token_ids) : end] for name, array in arrays.items()}
            target.rollout.details |= {
                "divergence": finite(float(arrays["divergence"][row].sum()) / max(target.trained_tokens, 1)),
                "trained_tokens": target.trained_tokens,
                **self._differences(target.rollout, reply),
            }

    def _differences(self, rollout: Rollout, reply: dict[str, np.ndarray]) -> Metrics:
        """The tokens with the most divergence, and what each model would rather write there."""
        chat, tokens = self.policy.chat, rollout.token_ids

        def in_place(position: int, model: str) -> str:
            return chat.pieces([*tokens[max(0, position - 1) : position], int(reply[model][position])])[-1]

        ranked = np.argsort(-np.nan_to_num(reply["divergence"]), kind="stable")[:_DIFFERENCES_KEPT].tolist()
        differences = [
            {"position": position, "divergence": float(reply["divergence"][position])}
            | {model: in_place(position, model) for model in _MODELS}
            | {f"{model}_probability": float(reply[f"{model}_probability"][position]) for model in _MODELS}
            for position in ranked
            if 0 < reply["divergence"][position] < np.inf
        ]
        return {"pieces": chat.pieces(tokens), "differences": differences}

    def _figures(self, groups: list[Group]) -> Metrics:
        details = [group.rollouts[0].details for group in groups]
        own = sum(each["source"] == "student" for each in details) / len(details)
        if any(each["divergence"] is None for each in details):
            return {"divergence": None, "own_samples": own}
        summed = sum(each["divergence"] * each["trained_tokens"] for each in details)
        return {"divergence": summed / max(1, sum(each["trained_tokens"] for each in details)), "own_samples": own}
