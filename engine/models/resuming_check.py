"""Tries taking rows out of a decoding batch and joining them again, as the turns of episodes are."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn

from engine.models.decoders import Decoder, Parked
from engine.models.logprobs import token_logprobs
from engine.models.sharing_check import why_passes_disagree

Resume = Callable[[nn.Module, list[Parked], list[list[int]], int], Decoder]
# For each of a trial's four rows: how many tokens it has written when it is parked, and read when it writes again.
_SPANS = ((1, 7), (3, 4), (2, 5), (5, 8))


def why_turns_cannot_be_batched(
    network: nn.Module, tokens: list[int], new_decoder: Callable[[nn.Module], Decoder], resume: Resume
) -> str | None:
    """The standard is the same decoder, reading a token at a time."""
    rows = [(tokens * 16)[start : start + 10] for start in range(len(_SPANS))]

    def difference(network: nn.Module) -> float:
        decoder, parked, stepwise = new_decoder(network), dict[int, Parked](), []
        stepwise.append(decoder.first_logits())
        for read, tokens_B in enumerate(mx.array(rows).T, 1):
            stepwise.append(decoder.next_logits(tokens_B))
            parked |= {row: decoder.park(row) for row, (start, _) in enumerate(_SPANS) if start == read}
        unread = [row[start:end] for row, (start, end) in zip(rows, _SPANS, strict=True)]
        again = resume(network, [parked[row] for row in range(len(rows))], unread, 4)
        next_B2 = mx.array([row[end : end + 2] for row, (_, end) in zip(rows, _SPANS, strict=True)])
        got_B2V = mx.stack([again.first_logits(), again.next_logits(next_B2[:, 0])], axis=1)
        again.park(1)
        wanted_B2V = mx.stack([mx.stack(stepwise[end : end + 2])[:, row] for row, (_, end) in enumerate(_SPANS)])
        return float(mx.abs(token_logprobs(got_B2V, next_B2, 1.0) - token_logprobs(wanted_B2V, next_B2, 1.0)).mean())

    return why_passes_disagree(network, difference)
