"""What a search needs of a stored group. Leaving the rest unparsed reads a log several times as fast."""

from typing import Any

import msgspec

from sessions.formatting.transcripts import texts_of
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
    turns: list[dict[str, Any]] = []
    mask: list[int] = []
    episode: dict[str, Any] = {}

    @property
    def length(self) -> int:
        return sum(self.mask) if self.mask else len(self.token_ids)

    @property
    def texts(self) -> list[str]:
        """The completion, or each turn and call of an episode."""
        return texts_of(self.turns) if self.turns else [self.completion]

    @property
    def errors(self) -> list[dict[str, Any]]:
        return list(self.episode.get("errors", ()))


class GroupOutline(msgspec.Struct, gc=False):
    step: int
    prompt: Any
    answer: Any
    bucket: str | None
    rollouts: list[RolloutOutline]
    images: list[str] = []
    environment: dict[str, Any] = {}


_decode = msgspec.json.Decoder(GroupOutline).decode


def outline_of(line: bytes, log: Log) -> GroupOutline:
    try:
        return _decode(line)
    except msgspec.DecodeError:  # The log's own parser takes NaN and lone surrogates, and names a damaged line.
        return msgspec.convert(log.parse(line), GroupOutline)
