"""The learner of `gkd`. Axis letters: N tokens, D hidden size, V vocabulary."""

from itertools import chain

import mlx.core as mx
import numpy as np

from engine.core.records import finite
from engine.learners.batch import LossOutput
from engine.learners.responses import ResponseLearner
from engine.methods.gkd import Gkd
from engine.models.passes.logprobs import after
from engine.objectives.distillation import divergence, tempered_logprobs, weighted_divergence
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.sequences import TokenSequence

_DIFFERENCES_KEPT = 3
_MODELS = ("student", "teacher")


class GkdLearner(ResponseLearner[Gkd]):
    def loss(self, part: MicroBatch) -> LossOutput:
        method, teacher = self.method, self.models.teacher_model
        assert teacher
        teacher_ND = teacher.hidden(part)
        mx.eval(teacher_ND)  # Its activations are then gone before the student's are made.
        targets_N = mx.array(list(chain.from_iterable(part.targets)))

        def compare(student_NV: mx.array, rows: slice) -> list[mx.array]:
            teacher_NV = teacher.logits_of(after(teacher_ND[rows], [mx.stop_gradient(student_NV)]))
            both = [tempered_logprobs(logits, method.temperature) for logits in (student_NV, teacher_NV)]
            likeliest = [array for each in both for array in (each.argmax(axis=-1), each.max(axis=-1).exp())]
            logprobs_N = mx.take_along_axis(both[0], targets_N[rows, None], axis=-1)[:, 0]
            return [divergence(method.beta, *both), *map(mx.stop_gradient, (logprobs_N, *likeliest))]

        divergence_BT, logprobs_BT, *likeliest = self.models.policy.per_token(part, compare)
        loss, divergence_BT = weighted_divergence(divergence_BT, part.weights_BT(), self.batch.trained_tokens)
        names = [name for model in _MODELS for name in (model, f"{model}_probability")]
        aux = {"divergence": divergence_BT, **dict(zip(names, likeliest, strict=True))}
        return LossOutput(loss, aux, {"old": logprobs_BT})

    def _record(self, sequence: TokenSequence, aux: dict[str, np.ndarray]) -> None:
        """With the tokens that have the most divergence, and what each model would rather write there."""
        chat, tokens = self.models.policy.chat, sequence.reply
        reply = {name: array[sequence.reply_targets] for name, array in aux.items()}

        def in_place(position: int, model: str) -> str:
            return chat.pieces([*tokens[max(0, position - 1) : position], int(reply[model][position])])[-1]

        ranked = np.argsort(-np.nan_to_num(reply["divergence"]), kind="stable")[:_DIFFERENCES_KEPT].tolist()
        sequence.rollout.details |= {
            "divergence": finite(float(aux["divergence"].sum()) / max(sequence.trained_tokens, 1)),
            "trained_tokens": sequence.trained_tokens,
            "pieces": chat.pieces(tokens),
            "differences": [
                {"position": position, "divergence": float(reply["divergence"][position])}
                | {model: in_place(position, model) for model in _MODELS}
                | {f"{model}_probability": float(reply[f"{model}_probability"][position]) for model in _MODELS}
                for position in ranked
                if 0 < reply["divergence"][position] < np.inf
            ],
        }
