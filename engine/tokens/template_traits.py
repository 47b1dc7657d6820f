"""What a chat template accepts, learned by trying it, and a conversation put into that form."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from engine.core.records import Message
from engine.data.rows.turns import CALL_INSTRUCTION, with_calls_as_text, with_text_before, with_tools_listed

_QUESTION = {"role": "user", "content": "Hello."}
_SYSTEM = {"role": "system", "content": "Be brief."}
_TOOL = {"name": "tried_tool", "description": "A trial.", "parameters": {"type": "object", "properties": {}}}
# Mistral's templates take an id of nine characters only.
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "tried_call", "arguments": {"key": "value"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
# Templates and data sets disagree on the name.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def stated_reasoning(turn: Message) -> str:
    return next((text for key in REASONING_KEYS if isinstance(text := turn.get(key), str) and text.strip()), "")


@dataclass(frozen=True)
class ThinkTags:
    """Joins a reply to a prompt so that the two hold one block of reasoning, whichever of them opens it."""

    start: str
    end: str

    def block_ending(self, prompt: str) -> str:
        """The block that a prompt ends with, either open or closed with nothing in it. Some write only the close."""
        _, tag, rest = prompt.rpartition(self.start)
        if tag and rest.strip() in ("", self.end):
            return tag + rest
        _, tag, rest = prompt.rpartition(self.end)
        return tag + rest if tag and not rest.strip() else ""

    def opened_by(self, prompt: str) -> str:
        block = self.block_ending(prompt)
        return "" if self.end in block else block

    def with_reasoning(self, reply: str, turn: Message) -> str:
        """`reply` is the turn as its template wrote it, perhaps with the reasoning dropped."""
        written, tag, said = turn["content"].rpartition(self.end)
        reasoning = stated_reasoning(turn).strip() or written.strip().removeprefix(self.start).strip()
        if not reasoning or reply.count(reasoning) > said.count(reasoning):
            return reply
        gap = said[: len(said) - len(said.lstrip())]
        block = written + tag + gap if written.strip() else f"{self.start}\n{reasoning}\n{self.end}\n\n"
        opening = "" if block.lstrip().startswith(self.start) else f"{self.start}\n"
        return opening + block + reply.rpartition(self.end)[2].lstrip()

    def joined(self, prompt: str, reply: str, is_whole: bool = True) -> tuple[str, str]:
        """The prompt loses an empty block if the reply reasons. A whole reply closes a block that is open."""
        block, has_own = self.block_ending(prompt), reply.lstrip().startswith(self.start)
        if not block:
            return prompt, reply
        if self.end in block:
            return (prompt.removesuffix(block), reply) if has_own else (prompt, reply)
        if has_own:
            rest = reply.lstrip().removeprefix(block)
            return prompt, rest if reply.lstrip().startswith(block) else rest.removeprefix(self.start).lstrip()
        return prompt, f"\n{self.end}\n\n{reply.lstrip()}" if is_whole and self.end not in reply else reply


class TemplateTraits:
    def __init__(self, apply: Callable[..., str], source: str) -> None:
        """`apply` renders messages as they are. `source` is the template's text, and is empty if there is none."""
        self._apply, self._source = apply, source

    def fitted(self, turns: list[Message], tools: list[dict[str, Any]]) -> tuple[list[Message], dict[str, Any]]:
        """The messages, and the template's own arguments."""
        turns, form = list(map(self._in_known_terms, turns)), self._call_form
        if form is None:
            turns = with_calls_as_text(turns)
        else:
            turns = [self._with_calls_it_takes(turn) for turn in turns]
            turns = [_with_calls_as(turn, *form) if turn.get("tool_calls") else turn for turn in turns]
        takes_tools = bool(tools and form and re.search(r"\btools\b", self._source))
        if tools and not takes_tools:
            instruction = "You may call these tools:" if form else CALL_INSTRUCTION
            turns = with_tools_listed(turns, tools, instruction, self._takes_system)
        if (turns[0]["role"], turns[-1]["role"]) == ("system", "tool") and self._loses_system_after_a_call:
            turns = _with_system_in_last_question(turns)
        return turns, {"tools": tools} if takes_tools else {}

    @property
    def writes_calls(self) -> bool:
        """Whether the template has a form of its own for tool calls."""
        return self._call_form is not None

    def _in_known_terms(self, turn: Message) -> Message:
        if turn["role"] == "developer" and not self._takes_developer:
            return turn | {"role": "system"}
        return turn | dict.fromkeys(REASONING_KEYS, reasoning) if (reasoning := stated_reasoning(turn)) else turn

    def _with_calls_it_takes(self, turn: Message) -> Message:
        """Where a template refuses several calls in a turn, as Llama 3.1's does, they become a JSON list."""
        if len(turn.get("tool_calls") or ()) < 2 or self._takes_several_calls:
            return turn
        functions = [call["function"] for call in turn["tool_calls"]]
        calls = [{"name": each["name"], "parameters": each["arguments"]} for each in functions]
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return rest | {"content": json.dumps(calls, ensure_ascii=False)}

    @cached_property
    def _takes_several_calls(self) -> bool:
        turn = _CALLING | {"tool_calls": [_CALL, _CALL | {"id": "b1b2c3d4e"}]}
        return bool(self._tried([_QUESTION, _with_calls_as(turn, *self._call_form or (False, ""))]))

    @cached_property
    def _takes_system(self) -> bool:
        return not self._source or "Be brief." in self._tried([_SYSTEM, _QUESTION])

    @cached_property
    def _loses_system_after_a_call(self) -> bool:
        """As one does that writes it only into a user's message that is last."""
        call = _with_calls_as(_CALLING, *self._call_form or (False, ""))
        result = {"role": "tool", "tool_call_id": _CALL["id"], "content": "Done."}
        text = self._tried([_SYSTEM, _QUESTION, call, result])
        return bool(text) and "Be brief." not in text

    @cached_property
    def _takes_developer(self) -> bool:
        # A template that prints any role it is given has not been trained on this one.
        turns = [{"role": "developer", "content": "Be brief."}, _QUESTION]
        return "developer" in self._source and "Be brief." in self._tried(turns)

    @cached_property
    def _call_form(self) -> tuple[bool, str | None] | None:
        """Whether arguments are JSON text, and the content of a turn that only calls. None if it writes no calls."""
        if "tool_call" not in self._source:
            return None
        for blank, as_text in product(("", None), (False, True)):
            turns = [_QUESTION, _with_calls_as(_CALLING, as_text, blank)]
            text = self._tried(turns, tools=[{"type": "function", "function": _TOOL}])
            if "tried_call" in text and "{'key'" not in text:
                return as_text, blank
        return None

    def _tried(self, turns: list[Message], **options: Any) -> str:
        try:
            return self._apply(turns, add_generation_prompt=turns[-1]["role"] != "assistant", **options)
        except Exception:  # A template raises whatever it likes.
            return ""


def _with_system_in_last_question(turns: list[Message]) -> list[Message]:
    system, *rest = turns
    last = max((index for index, turn in enumerate(rest) if turn["role"] == "user"), default=0)
    return [*rest[:last], with_text_before(rest[last], system["content"]), *rest[last + 1 :]]


def _with_calls_as(turn: Message, as_text: bool, blank: str | None) -> Message:
    def written(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}} if as_text else call

    return turn | {"content": turn["content"] or blank, "tool_calls": list(map(written, turn["tool_calls"]))}
