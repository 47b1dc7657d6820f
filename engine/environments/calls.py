"""The calls that an episode makes of the user's code. A stored episode gives the same ones again."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from engine.core.randomness import derive_seed
from engine.core.records import Group, Message, Rollout
from engine.data.rows.messages import text_of
from engine.settings.environment import OWN_REWARD

RESET, RESPOND = "reset", "respond"


class Call(NamedTuple):
    function: str
    arguments: dict[str, Any]
    seed: int


class Result(NamedTuple):
    """Of a failure, the user is told the `cause`, and the model its `brief` form, which names no file."""

    value: Any = None
    failure: Literal["raised", "timeout", "crash", "unusable"] | None = None
    brief: str = ""
    cause: str = ""
    printed: str = ""


# It yields each call, and is sent the result.
Script = Generator[Call, Result, None]
# Whether a replayed call's result is the one that the stored episode had.
Check = Callable[[Result], bool]


def reset_call(seed: int, row: dict[str, Any]) -> Call:
    return Call(RESET, row, seed)


def reward_call(seed: int, sample: int) -> Call:
    return Call(OWN_REWARD, {}, derive_seed(seed, sample, OWN_REWARD))


def calls_of_turn(seed: int, sample: int, number: int, turn: Message) -> list[Call]:
    """Its tool calls, or else the call of `respond`."""
    asked = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
    named = enumerate(asked or [(RESPOND, {"message": turn["content"]})])
    return [Call(name, arguments, derive_seed(seed, sample, number, place)) for place, (name, arguments) in named]


def error_text(cause: str) -> str:
    """What the model reads in the place of a tool's result."""
    return str({"error": cause})


def tool_text(call: Call, result: Result) -> str:
    return error_text(f"{call.function}: {result.brief}") if result.failure else str(result.value)


def stored_calls(group: Group, rollout: Rollout, tools: list[str], responds: bool) -> Iterator[tuple[Call, Check]]:
    """Those that ran to their end. A completion that was no episode counts as one turn, and has no stored replies."""
    seed, sample = group.environment.get("seed", 0), rollout.episode.get("sample", 0)
    lost = {(each["turn"], each["call"]) for each in rollout.episode.get("errors", ()) if each["kind"] != "raised"}
    messages, is_episode = rollout.messages, bool(rollout.turns and group.environment)
    yield reset_call(seed, group.columns), partial(_is_in_prompt, group) if is_episode else _is_anything
    written = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    for number, index in enumerate(written if rollout.episode.get("played", True) else written[:-1]):
        replies, is_tool = messages[index + 1 :], "tool_calls" in messages[index]
        for place, call in enumerate(calls_of_turn(seed, sample, number, messages[index])):
            if (number, place) in lost or not (call.function in tools if is_tool else responds):
                continue
            if replies:
                yield call, partial(_is_reply, call if is_tool else None, replies[place]["content"])
            elif is_episode and rollout.finish and not is_tool:  # The last reply is left out, if there was one.
                yield call, partial(_ends_alike, rollout.finish == "stop")
            else:
                yield call, _is_anything


def _is_in_prompt(group: Group, result: Result) -> bool:
    turns = [{"content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
    return any(text_of(turn.get("content") or "").endswith(result.value or "") for turn in turns)


def _is_reply(tool: Call | None, stored: str, result: Result) -> bool:
    return stored == (tool_text(tool, result) if tool else result.value)


def _ends_alike(had_ended: bool, result: Result) -> bool:
    return had_ended == (result.value is None)


def _is_anything(_: Result) -> bool:
    return True
