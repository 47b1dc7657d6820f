"""A query as it is typed: `999 bucket:3+1 step:20-40 reward:>1 adv:<0 is:cut /^9+$/ sort:-reward`."""

import math
import re
from typing import Any

from engine.core.errors import InputError
from sessions.rollouts.search import FILTERS, WORD_FILTERS, Bounds, Query

_WORD = re.compile(r'/(?P<pattern>(?:\\.|[^/])+)/(?!\S)|(?P<key>\w[\w-]*):(?P<value>"[^"]*"|\S*)|(?P<text>"[^"]*"|\S+)')
_STATES = ("cut", "tied")
_PLACES = {"completion": "completion_only", "held-out": "held_out"}


def parse_query(typed: str) -> Query:
    fields: dict[str, Any] = {}
    words = []
    for match in _WORD.finditer(typed):
        # A word such as `Answer:` is text.
        if match["key"] and (match["value"] or match["key"] in (*FILTERS, "reward")):
            fields |= _filter(match["key"], _unquoted(match["value"]), fields)
        elif match["pattern"]:
            fields["pattern"] = match["pattern"]
        else:
            words.append(_unquoted(match[0]))
    return Query(" ".join(words), **fields)


def parse_steps(text: str) -> tuple[int | None, int | None]:
    match = re.fullmatch(r"(\d*)-(\d*)|(\d+)", text.strip())
    if not match:
        raise InputError(f"step: write 12, 10-20, 10- or -20, not '{text}'.")
    first, last = (match[3] or match[side] for side in (1, 2))
    return int(first) if first else None, int(last) if last else None


def parse_group_id(text: str) -> tuple[int, int]:
    """A rollout's `id` begins with its group's."""
    match = re.fullmatch(r"h?(\d+)-(\d+)(-\d+)?", text.strip())
    if not match:
        raise InputError(f"same: give a step and a group, as in 12-0, not '{text}'.")
    return int(match[1]), int(match[2])


def parse_rollout_id(text: str) -> tuple[bool, int, int, int]:
    """Whether it is held out, and its step, group and place."""
    if not (match := re.fullmatch(r"(h?)(\d+)-(\d+)-(\d+)", text.strip())):
        raise InputError(f"'{text}' is not a completion's id. `tiller rollouts` shows them, as in 12-0-3.")
    return bool(match[1]), int(match[2]), int(match[3]), int(match[4])


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _filter(key: str, value: str, so_far: dict[str, Any]) -> dict[str, Any]:
    if key in ("is", "not"):
        if value not in _STATES:
            raise InputError(f"{key}: write {' or '.join(f'{key}:{state}' for state in _STATES)}.")
        return {value: key == "is"}
    if key == "in":
        if value not in _PLACES:
            raise InputError(f"in: write {' or '.join(f'in:{place}' for place in _PLACES)}.")
        return {_PLACES[value]: True}
    if key == "step":
        return {"steps": parse_steps(value)}
    if key == "same":
        return {"same_prompt": parse_group_id(value)} | ({"held_out": True} if value.startswith("h") else {})
    if key in FILTERS:
        return {key: value.replace("adv", "advantage") if key == "sort" and value.endswith("adv") else value}
    if key in WORD_FILTERS and value[:1].isidentifier():
        return {WORD_FILTERS[key]: value}
    if key == "reward":
        return {"rewards": _narrowed(key, so_far.get("rewards", (None, None)), value)}
    figures, name = so_far.get("figures", {}), "advantage" if key == "adv" else key
    return {"figures": figures | {name: _narrowed(key, figures.get(name, (None, None)), value)}}


def _narrowed(key: str, bounds: Bounds, text: str) -> Bounds:
    match = re.fullmatch(r"([<>]?)(=?)([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)", text)
    if not match:
        raise InputError(
            f"{key}: write >0.5, <=0 or 1, not '{text}'. The other filters are {', '.join(FILTERS)}. "
            'To search for the text itself, put it in "quotes".'
        )
    side, bound = match[1], float(match[3])
    if side and not match[2]:
        bound = math.nextafter(bound, math.inf if side == ">" else -math.inf)
    return bounds[0] if side == "<" else bound, bounds[1] if side == ">" else bound
