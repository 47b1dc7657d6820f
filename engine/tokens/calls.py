"""Finds the tool calls in a turn that the model wrote, in the form that its family writes them."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from mlx_lm.tool_parsers import pythonic

from engine.core.limits import check_nesting
from engine.core.records import Message
from engine.host.internals import tool_parser
from engine.tokens.between_turns import stand_in_call
from engine.tokens.chat import Chat

_NAME, _QUESTION = "tried_call", {"role": "user", "content": "Hello."}
_NAME_THEN_JSON = re.compile(r"\s*([\w.-]+)[^{]*")
_PYTHON_CALL = re.compile(r"\s*\[?\s*[\w.]+\((?!\s*\{)")
_LLAMA_STARTS = ("<|python_tag|>", "<|python_start|>", "<function=")
_LLAMA_ENDS = ("<|eom_id|>", "<|python_end|>", "</function>")
Tools = list[dict[str, Any]]
_VALUE = re.compile(r"(<((?:\w+:)?param(?:eter)?|\w*arg_value)\b[^<>]*>)(.*?)(</\2>)", re.DOTALL)
_CDATA = re.compile(r"\s*<!\[CDATA\[(.*)\]\]>\s*", re.DOTALL)
_BETWEEN_FUNCTIONS = re.compile(r"(?<=</function>)\s*(?=<function=)")
_KINDS = {"boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_MOST_DIGITS = 4300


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
        if tools and chat.traits.writes_calls:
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


def parse_as_written(parse: Callable[[str, Tools], Any], text: str, tools: Tools) -> Any:
    """Gives the arguments of a call in XML the types of their schema. A call in another form goes to `parse` as it is.

    mlx-lm's parsers convert as they read, and change some values: a long integer goes through a float, and the surname
    "Null" becomes None. So they read the call with a stand-in for each value.
    """
    written: dict[str, str] = {}

    def stand_in(found: re.Match[str]) -> str:
        opening, _, value, closing = found.groups()
        if opening.startswith("<parameter="):  # Qwen's templates put the value on lines of its own.
            value = value.removeprefix("\n").removesuffix("\n")
        elif opening.startswith("<param ") and (quoted := _CDATA.fullmatch(value)):
            value = quoted[1]
        written[mark := f"qZx9value{len(written)}xZq"] = value
        return opening + mark + closing

    marked = _VALUE.sub(stand_in, text).strip()
    if marked.startswith(("{", "[")) or not (written or _BETWEEN_FUNCTIONS.search(marked)):
        return parse(text, tools)
    parsed = [parse(piece, []) for piece in _BETWEEN_FUNCTIONS.split(marked)]
    calls = [call for each in parsed for call in (each if isinstance(each, list) else [each])]
    values = [value for call in calls for value in call["arguments"].values()]
    if not all(isinstance(value, str) and value in written for value in values):  # The tags were inside a value.
        return parse(text, tools)
    schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in tools}
    for call in calls:
        schema = schemas.get(call["name"], {})
        call["arguments"] = {
            name: _typed(name, written[mark], schema.get(name, {})) for name, mark in call["arguments"].items()
        }
    return calls


def _typed(name: str, text: str, schema: dict[str, Any]) -> Any:
    kinds = _kinds_of(schema)
    if text.strip() in ("null", "None") and ("null" in kinds or "string" not in kinds):
        return None
    if kinds - {"null"} == {"string"}:
        return text
    value = _literal(text)
    if not kinds or any(type(value) is _KINDS.get(kind) for kind in kinds):
        return value
    if "string" in kinds:
        return float(value) if "number" in kinds and type(value) is int else text
    if "boolean" in kinds and text.strip().lower() in ("true", "false", "1", "0"):
        return text.strip().lower() in ("true", "1")
    with suppress(ArithmeticError):
        number = Decimal(text)
        if "integer" in kinds and number.is_finite() and number.adjusted() < _MOST_DIGITS and number == int(number):
            return int(number)
        if "number" in kinds:
            return float(number)
    if "object" in kinds:  # The schema of an enum, a path or any other class, which may be written as text.
        return value
    raise ValueError(f"'{name}' must be of type {' or '.join(sorted(kinds))}")


def _kinds_of(schema: dict[str, Any]) -> set[str]:
    stated = schema.get("type", [])
    kinds = {stated} if isinstance(stated, str) else set(stated)
    kinds.update(*map(_kinds_of, schema.get("anyOf", ())))
    return kinds | {"null"} if kinds and schema.get("nullable") else kinds


def _literal(text: str) -> Any:
    """Templates write a value as JSON, or as Python prints it."""
    with suppress(ValueError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text.strip())
        return list(value) if isinstance(value, tuple) else value
    return text
