"""The update rule: from a batch and what the agent made of it, to the agent's targets."""

from typing import NamedTuple

import mlx.core as mx

from engine.experiments.disco.agent import Outputs
from engine.experiments.disco.layers import Dense, LstmState, Weights, lstm_step, mix, mlp, of_action
from engine.experiments.disco.values import Batch, Values
from engine.experiments.disco.weights import LIFETIME, TRAJECTORY


class Targets(NamedTuple):
    """Logits."""

    policy_TBA: mx.array
    y_TBF: mx.array
    z_TBF: mx.array


class Beliefs(NamedTuple):
    """An agent's outputs as probabilities, worked out once for both encoders."""

    policy_SBA: mx.array
    y_SBF: mx.array
    z_SBAF: mx.array

    @classmethod
    def of(cls, outputs: Outputs) -> "Beliefs":
        return cls(*(mx.softmax(logits, axis=-1) for logits in (outputs.policy, outputs.y, outputs.z)))


class Rule:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def first_lifetime(self) -> LstmState:
        zeros = mx.zeros(self._layer(f"{TRAJECTORY}/linear").w.shape[0])
        return LstmState(zeros, zeros)

    def targets(
        self, batch: Batch, agent: Beliefs, target: Beliefs, values: Values, lifetime: LstmState
    ) -> tuple[Targets, LstmState]:
        """With the lifetime LSTM's state for the next update."""
        features_TBF, by_action_TBAF = self.encode(TRAJECTORY, batch, agent, target, values)
        x_TBF = self._read_backwards(features_TBF, batch.done_SB[1:]) * self._layer("lstm/linear")(lifetime.hidden)
        x_TBAF = mx.broadcast_to(x_TBF[:, :, None], (*by_action_TBAF.shape[:-1], x_TBF.shape[-1]))
        mixed_TBAF = mix(self._layer("lstm/sequential_1/conv1_d"), mx.concatenate([x_TBAF, by_action_TBAF], axis=-1))
        targets = Targets(
            self._layer("lstm/linear_4")(mixed_TBAF)[..., 0],
            self._layer("lstm/linear_2")(x_TBF),
            self._layer("lstm/linear_3")(x_TBF),
        )
        experience = [
            self.encode(LIFETIME, batch, agent, target, values)[0],
            self._layer("lstm/linear_1")(x_TBF),
            self._summarise(f"{LIFETIME}/mlp", mx.softmax(targets.y_TBF, axis=-1))[..., None],
        ]
        summary = self._layer(f"{LIFETIME}/mlp_2/~/linear_0")(mx.concatenate(experience, axis=-1)).mean(axis=(0, 1))
        return targets, lstm_step(self._layer(f"{LIFETIME}/lstm/linear"), summary, lifetime)

    def encode(
        self, encoder: str, batch: Batch, agent: Beliefs, target: Beliefs, values: Values
    ) -> tuple[mx.array, mx.array]:
        """Each transition's 27 features, and each action's 2. The weights expect them in this order."""
        action_TB, policy_SBA = batch.action_SB[:-1], agent.policy_SBA
        behaviour_SBA = mx.softmax(batch.behaviour_SBA, axis=-1)
        ys = [self._summarise(f"{encoder}/mlp", each.y_SBF) for each in (agent, target)]
        zs = [self._summarise(f"{encoder}/mlp_1", each.z_SBAF) for each in (agent, target)]

        of_actions = [
            *(policy_SBA, behaviour_SBA, target.policy_SBA, *zs),
            *(_slog(values.target_q_SBA), _slog(values.action_advantage_SBA), values.normal_action_advantage_SBA),
            mx.eye(policy_SBA.shape[-1])[batch.action_SB],
        ]
        by_action_TBAF = mx.stack(of_actions, axis=-1)[:-1]
        for name in ("conv1_d", "conv1_d_1"):
            by_action_TBAF = mix(self._layer(f"{encoder}/sequential/{name}"), by_action_TBAF)

        def taken(x_SBA: mx.array) -> mx.array:
            return of_action(x_SBA[:-1], action_TB)

        features = [
            *(taken(policy_SBA), taken(behaviour_SBA)),
            *(_slog(batch.reward_SB[1:]), 1.0 - batch.done_SB[1:]),
            *_pair(_slog(values.value_SB)),
            *(_slog(values.advantage_TB), values.normal_advantage_TB),
            taken(target.policy_SBA),
            *(*_pair(ys[0]), *_pair(ys[1])),
        ]
        for z_SBA in zs:
            features += [taken(z_SBA), *_pair((policy_SBA * z_SBA).sum(axis=-1)), *_pair(z_SBA.max(axis=-1))]
        parts = [mx.stack(features, axis=-1), by_action_TBAF.mean(axis=2), of_action(by_action_TBAF, action_TB)]
        return mx.concatenate(parts, axis=-1), by_action_TBAF

    def _read_backwards(self, features_TBF: mx.array, end_TB: mx.array) -> mx.array:
        """Nothing of a later episode reaches an earlier one."""
        layer, goes_on_TB1 = self._layer("lstm/lstm/linear"), 1.0 - end_TB[..., None]
        zeros = mx.zeros((features_TBF.shape[1], layer.b.size // 4))
        state, outputs = LstmState(zeros, zeros), []
        for step in reversed(range(len(features_TBF))):
            state = lstm_step(layer, features_TBF[step], LstmState(*(part * goes_on_TB1[step] for part in state)))
            outputs.append(state.hidden)
        return mx.stack(outputs[::-1])

    def _summarise(self, name: str, probabilities: mx.array) -> mx.array:
        return mlp([self._layer(f"{name}/~/linear_{index}") for index in (0, 1)], probabilities)[..., 0]

    def _layer(self, name: str) -> Dense:
        return Dense(self._weights[f"{name}/w"], self._weights[f"{name}/b"])


def _slog(x: mx.array) -> mx.array:
    return mx.sign(x) * mx.log1p(mx.abs(x))


def _pair(x_SB: mx.array) -> tuple[mx.array, mx.array]:
    return x_SB[:-1], x_SB[1:]
