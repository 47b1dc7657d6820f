"""Decodes the turns of episodes. A row's cache is set aside when its turn ends, and joins a later batch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import mlx.core as mx

from engine.methods.base import Sampling
from engine.models.passes.array_trees import floats_in
from engine.models.passes.decoding import Decoder, Parked, Prefixes, ResumedAlone
from engine.models.policy import Policy
from engine.sampling.decoding import RESERVED_TOKENS, Sample, decode_batch
from engine.sampling.waves import plan_decoding, waves
from engine.tokens.prompt import Prompt


@dataclass
class Turn(Sample):
    """Before a later turn the model reads `unread`. `memory` holds all before that, and once it has stopped, itself."""

    unread: list[int] = field(default_factory=list)
    memory: Parked | Decoder | None = None


class Partner(Protocol):
    """The other side of the episodes."""

    def between_prompts(self) -> None: ...

    def between_tokens(self) -> None:
        """The time to answer the turns that have ended."""

    def next_turns(self) -> list[Turn]:
        """It waits for some, and gives none when every episode that has begun is over."""


def decode_turns(
    policy: Policy, prompts: list[Prompt], first_turns: list[Turn], sampling: Sampling, partner: Partner
) -> Prefixes:
    """As `decode` does, and then every turn that follows."""
    backend, waiting, prefixes = policy.backend, iter(first_turns), Prefixes()
    room, is_batched = min(sampling.max_length, RESERVED_TOKENS), backend.why_turns_run_alone is None
    partner.between_prompts()
    sharing, most_rows = plan_decoding(
        policy, prompts, len(first_turns) // len(prompts) if is_batched else 1, sampling.max_length
    )

    def write(decoder: Decoder, turns: list[Turn]) -> None:
        def park(turn: Sample, row: int) -> None:
            assert isinstance(turn, Turn)
            turn.memory = decoder.park(row) if is_batched else decoder
            # Until it is evaluated, the row would keep the whole batch's cache from being written in place.
            mx.async_eval(floats_in(turn.memory.cache))

        decode_batch(policy, decoder, list(turns), sampling, partner.between_tokens, park)

    def first_decoders(together: list[Prompt], copies: int) -> Iterator[Decoder]:
        batches = [(together, copies)] if is_batched else [([each], 1) for each in together for _ in range(copies)]
        for batch in batches:
            yield from backend.decoders(*batch, room, partner.between_prompts, sharing)

    for together, copies in waves(prompts, len(first_turns) // len(prompts), most_rows):
        partner.between_prompts()
        for decoder in first_decoders(together, copies):
            prefixes = decoder.prefixes
            write(decoder, list(islice(waiting, decoder.rows)))
        del decoder
        while turns := partner.next_turns():
            for batch in [turns] if is_batched else [[turn] for turn in turns]:
                write(_resumed(policy, batch, room), batch)
    return prefixes


def _resumed(policy: Policy, turns: list[Turn], room: int) -> Decoder:
    memories, unread = [turn.memory for turn in turns], [turn.unread for turn in turns]
    for turn in turns:
        turn.memory = None
    if isinstance(memories[0], Decoder):
        return ResumedAlone(memories[0], unread[0])
    return policy.backend.resumed(policy.network, [each for each in memories if isinstance(each, Parked)], unread, room)
