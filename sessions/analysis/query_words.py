"""A query as it is typed: `999 bucket:3+1 step:20-40 reward:>1 is:cut /^9+$/ sort:-reward`."""

import math
import re
from typing import Any

from engine.core.errors import InputError
from sessions.analysis.search import Query

_WORD = re.compile(
    r'/(?P<pattern>(?:\\.|[^/])+)/(?!\S)|(?P<key>step|bucket|reward|is|not|same|sort):(?P<value>"[^"]*"|\S*)|(?P<text>"[^"]*"|\S+)'
)
_STATES = ("cut", "tied")


def parse_query(typed: str) -> Query:
    fields: dict[str, Any] = {}
    words = []
    for match in _WORD.finditer(typed):
        if match["key"]:
            fields |= _filter(match["key"], _unquoted(match["value"]), fields)
        elif match["pattern"]:
            fields["pattern"] = match["pattern"]
        else:
            words.append(_unquoted(match["text"]))
    return Query(" ".join(words), **fields)


def parse_steps(text: str) -> tuple[int | None, int | None]:
    match = re.fullmatch(r"(\d*)-(\d*)|(\d+)", text.strip())
    if not match:
        raise InputError(f"step: write 12, 10-20, 10- or -20, not '{text}'.")
    first, last = (match[3] or match[side] for side in (1, 2))
    return int(first) if first else None, int(last) if last else None


def parse_group_id(text: str) -> tuple[int, int]:
    """A rollout's `id` begins with its group's."""
    match = re.fullmatch(r"(\d+)-(\d+)(-\d+)?", text.strip())
    if not match:
        raise InputError(f"same: give a step and a group, as in 12-0, not '{text}'.")
    return int(match[1]), int(match[2])


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _filter(key: str, value: str, so_far: dict[str, Any]) -> dict[str, Any]:
    if key in ("is", "not"):
        if value not in _STATES:
            raise InputError(f"{key}: write {' or '.join(f'{key}:{state}' for state in _STATES)}.")
        return {value: key == "is"}
    if key == "reward":
        return {"rewards": _narrowed(so_far.get("rewards", (None, None)), value)}
    if key == "step":
        return {"steps": parse_steps(value)}
    return {"same_prompt": parse_group_id(value)} if key == "same" else {key: value}


def _narrowed(bounds: tuple[float | None, float | None], text: str) -> tuple[float | None, float | None]:
    match = re.fullmatch(r"([<>]?)(=?)(-?(?:\d+\.?\d*|\.\d+))", text)
    if not match:
        raise InputError(f"reward: write >0.5, <=0 or 1, not '{text}'.")
    side, bound = match[1], float(match[3])
    if side and not match[2]:
        bound = math.nextafter(bound, math.inf if side == ">" else -math.inf)
    return bounds[0] if side == "<" else bound, bounds[1] if side == ">" else bound
