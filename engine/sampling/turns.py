"""Decodes the turns of episodes. A row's cache is set aside when its turn ends, and joins a later batch."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import mlx.core as mx

from engine.methods.base import Sampling
from engine.models.passes.array_trees import floats_in
from engine.models.passes.decoding import Decoder, Prefixes, RowCache
from engine.models.policy import Policy
from engine.sampling.decoding import Sample, decode_batch, waves
from engine.tokens.prompt import Prompt


@dataclass
class Turn(Sample):
    """Before a later turn the model reads `unread`. `memory` holds all before that, and once it has stopped, itself."""

    unread: list[int] = field(default_factory=list)
    memory: RowCache | Decoder | None = None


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
    waiting, prefixes = iter(first_turns), Prefixes()
    copies, is_batched = len(first_turns) // len(prompts), policy.refills
    partner.between_prompts()
    decoders, most_rows = policy.plan_decoding(prompts, copies if is_batched else 1, sampling.max_length)

    def write(decoder: Decoder, turns: list[Turn]) -> None:
        def set_aside(turn: Sample, row: int) -> None:
            assert isinstance(turn, Turn)
            turn.memory = decoder.extract(row) if is_batched else decoder
            # Until it is evaluated, the row would keep the whole batch's cache from being written in place.
            mx.async_eval(floats_in(turn.memory.cache))

        decode_batch(policy, decoder, list(turns), sampling, partner.between_tokens, set_aside)

    for wave in waves(prompts, copies, most_rows):
        partner.between_prompts()
        for together in [wave] if is_batched else waves(*wave, most_rows=1):
            for decoder in decoders(*together, partner.between_prompts):
                prefixes = decoder.prefixes
                write(decoder, list(islice(waiting, len(decoder))))
        del decoder
        while turns := partner.next_turns():
            for batch in [turns] if is_batched else [[turn] for turn in turns]:
                write(_resumed(policy, batch, sampling.max_length), batch)
    return prefixes


def _resumed(policy: Policy, turns: list[Turn], limit: int) -> Decoder:
    memories, unread = [turn.memory for turn in turns], [turn.unread for turn in turns]
    for turn in turns:
        turn.memory = None
    if isinstance(memories[0], Decoder):
        memories[0].read_alone(unread[0])
        return memories[0]
    return policy.resumed([each for each in memories if isinstance(each, RowCache)], unread, limit)
