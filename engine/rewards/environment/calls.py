"""The calls that an episode makes of the user's code. A stored episode gives the same ones again."""

from collections.abc import Generator
from typing import Any, Literal, NamedTuple

from engine.core.randomness import derive_seed
from engine.core.records import Group, Message, Rollout
from engine.settings.environment import OWN_REWARD

RESET, RESPOND = "reset", "respond"


class Call(NamedTuple):
    function: str
    arguments: dict[str, Any]
    seed: int

    @property
    def is_tool(self) -> bool:
        return self.function not in (RESET, RESPOND, OWN_REWARD)


class Result(NamedTuple):
    """Of a failure, the user is told the `cause`, and the model its `brief` form, which names no file."""

    value: Any = None
    failure: Literal["raised", "timeout", "crash", "unusable"] | None = None
    brief: str = ""
    cause: str = ""
    printed: str = ""


# It yields each call, and is sent the result.
Script = Generator[Call, Result, None]


def reset_call(seed: int, row: dict[str, Any]) -> Call:
    return Call(RESET, row, seed)


def reward_call(seed: int, sample: int) -> Call:
    return Call(OWN_REWARD, {}, derive_seed(seed, sample, OWN_REWARD))


def calls_of_turn(seed: int, sample: int, number: int, turn: Message) -> list[Call]:
    """Its tool calls, or else the call of `respond`."""
    asked = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    named = enumerate(asked or [(RESPOND, {"message": turn["content"]})])
    return [Call(name, arguments, derive_seed(seed, sample, number, place)) for place, (name, arguments) in named]


def stored_calls(group: Group, rollout: Rollout, functions: set[str]) -> list[Call]:
    """Those of `functions` that ran to their end. A completion that was no episode counts as one turn."""
    seed, sample = group.environment.get("seed", 0), rollout.episode.get("sample", 0)
    lost = {(each["turn"], each["call"]) for each in rollout.episode.get("errors", ()) if each["kind"] != "raised"}
    written = [turn for turn in rollout.messages if turn["role"] == "assistant"]
    return [reset_call(seed, group.columns)] + [
        call
        for number, turn in enumerate(written if rollout.episode.get("played", True) else written[:-1])
        for place, call in enumerate(calls_of_turn(seed, sample, number, turn))
        if (number, place) not in lost and call.function in functions
    ]
