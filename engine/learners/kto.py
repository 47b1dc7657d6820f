"""The trainer of `kto`. A pair counts as two labelled responses."""

import mlx.core as mx

from engine.core.control import Control
from engine.core.randomness import Key
from engine.core.records import Group, Metrics
from engine.data.examples import Examples
from engine.learners.responses import Batch, Objective, ResponseTrainer, likelihood, without_gradient
from engine.methods.alignment_methods import Kto
from engine.methods.metrics import label_metrics
from engine.objectives.kto import kto_loss, reference_point
from engine.policies.reference import Reference
from engine.tokens.tasks import Row, Target
from engine.training.gradients import Measured


class KtoTrainer(ResponseTrainer):
    def _load_other_models(self, control: Control) -> None:
        self._reference = Reference(self.policy, self._dataset.has_images, control)

    def _prepare(self, examples: Examples, index: int, key: Key) -> Row | None:
        row = super()._prepare(examples, index, key)
        for target in row.targets if row else []:
            target.rollout.details["label"] = target.is_desirable
        return row

    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        method, responses = self._settings.method, sum(len(row.targets) for row in rows)
        assert isinstance(method, Kto)
        z = self._reference_point(rows, control)
        references = without_gradient(self._reference.logprobs, batches, control)

        def measure(batch: Batch) -> Measured:
            logprobs_BT = self.policy.logprobs(batch.prompts, batch.completions, 1.0)
            sum_B = likelihood(batch, logprobs_BT).sum_B
            delta_B = sum_B - references[id(batch)].sum_B
            labels_B = mx.array([target.is_desirable for target in batch.rollouts])
            found = {"logprobs": logprobs_BT, "logprob": sum_B, "reward": method.beta * delta_B}
            return kto_loss(method, delta_B, labels_B, z, responses), found | {"z": mx.full(len(delta_B), z)}

        return measure

    def _reference_point(self, rows: list[Row], control: Control) -> float:
        """Each row's prompt is given the replies of the row before it. One row alone has no other, and gets 0."""
        mismatched = [
            (
                row.conversations[0].context,
                [
                    Target(each.reply, each.weights[len(each.context) :], target.rollout)
                    for each, target in zip(other.conversations, other.targets, strict=True)
                ],
            )
            for row, other in zip(rows, rows[-1:] + rows[:-1], strict=True)
            if other is not row
        ]
        batches = self._pack(control.ranks.own(mismatched))
        ours, theirs = (without_gradient(model.logprobs, batches, control) for model in (self.policy, self._reference))
        deltas = [float(delta) for key in ours for delta in ours[key].sum_B - theirs[key].sum_B]
        return reference_point([delta for of_rank in control.ranks.exchange(deltas) for delta in of_rank])

    def _figures(self, groups: list[Group]) -> Metrics:
        return label_metrics(groups)
