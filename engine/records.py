"""What a step produces, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Prompt = str | list[Message]
Figures = dict[str, Any]
Finish = Literal["stop", "length"]
_ACTION_NAMES = {"CartPole": "←→", "Acrobot": "←·→", "MountainCar": "←·→", "FrozenLake": "←↓→↑", "CliffWalking": "↑→↓←"}


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def action_names(environment: str, count: int) -> list[str]:
    """Their numbers, unless the environment is a familiar one."""
    names = _ACTION_NAMES.get(environment.partition("-")[0], "")
    return list(names) if len(names) == count else [str(action) for action in range(count)]


def as_turns(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@dataclass
class Rollout:
    """One completion, or one response from the data.

    `finish` is None while it is being written, and `reward` until it is scored. `details` holds what only some
    methods know of it, such as whether it is a pair's chosen one.
    """

    completion: str
    token_ids: list[int]
    logprobs: list[float]
    finish: Finish | None
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    advantage: float | None = None
    details: Figures = field(default_factory=dict)


@dataclass
class Group:
    """The completions of one prompt. `columns` is the rest of its row, which rewards may read.

    `images` names the copies that the session keeps of the prompt's images.
    """

    step: int
    group: int
    prompt: Prompt
    answer: Any
    bucket: str | None
    columns: dict[str, Any]
    rollouts: list[Rollout]
    reward_version: int = 0
    images: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "rollouts": [vars(rollout) for rollout in self.rollouts]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Group":
        return cls(**{**stored, "rollouts": [Rollout(**rollout) for rollout in stored["rollouts"]]})


@dataclass
class StepResult:
    metrics: Figures
    groups: list[Group]
