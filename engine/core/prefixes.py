"""What two texts, or two lists of tokens, both begin with."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
