"""The update rule: from a batch and what the agent made of it, to the agent's targets."""

from typing import NamedTuple

from engine.experiments.disco.agent import Outputs
from engine.experiments.disco.layers import Dense, Distribution, Gates, LstmState, Weights, mix, mlp, of_action, one_hot
from engine.experiments.disco.values import Batch, Values
from engine.experiments.disco.weights import LIFETIME, TRAJECTORY
from engine.host.arrays import Array, library_of


class Targets(NamedTuple):
    policy_TBA: Distribution
    y_TBF: Distribution
    z_TBF: Distribution


class Rule(NamedTuple):
    weights: Weights

    def first_lifetime(self) -> LstmState:
        zeros = library_of(w := self._layer(f"{TRAJECTORY}/linear").w).zeros(len(w), dtype=w.dtype)
        return LstmState(zeros, zeros)

    def targets(
        self, batch: Batch, agent: Outputs, target: Outputs, values: Values, lifetime: LstmState
    ) -> tuple[Targets, LstmState]:
        """With the lifetime LSTM's state for the next update."""
        xp = library_of(lifetime.cell)
        features_TBF, by_action_TBAF = self.encode(TRAJECTORY, batch, agent, target, values)
        x_TBF = self._read_backwards(features_TBF, batch.goes_on_SB[1:]) * self._layer("lstm/linear")(lifetime.hidden)
        x_TBAF = xp.broadcast_to(x_TBF[:, :, None], (*by_action_TBAF.shape[:-1], x_TBF.shape[-1]))
        mixed_TBAF = mix(self._layer("lstm/sequential_1/conv1_d"), xp.concatenate([x_TBAF, by_action_TBAF], axis=-1))
        targets = Targets(
            Distribution.of(self._layer("lstm/linear_4")(mixed_TBAF)[..., 0]),
            Distribution.of(self._layer("lstm/linear_2")(x_TBF)),
            Distribution.of(self._layer("lstm/linear_3")(x_TBF)),
        )
        experience = [
            self.encode(LIFETIME, batch, agent, target, values)[0],
            self._layer("lstm/linear_1")(x_TBF),
            self._summarise(f"{LIFETIME}/mlp", targets.y_TBF)[..., None],
        ]
        summary = self._layer(f"{LIFETIME}/mlp_2/~/linear_0")(xp.concatenate(experience, axis=-1)).mean(axis=(0, 1))
        gates = Gates.of(self._layer(f"{LIFETIME}/lstm/linear")(xp.concatenate([summary, lifetime.hidden])))
        return targets, gates.step(lifetime.cell)

    def encode(
        self, encoder: str, batch: Batch, agent: Outputs, target: Outputs, values: Values
    ) -> tuple[Array, Array]:
        """Each transition's 27 features, and each action's 2. The weights expect them in this order."""
        xp, action_TB, behaviour_SBA = library_of(batch.action_SB), batch.action_SB[:-1], batch.behaviour_policy_SBA
        policy_SBA, target_policy_SBA = agent.policy.probabilities, target.policy.probabilities
        ys = [self._summarise(f"{encoder}/mlp", each.y) for each in (agent, target)]
        zs = [self._summarise(f"{encoder}/mlp_1", each.z) for each in (agent, target)]

        of_actions = [
            *(policy_SBA, behaviour_SBA, target_policy_SBA, *zs),
            *(_slog(values.target_q_SBA), _slog(values.action_advantage_SBA), values.normal_action_advantage_SBA),
            one_hot(batch.action_SB, policy_SBA.shape[-1]),
        ]
        by_action_TBAF = xp.stack(of_actions, axis=-1)[:-1]
        for name in ("conv1_d", "conv1_d_1"):
            by_action_TBAF = mix(self._layer(f"{encoder}/sequential/{name}"), by_action_TBAF)

        def taken(x_SBA: Array) -> Array:
            return of_action(x_SBA, action_TB)

        features = [
            *(taken(policy_SBA), taken(behaviour_SBA)),
            *(_slog(batch.reward_SB[1:]), batch.goes_on_SB[1:]),
            *_pair(_slog(values.value_SB)),
            *(_slog(values.advantage_TB), values.normal_advantage_TB),
            taken(target_policy_SBA),
            *(*_pair(ys[0]), *_pair(ys[1])),
        ]
        for z_SBA in zs:
            features += [taken(z_SBA), *_pair((policy_SBA * z_SBA).sum(axis=-1)), *_pair(z_SBA.max(axis=-1))]
        parts = [xp.stack(features, axis=-1), by_action_TBAF.mean(axis=2), of_action(by_action_TBAF, action_TB)]
        return xp.concatenate(parts, axis=-1), by_action_TBAF

    def _read_backwards(self, features_TBF: Array, goes_on_TB: Array) -> Array:
        """Nothing of a later episode reaches an earlier one."""
        xp, layer, features = library_of(features_TBF), self._layer("lstm/lstm/linear"), features_TBF.shape[-1]
        of_inputs_TBF, recurrent = Dense(layer.w[:features], layer.b)(features_TBF), layer.w[features:]
        zeros = xp.zeros((features_TBF.shape[1], len(recurrent)), dtype=recurrent.dtype)
        state, outputs = LstmState(zeros, zeros), []
        for step in reversed(range(len(features_TBF))):
            hidden, cell = (part * goes_on_TB[step][:, None] for part in state)
            state = Gates.of(of_inputs_TBF[step] + hidden @ recurrent).step(cell)
            outputs.append(state.hidden)
        return xp.stack(outputs[::-1])

    def _summarise(self, name: str, belief: Distribution) -> Array:
        return mlp([self._layer(f"{name}/~/linear_{index}") for index in (0, 1)], belief.probabilities)[..., 0]

    def _layer(self, name: str) -> Dense:
        w = self.weights[f"{name}/w"]  # A convolution's has a leading axis of one.
        return Dense(w.reshape(w.shape[-2:]), self.weights[f"{name}/b"])


def _slog(x: Array) -> Array:
    xp = library_of(x)
    return xp.sign(x) * xp.log1p(abs(x))


def _pair(x_SB: Array) -> tuple[Array, Array]:
    return x_SB[:-1], x_SB[1:]
