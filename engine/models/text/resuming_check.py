"""Tries taking rows out of a decoding batch and joining them again, as the turns of episodes are."""

from collections.abc import Callable

import mlx.core as mx
from mlx import nn

from engine.models.passes.decoding import Decoder, Parked
from engine.models.passes.logprobs import token_logprobs
from engine.models.text.sharing_check import why_passes_disagree

Resume = Callable[[nn.Module, list[Parked], list[list[int]], int], Decoder]
# For each of a trial's four rows: how many tokens it has written when it is parked, and read when it writes again.
_SPANS = ((1, 4), (2, 3), (1, 3), (2, 4))
# Those that go on after that, which leaves the two prompts with unequal numbers.
_KEPT = [0, 1, 3]
NewDecoder = Callable[[nn.Module], Decoder]


def why_turns_cannot_be_batched(
    network: nn.Module, tokens: list[int], standard: NewDecoder, tried: NewDecoder, resume: Resume
) -> str | None:
    """The `standard` decoder reads a token at a time."""
    rows = [(tokens * 9)[start : start + 6] for start in range(len(_SPANS))]
    columns_TB = mx.array(rows).T

    def difference(network: nn.Module) -> float:
        plain = standard(network)
        wanted_TBV = mx.stack([plain.first_logits(), *map(plain.next_logits, columns_TB[:-1])])
        decoder, parked = tried(network), dict[int, Parked]()
        decoder.first_logits()
        for read, tokens_B in enumerate(columns_TB[:2], 1):
            decoder.next_logits(tokens_B)
            parked |= {row: decoder.park(row) for row, (start, _) in enumerate(_SPANS) if start == read}
        unread = [row[start:end] for row, (start, end) in zip(rows, _SPANS, strict=True)]
        again = resume(network, [parked[row] for row in range(len(rows))], unread, 4)
        first_BV = again.first_logits()
        again.keep(mx.array(_KEPT))
        got_NV = mx.concatenate([first_BV, again.next_logits(mx.array([rows[row][_SPANS[row][1]] for row in _KEPT]))])
        again.park(1)
        places = [(end, row) for row, (_, end) in enumerate(_SPANS)] + [(_SPANS[row][1] + 1, row) for row in _KEPT]
        wanted_NV, next_N = (mx.stack([each[place] for place in places]) for each in (wanted_TBV, columns_TB))
        return float(mx.abs(token_logprobs(got_NV, next_N, 1.0) - token_logprobs(wanted_NV, next_N, 1.0)).mean())

    return why_passes_disagree(network, difference)
