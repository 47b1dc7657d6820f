"""What a search needs of a stored group. Leaving the rest unparsed reads a log several times as fast."""

from typing import Any

import msgspec

from sessions.store.logs import Log


class RolloutOutline(msgspec.Struct, gc=False):
    completion: str
    token_ids: list[int]
    finish: str | None
    reward: float | None = None
    advantage: float | None = None
    rewards: dict[str, float | None] = {}
    logged: dict[str, Any] = {}
    details: dict[str, Any] = {}


class GroupOutline(msgspec.Struct, gc=False):
    step: int
    prompt: Any
    answer: Any
    bucket: str | None
    rollouts: list[RolloutOutline]
    images: list[str] = []


_decode = msgspec.json.Decoder(GroupOutline).decode


def outline_of(line: bytes, log: Log) -> GroupOutline:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # The log's own parser takes NaN and lone surrogates, and names a damaged line.
        return msgspec.convert(log.parse(line), GroupOutline)
