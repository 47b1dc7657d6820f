"""Gymnasium environments, played in episodes that can be stored and brought back without pickling.

Each episode has a seed of its own. Its seed and its actions are therefore all its state.
"""

import warnings
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from engine.core.errors import InputError, TillerError
from engine.core.randomness import Key, derive_seed
from engine.methods.disco import USUAL_EPISODE_LIMIT, Disco

Floats = NDArray[np.float32]
MOST_INPUTS = 4096
MOST_ACTIONS = 64


class Outcome(NamedTuple):
    """`observation` is where the action led, even if that ended the episode."""

    observation: Floats
    reward: float
    terminated: bool
    truncated: bool


class Player:
    """One environment. When an episode ends, the next begins."""

    def __init__(self, method: Disco, key: Key) -> None:
        self._environment, self._key, self._name = _make(method), key, method.environment
        actions, space = self._environment.action_space, self._environment.observation_space
        if not isinstance(actions, spaces.Discrete) or actions.n > MOST_ACTIONS:
            raise InputError(
                f"method.environment: the actions of {self._name} are {actions}, and disco needs up to {MOST_ACTIONS} "
                "discrete ones, as CartPole-v1 and Acrobot-v1 have."
            )
        if isinstance(space, spaces.Dict):  # Text, such as MiniGrid's mission, is left out.
            space = spaces.Dict({name: part for name, part in space.items() if _is_numeric(part)})
        if not (_is_numeric(space) and 0 < spaces.flatdim(space) <= MOST_INPUTS):
            raise InputError(
                f"method.environment: the observations of {self._name} are {space}, and disco needs a vector or a "
                f"small grid, of up to {MOST_INPUTS} numbers."
            )
        self._space, self._first_action = space, int(actions.start)
        self.inputs, self.action_count = spaces.flatdim(space), int(actions.n)
        self._begin(0)

    @property
    def follows_an_end(self) -> bool:
        return self._episode > 0 and not self.actions

    def act(self, action: int) -> Outcome:
        observation, reward, terminated, truncated, _ = self._environment.step(self._first_action + action)
        outcome = Outcome(self._flat(observation), float(reward), bool(terminated), bool(truncated and not terminated))
        if not np.isfinite(outcome.reward):
            raise TillerError(f"{self._name} gave a reward of {reward}.")
        self.observation = outcome.observation
        self.actions.append(action)
        self.episode_return += outcome.reward
        if terminated or truncated:
            self.last_episode = self.episode_return, len(self.actions)
            self._begin(self._episode + 1)
        return outcome

    def state(self) -> dict[str, Any]:
        episode = {"episode": self._episode, "seed": self._seed, "actions": list(self.actions)}
        return episode | {"observation": self.observation.tolist()}

    def restore(self, state: dict[str, Any]) -> bool:
        """False if the episode went differently this time. Play then goes on from where it led."""
        self._begin(state["episode"], state["seed"])
        for action in state["actions"]:
            self.act(action)
        return bool(self.observation.tolist() == state["observation"])

    def close(self) -> None:
        self._environment.close()

    def _begin(self, episode: int, seed: int | None = None) -> None:
        self._seed = derive_seed(*self._key, episode) % 2**31 if seed is None else seed
        observation, _ = self._environment.reset(seed=self._seed)
        self._episode, self.observation, self.episode_return = episode, self._flat(observation), 0.0
        self.actions: list[int] = []

    def _flat(self, observation: Any) -> Floats:
        # A copy, since an environment may go on writing to the array that it gave.
        flat = np.array(spaces.flatten(self._space, observation), np.float32)
        if not np.isfinite(flat).all():
            raise TillerError(f"{self._name} gave an observation that is not finite.")
        return flat


def _is_numeric(space: spaces.Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_is_numeric, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete)


def _make(method: Disco) -> gymnasium.Env[Any, Any]:
    options = method.environment_options or {}
    warnings.filterwarnings("ignore", module="gymnasium")  # They would be written over the screen.
    try:
        environment = gymnasium.make(method.environment, method.max_episode_steps, disable_env_checker=True, **options)
    except Exception as error:  # It runs the environment's own code.
        key = "environment_options" if options and isinstance(error, TypeError) else "environment"
        raise InputError(f"method.{key}: {method.environment} could not be made: {error}") from error
    has_limit = environment.spec is not None and environment.spec.max_episode_steps
    return environment if has_limit else gymnasium.wrappers.TimeLimit(environment, USUAL_EPISODE_LIMIT)
