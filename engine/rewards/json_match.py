"""Finds the JSON in a reply, and compares it with the answer field by field."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from engine.data.rows.cells import parsed
from engine.rewards.replies import after_thinking, fenced_blocks
from engine.settings.json_schema import fits

_OPENING = re.compile(r'\{\s*["}]|\[')


def json_match_reward(response: str, ground_truth: Any, json_schema: str | None = None) -> float | None:
    """`max(0, (matching fields − invented fields) / the answer's fields)`, and 0 if the reply breaks the schema.

    Without an answer it is 1 for a reply that fits the schema.
    """
    if ground_truth in (None, ""):
        return float((given := find_json(response)) is not None and fits(given, json_schema)) if json_schema else None
    expected = parsed(ground_truth)
    if isinstance(expected, str):
        expected = find_json(expected)
    if not isinstance(expected, dict | list):
        raise ValueError(f"the answer {str(ground_truth)[:80]!r} holds no JSON object or array")
    given = find_json(response, type(expected))
    if given is None or (json_schema and not fits(given, json_schema)):
        return 0.0
    return max(0.0, _credit(expected, given) / _count_fields(expected))


def find_json(reply: str, kind: type | None = None) -> Any:
    """The last object or array of that kind in a fence or, failing that, anywhere. None if there is none.

    The answer has no part in the choice, so a reply gains nothing by offering several.
    """
    reply = after_thinking(reply)
    for texts in ([text for _, text in fenced_blocks(reply)], [reply]):
        found = [value for text in texts for value in _values_in(text) if kind in (None, type(value))]
        if found:
            return found[-1]
    return None


def _values_in(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(parse_constant=_refuse), 0
    while opening := _OPENING.search(text, position):
        try:
            value, position = decoder.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, opening.start() + 1)  # The whole parts of broken JSON are not the reply's JSON.
        except (ValueError, RecursionError):
            return
        else:
            yield value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _count_fields(value: Any) -> int:
    """Nested values count one by one, and an empty object or array counts as one."""
    return sum(map(_count_fields, _members(value).values())) or 1


def _credit(expected: Any, given: Any) -> int:
    """The fields that match, less those that were invented."""
    if type(expected) is not type(given):
        return int({type(expected), type(given)} == {int, float} and expected == given)
    if not (wanted := _members(expected)):
        return int(expected == given)
    return sum(_credit(wanted[key], value) if key in wanted else -1 for key, value in _members(given).items())
