"""Finds the tool calls in a turn that the model wrote, in the form that its family writes them."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from mlx_lm.tool_parsers import pythonic

from engine.core.limits import check_nesting
from engine.core.records import Message
from engine.host.internals import tool_parser
from engine.tokens.between_turns import stand_in_call
from engine.tokens.chat import Chat
from engine.tokens.xml_calls import Tools, parse_as_written

_NAME, _QUESTION = "tried_call", {"role": "user", "content": "Hello."}
_NAME_THEN_JSON = re.compile(r"\s*([\w.-]+)[^{]*")
_PYTHON_CALL = re.compile(r"\s*\[?\s*[\w.]+\((?!\s*\{)")
_LLAMA_STARTS = ("<|python_tag|>", "<|python_start|>", "<function=")
_LLAMA_ENDS = ("<|eom_id|>", "<|python_end|>", "</function>")


class Form(NamedTuple):
    """With no `start`, a call is in one of Llama's forms. With no `end`, it runs to the next one."""

    start: str
    end: str
    parse: Callable[[str, Tools], Any]


class Reading(NamedTuple):
    """A call that does not parse stays in the message's text, and `unparsed` has the reason."""

    message: Message
    unparsed: list[str]


class CallReader:
    def __init__(self, chat: Chat, tools: Tools) -> None:
        self._chat, self._tools = chat, tools
        self._form: Form | None = Form("<tool_call>", "</tool_call>", _parse_json)
        if tools and chat.writes_calls:
            if known := tool_parser(chat.tokenizer):
                start, end, parse = known
                self._form = Form(start, end, partial(parse_as_written, parse))
            else:
                self._form = None if getattr(chat.tokenizer, "response_template", None) else _form_of_template(chat)

    def read(self, text: str, token_ids: list[int]) -> Reading:
        """A call inside the reasoning is only a thought."""
        reasoning, tag, said = text.rpartition(self._chat.tags.end)
        calls, unparsed = list[Message](), list[str]()
        if self._tools and not (said.lstrip().startswith(self._chat.tags.start) and self._form):
            read = self._read_by_form if self._form else self._read_by_transformers
            said = read(said, token_ids, calls, unparsed)
        content = reasoning + tag + said
        called = {"content": content.strip(), "tool_calls": calls} if calls else {"content": text}
        return Reading({"role": "assistant"} | called, unparsed)

    def _read_by_form(self, text: str, _: list[int], calls: list[Message], unparsed: list[str]) -> str:
        assert self._form
        start, end, parse = self._form

        def take(found: re.Match[str]) -> str:
            try:
                calls.extend([_checked(each) for each in _as_list(parse(found[1], self._tools))])
            except Exception as error:  # A parser raises whatever it likes.
                unparsed.append(_reason(error))
                return found[0]
            return ""

        openings, closings = [re.escape(start)], [re.escape(end)] if end else []
        if not start or start.startswith(_LLAMA_STARTS):
            # Without a tag, a call is a turn that begins with JSON, or with a Python list that calls a tool.
            names = "|".join(re.escape(tool["function"]["name"]) for tool in self._tools)
            untagged = rf'\A\s*(?=\[?\s*\{{\s*"(?:name|arguments|parameters|type)"|\[\s*(?:{names})\()'
            tags = "|".join(re.escape(tag) for tag in (start, *_LLAMA_STARTS) if tag)
            openings = [f"(?:{tags})+", untagged]
            closings += map(re.escape, _LLAMA_ENDS)
        closings += [f"(?={openings[0]})", r"\Z"]
        return re.sub(f"(?:{'|'.join(openings)})(.*?)(?:{'|'.join(closings)})", take, text, flags=re.DOTALL)

    def _read_by_transformers(self, text: str, token_ids: list[int], calls: list[Message], unparsed: list[str]) -> str:
        prefix = self._chat.render([_QUESTION], True)
        try:
            message = self._chat.tokenizer.parse_response(token_ids, prefix=prefix, tools=self._tools)
            calls.extend([_checked(each) for each in message.get("tool_calls") or ()])
        except Exception as error:  # As above.
            unparsed.append(_reason(error))
            return text
        return str(message.get("content") or "")


def _form_of_template(chat: Chat) -> Form:
    """For a family that neither library knows: what its template writes around a call's name and JSON arguments."""
    asked = chat.render([_QUESTION], True)
    call = {"role": "assistant", "content": "", "tool_calls": [stand_in_call(_NAME, "value")]}
    written = chat.render([_QUESTION, call], False).removeprefix(asked.removesuffix(chat.tags.block_ending(asked)))
    before, _, after = written.rpartition(chat.tags.end)[2].partition(_NAME)
    end = after.rpartition("}")[2].lstrip("]")
    for text, token in chat.control_texts.items():
        end = end.partition(text)[0] if token in chat.end_tokens else end
    return Form(re.sub(r"\[?\s*\{.*", "", before, flags=re.DOTALL).strip(), end.strip(), _parse_json)


def _parse_json(text: str, _: Tools) -> Any:
    """JSON calls or lists of them, a name and then its JSON arguments, or calls as Python writes them."""
    if _PYTHON_CALL.match(text):
        parsed = pythonic.parse_tool_call(text if text.lstrip().startswith("[") else f"[{text.strip()}]")
        # Llama calls its built-in tools as `name.call(…)`.
        return [call | {"name": call["name"].removesuffix(".call")} for call in _as_list(parsed)]
    decoder = json.JSONDecoder()
    if named := _NAME_THEN_JSON.match(text):
        return {"name": named[1], "arguments": decoder.raw_decode(text, named.end())[0]}
    calls, rest = list[Any](), text.lstrip()
    while rest or not calls:
        parsed, end = decoder.raw_decode(rest)
        calls += _as_list(parsed)
        rest = rest[end:].lstrip(";, \t\r\n")
    return calls


def _as_list(parsed: Any) -> list[Any]:
    return parsed if parsed and isinstance(parsed, list) else [parsed]


def _checked(parsed: Any) -> Message:
    call = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(call, dict) and isinstance(name := call.get("name"), str)):
        raise ValueError("a call needs a name")
    arguments = call.get("arguments", call.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    function = {"name": name, "arguments": arguments}
    check_nesting(function)
    # It is stored and sent as JSON, which has no NaN, no set and no half of a surrogate pair.
    return {
        "type": "function",
        "function": json.loads(json.dumps(function, allow_nan=False, ensure_ascii=False).encode()),
    }


def _reason(error: Exception) -> str:
    return (error.msg if isinstance(error, json.JSONDecodeError) else str(error))[:100]
