"""An episode's turns as the parts that are shown and searched: the model's words, its calls, and what came back."""

import ast
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from engine.core.records import Message, Rollout
from sessions.formatting.wording import one_line, printable, question

ENDING_MARKS = {"length": "cut", "turns": "turn limit"}
# Of what the environment says. Beside other episodes, a long result must leave room for what the model did with it.
BRIEF, IN_FULL = 120, 20_000
LEFT_OUT = "… ({count:,} more characters)"
_BETWEEN_ROUNDS = " · "


class Kind(Enum):
    """Each with the mark that it is shown after."""

    WORDS = ""
    CALL = "» "
    ANSWER = "← "
    ERROR = "✗ "


@dataclass(frozen=True)
class Part:
    """`turn` counts the model's turns from 0. An answer has the number of the turn that it answers."""

    kind: Kind
    text: str
    turn: int

    @property
    def is_models(self) -> bool:
        return self.kind in (Kind.WORDS, Kind.CALL)

    def clipped(self, most: int, translate: Callable[[str], str] = str) -> str:
        """The model's own text is kept whole, since the length limit has bounded it."""
        if self.is_models or len(self.text) <= most:
            return self.text
        return self.text[:most] + translate(LEFT_OUT).format(count=len(self.text) - most)


def parts_of(rollout: Rollout) -> Iterator[Part]:
    failed = {(error["turn"], error["call"]): error for error in rollout.episode.get("errors", ())}
    turn, call = -1, 0
    for message in rollout.messages:
        text = message["content"] or ""
        if message["role"] == "assistant":
            turn, call, calls = turn + 1, 0, calls_of(message)
            if text.strip() or not calls:
                yield Part(Kind.WORDS, text.strip() if calls else text, turn)
            yield from (Part(Kind.CALL, spelled_call(each), turn) for each in calls)
        elif message["role"] == "tool" and failed.pop((turn, call), None):
            yield Part(Kind.ERROR, _error_in(text), turn)
        else:
            yield Part(Kind.ANSWER, text, turn)
        call += message["role"] == "tool"
    # At a limit the last calls are made and counted, but their results reach neither the model nor the record.
    yield from (Part(Kind.ERROR, f"{error['tool']}: {error['kind']}", turn) for error in failed.values())


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Each with its `name` and `arguments`."""
    return [call["function"] for call in message.get("tool_calls") or ()]


def spelled_call(call: dict[str, Any]) -> str:
    arguments = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call["arguments"].items())
    return f"{call['name']}({', '.join(arguments)})"


def texts_of(turns: list[Message]) -> list[str]:
    """What a search looks in. A turn that is only a call has no words of its own."""
    texts: list[str] = []
    for turn in turns:
        calls, words = list(map(spelled_call, calls_of(turn))), turn["content"] or ""
        texts += [words, *calls] if words or not calls else calls
    return texts


def turn_count(turns: list[Message]) -> int:
    return sum(turn["role"] == "assistant" for turn in turns)


def separator(before: Part | None, part: Part) -> str:
    """Within one line."""
    return "" if before is None else _BETWEEN_ROUNDS if part.turn != before.turn else " "


def in_one_line(rollout: Rollout, most: int | None = None) -> str:
    """A completion as it is, or a whole episode. A long episode loses its middle, since its end says how it went."""
    if not rollout.turns:
        return one_line(rollout.completion[:most])
    parts = list(parts_of(rollout))
    line = "".join(
        separator(before, part) + part.kind.value + part.clipped(BRIEF)
        for before, part in zip([None, *parts], parts, strict=False)
    )
    return one_line(line if most is None or len(line) <= most else f"{line[: most // 2]}…{line[-most // 2 :]}")


def in_lines(rollout: Rollout, most: int = IN_FULL) -> str:
    """A line for each part. A tool's own lines are indented, so that none can pass for the model's."""
    return "\n".join(indented(part, part.clipped(most)) for part in parts_of(rollout))


def task_of(reply: Rollout) -> str:
    """Of an episode that was played on request: its prompt, with what `reset` added."""
    return question(reply.episode["prompt"]) if "prompt" in reply.episode else ""


def indented(part: Part, text: str) -> str:
    return part.kind.value + printable(text).replace("\n", "\n" + " " * len(part.kind.value))


def _error_in(content: str) -> str:
    """The model reads it as `{'error': …}`."""
    with suppress(ValueError, SyntaxError, TypeError, KeyError):
        if content.startswith("{'error': ") and len(content) <= IN_FULL:
            return str(ast.literal_eval(content)["error"])
    return content
