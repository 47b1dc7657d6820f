"""Describes a row by hashed features, so that what one prompt shows carries over to those that are like it."""

import math
import re
from itertools import chain
from pathlib import Path
from zlib import crc32

import numpy as np

from engine.core.records import as_turns
from engine.data.images import ImageSource
from engine.data.rows.messages import text_of
from engine.data.rows.shapes import Example

FEATURES = 256
# Of a long prompt, the end is read, where its question usually is.
_MOST_CHARACTERS = 2000
_WORD = re.compile(rb"\w+|[\xc0-\xff][\x80-\xbf]*|\S")
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)


def features(examples: list[Example], outcomes: list[int]) -> np.ndarray:
    """A row for each example, whose last outcome is one of its features. Every family of features weighs the same."""
    hashes, places, weights = list[list[int]](), list[int](), list[float]()
    for row, (example, outcome) in enumerate(zip(examples, outcomes, strict=True)):
        for number, family in enumerate(_families(example, outcome)):
            salt = crc32(b"%d" % number)
            hashes.append([crc32(name, salt) for name in family])
            places.append(row * FEATURES)
            weights.append(1 / math.sqrt(len(family) or 1))
    counts, hashed = list(map(len, hashes)), np.fromiter(chain(*hashes), np.int64)
    # With random signs, features that share a place cancel on average.
    values = np.repeat(weights, counts) * np.where(hashed >> 31, 1, -1)
    cells = np.repeat(places, counts) + hashed % FEATURES
    return np.bincount(cells, values, len(examples) * FEATURES).reshape(len(examples), FEATURES)


def question_of(example: Example) -> str:
    return text_of(as_turns(example.prompt)[-1]["content"] or "")


def _families(example: Example, outcome: int) -> list[list[bytes]]:
    question = question_of(example)
    prompt, answer = (
        text[-_MOST_CHARACTERS:].encode(errors="replace").lower() for text in (question, str(example.answer))
    )
    return [
        *(_words(text) for text in (prompt, answer)),
        *(_forms(text) for text in (prompt, answer)),
        *(_sizes(size) for size in (len(question), len(answer), sum(map(_file_size, example.images)))),
        [f"{example.bucket}".encode()],
        [b"%d" % outcome],
    ]


def _words(text: bytes) -> list[bytes]:
    """A character outside ASCII counts as one, since some scripts have no spaces."""
    return list(dict.fromkeys(_WORD.findall(text)))


def _forms(text: bytes) -> list[bytes]:
    """In which 12+34 and 56+78 are alike, and 123+4 is not."""
    return list(dict.fromkeys(text.translate(_DIGITS_ALIKE).split()))


def _sizes(size: int) -> list[bytes]:
    """The nearer two sizes are, the more of these they share. Four times as large, they share none."""
    step = int(2 * math.log2(size + 1))
    return [b"%d" % each for each in range(step, step + 4)]


def _file_size(image: ImageSource) -> int:
    """It grows with an image's size and detail, and takes no decoding."""
    if isinstance(image.content, Path):
        return image.content.stat().st_size
    return len(image.content) if isinstance(image.content, bytes) else 0
