"""An agent's observations and actions as text."""

from engine.core.records import Rollout
from sessions.formatting.wording import number
from tui.widgets.language import say

OBSERVATIONS = {"CartPole": ("position", "velocity", "angle", "spin"), "MountainCar": ("position", "velocity")}


def observation_names(environment: str, observation: list[float]) -> list[str]:
    """Of each of its numbers, if the environment is a familiar one."""
    names = OBSERVATIONS.get(environment.partition("-")[0], ())
    return list(map(say, names)) if len(names) == len(observation) else [say("observation")]


def spelled_observation(observation: list[float]) -> str:
    """A one-hot is the number of its state."""
    if len(observation) > 2 and sorted(set(observation)) == [0, 1] and sum(observation) == 1:
        return say("state {number}", number=observation.index(1))
    return " ".join(number(value, "+z.2f") for value in observation)


def actions_of(rollout: Rollout) -> list[str]:
    return rollout.completion.split() if " " in rollout.completion else list(rollout.completion)
