"""The trainers of `dpo`, `cpo`, `simpo` and `orpo`, and of `reward`. A batch holds chosen and rejected in turn."""

import mlx.core as mx

from engine.core.control import Control
from engine.core.randomness import Key
from engine.core.records import Group, Metrics, Rollout
from engine.data.examples import Examples
from engine.learners.responses import Batch, Objective, ResponseTrainer, likelihood, without_gradient
from engine.methods.alignment_methods import Dpo, PairMethod
from engine.methods.metrics import preference_metrics
from engine.objectives.pairs import PairCounts, pair_loss, ranking_loss
from engine.policies.reference import Reference
from engine.policies.reward_model import scored_tokens
from engine.tokens.sequences import shared_length
from engine.tokens.tasks import Row, Target, fits
from engine.training.gradients import Measured

_CHOSEN, _REJECTED = slice(0, None, 2), slice(1, None, 2)


class PairTrainer(ResponseTrainer):
    def _load_other_models(self, control: Control) -> None:
        self._reference = Reference(self.policy, self._dataset.has_images, control)

    def _prepare(self, examples: Examples, index: int, key: Key) -> Row | None:
        return _with_roles(super()._prepare(examples, index, key))

    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        method = self._settings.method
        assert isinstance(method, PairMethod)
        step = PairCounts(len(rows), sum(row.targets[0].trained_tokens for row in rows))
        references = without_gradient(self._reference.logprobs, batches, control) if isinstance(method, Dpo) else {}

        def measure(batch: Batch) -> Measured:
            logprobs_BT = self.policy.logprobs(batch.prompts, batch.completions, 1.0)
            both, known = likelihood(batch, logprobs_BT), references.get(id(batch))
            reference = (known[_CHOSEN], known[_REJECTED]) if known else None
            result = pair_loss(method, both[_CHOSEN], both[_REJECTED], reference, step)
            found = _ranked(result.chosen_reward_P, result.rejected_reward_P)
            return result.loss, found | {"logprobs": logprobs_BT, "logprob": both.sum_B}

        return measure

    def _figures(self, groups: list[Group]) -> Metrics:
        return preference_metrics(groups)


class RewardTrainer(ResponseTrainer):
    def _prepare(self, examples: Examples, index: int, key: Key) -> Row | None:
        example, policy = examples[index], self.policy
        conversations = (examples.conversation(example, response.turns) for response in example.responses)
        wholes = [scored_tokens(policy.chat, policy.config, turns, example.tools) for turns in conversations]
        shared = shared_length(*wholes)
        if not shared or not fits(policy, shared, max(map(len, wholes))):
            return None
        # The head's output at one more token is its score of all before it.
        targets = [
            Target(
                [*whole[shared:], 0],
                [0.0] * (len(whole) - shared) + [1.0],
                Rollout(each.text, whole[shared:], [], "stop"),
            )
            for whole, each in zip(wholes, example.responses, strict=True)
        ]
        return _with_roles(Row(example, wholes[0][:shared], targets))

    def _objective(self, rows: list[Row], batches: list[Batch], control: Control) -> Objective:
        def measure(batch: Batch) -> Measured:
            _, scores_BT = self.policy.logprobs_and_head(batch.prompts, batch.completions, 1.0)
            scores_B = mx.where(batch.per_token([each.weights for each in batch.rollouts]), scores_BT, 0).sum(axis=1)
            chosen_P, rejected_P = scores_B[_CHOSEN], scores_B[_REJECTED]
            return ranking_loss(chosen_P, rejected_P, len(rows)), _ranked(chosen_P, rejected_P)

        return measure

    def _figures(self, groups: list[Group]) -> Metrics:
        return preference_metrics(groups)


def _with_roles(row: Row | None) -> Row | None:
    for target, role in zip(row.targets if row else [], ("chosen", "rejected"), strict=False):
        target.rollout.details["role"] = role
    return row


def _ranked(chosen_P: mx.array, rejected_P: mx.array) -> dict[str, mx.array]:
    return {"reward": mx.stack([chosen_P, rejected_P], axis=1).flatten(), "margin": mx.repeat(chosen_P - rejected_P, 2)}
