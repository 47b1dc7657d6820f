"""What a step produces, as plain data."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]
RawPrompt = str | list[Message]
Metrics = dict[str, Any]
Finish = Literal["stop", "length", "turns"]
# Why a tool call gave the model an error.
CallError = Literal["unparsed", "unknown", "raised", "timeout", "crash"]
# A whole model that holds less of its training than this has lost it to rounding.
LEAST_UPDATE_KEPT = 0.9
_LEFT_OUT_IF_EMPTY = (
    *("details", "token_texts", "printed", "model_input", "logged"),
    *("turns", "mask", "episode", "environment"),
)
_ACTION_NAMES = {"CartPole": "←→", "Acrobot": "←·→", "MountainCar": "←·→", "FrozenLake": "←↓→↑", "CliffWalking": "↑→↓←"}


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def action_names(environment: str, count: int) -> list[str]:
    """Their numbers, unless the environment is a familiar one."""
    names = _ACTION_NAMES.get(environment.partition("-")[0], "")
    return list(names) if len(names) == count else [str(action) for action in range(count)]


def as_turns(prompt: RawPrompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


@dataclass
class Rollout:
    """One completion, or one response from the data.

    `finish` is None while it is being written, and `reward` until it is scored. `details` holds what only some
    methods know of it, such as whether it is a pair's chosen one. `token_texts` is what each token adds to the
    text, and `printed` what each reward function printed while it scored this one. `logged` is what they gave to
    `log_metric` and `log_extra`.

    An episode has `turns`, its messages after the prompt, and `mask`, which is 1 for each of `token_ids` that the
    model wrote. Its `completion` is the model's last turn. `episode` has its `sample` number, the `errors` of its
    calls (each with `turn`, `call`, `tool` and `kind`), and whether its last turn was `played` to the environment.
    """

    completion: str
    token_ids: list[int]
    logprobs: list[float]
    finish: Finish | None
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    advantage: float | None = None
    details: Metrics = field(default_factory=dict)
    token_texts: list[str] = field(default_factory=list)
    printed: dict[str, str] = field(default_factory=dict)
    logged: Metrics = field(default_factory=dict)
    turns: list[Message] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    episode: Metrics = field(default_factory=dict)

    @property
    def length(self) -> int:
        """In the model's own tokens."""
        return sum(self.mask) if self.mask else len(self.token_ids)

    @property
    def messages(self) -> list[Message]:
        """All that follows the prompt."""
        return self.turns or [{"role": "assistant", "content": self.completion}]

    @property
    def counted_reward(self) -> float | None:
        """None where every reward returned None, so that the total of 0 is compared with no other."""
        return None if set(self.rewards.values()) == {None} else self.reward


@dataclass
class Group:
    """The completions of one prompt. `columns` is the rest of its row, which rewards may read.

    `images` names the copies that the session keeps of the prompt's images. `model_input` is the prompt as the model
    saw it. A step's first group has in `printed` what the rewards that score a whole step at once printed.
    Episodes have in `environment` the `seed` of their `reset`, and the schemas of their `tools`.
    """

    step: int
    group: int
    prompt: RawPrompt
    answer: Any
    bucket: str | None
    columns: dict[str, Any]
    rollouts: list[Rollout]
    reward_version: int = 0
    images: list[str] = field(default_factory=list)
    model_input: str = ""
    printed: dict[str, str] = field(default_factory=dict)
    environment: Metrics = field(default_factory=dict)

    @property
    def identity(self) -> object:
        """Equal for the groups of one row. An environment may hide a different task behind the same prompt."""
        row = self.prompt, self.images, self.answer
        return (*row, self.environment["seed"]) if self.environment else row

    def id_of(self, index: int, is_held_out: bool = False) -> str:
        return f"{'h' if is_held_out else ''}{self.step}-{self.group}-{index}"

    def to_json(self) -> dict[str, Any]:
        return _stored(self) | {"rollouts": list(map(_stored, self.rollouts))}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Group":
        return cls(**{**stored, "rollouts": [Rollout(**rollout) for rollout in stored["rollouts"]]})


def _stored(record: Group | Rollout) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value or name not in _LEFT_OUT_IF_EMPTY}


class Finished(NamedTuple):
    """A completion that has just ended, with its place among all of its step's."""

    place: int
    completion: str
    group: Group


@dataclass(frozen=True)
class Question:
    """A prompt that the user typed, with an image's path. Another `attempt` draws other samples.

    `history` is the conversation before it, and `answer` what the rewards are to compare the reply with.
    """

    text: str
    image: str = ""
    attempt: int = 0
    history: list[Message] = field(default_factory=list)
    answer: str = ""


@dataclass
class StepResult:
    metrics: Metrics
    groups: list[Group]
