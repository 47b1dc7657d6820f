"""Gives the arguments of a call in XML the types of their schema.

mlx-lm's parsers convert as they read, and change some values: a long integer goes through a float, and the surname
"Null" becomes None. So they read the call with a stand-in for each value.
"""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

Tools = list[dict[str, Any]]
_VALUE = re.compile(r"(<((?:\w+:)?param(?:eter)?|\w*arg_value)\b[^<>]*>)(.*?)(</\2>)", re.DOTALL)
_CDATA = re.compile(r"\s*<!\[CDATA\[(.*)\]\]>\s*", re.DOTALL)
_BETWEEN_FUNCTIONS = re.compile(r"(?<=</function>)\s*(?=<function=)")
_KINDS = {"boolean": bool, "integer": int, "number": float, "array": list, "object": dict}
_MOST_DIGITS = 4300


def parse_as_written(parse: Callable[[str, Tools], Any], text: str, tools: Tools) -> Any:
    """As `parse`, which is given a call in any other form as it is."""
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
