"""Finds what a run's completions have come to say more often, with no hint of what to look for."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import regex

from engine.core.control import Control
from sessions.compare.comparison import equal_stretches
from sessions.rollouts.outlines import outline_of
from sessions.store.session import Session

# Digits and Chinese characters stand alone, so that a phrase may be part of a number or of a sentence.
_PIECE = regex.compile(r"\d|\p{Han}|[^\W\d\p{Han}]+|\S")
_LETTER = regex.compile(r"[^\W\d\p{Han}]")
_MOST_PIECES, _MOST_CHARACTERS = 4, 2000
_STRETCHES, _STEPS_PER_STRETCH, _COMPLETIONS_PER_STRETCH = 6, 20, 1000
_LEAST_GROWTH, _STANDARD_ERRORS = 0.05, 4.0
_CANDIDATES, _MOST_PHRASES, _MOST_OVERLAP = 300, 8, 0.75
# Behaviours that no one phrase stands for.
SHAPES = {
    **{rf"\d{{{digits},}}": f"a number of {digits} or more digits" for digits in (3, 4, 6, 10)},
    r"(?s)(.{4,40}?)\1\1": "the same text three times in a row",
    r"\A\s*\Z": "nothing at all",
    r"\A[^\n]{1,20}\Z": "one line of up to 20 characters",
    r"(?s)\A.{200}": "200 characters or more",
    r"(?s)\A.{1000}": "1,000 characters or more",
}


@dataclass(frozen=True)
class Phrase:
    """With its share of the completions at the start, and in the stretch of the run where it was commonest."""

    text: str
    pattern: str
    before: float
    after: float

    @property
    def is_shape(self) -> bool:
        return self.pattern in SHAPES


def grown_phrases(session: Session, control: Control) -> list[Phrase]:
    """By growth. Of several that pick out much the same completions, only the first is given."""
    samples = [sample for sample in _samples(session, control) if sample]
    if len(samples) < 2:
        return []
    counts = [Counter(feature for features in sample for feature in features) for sample in samples]
    grown = []
    for feature in set().union(*counts[1:]):
        shares = [count[feature] / len(sample) for count, sample in zip(counts, samples, strict=True)]
        growth = (peak := max(shares[1:])) - shares[0]
        mean, stretch = (peak + shares[0]) / 2, shares.index(peak, 1)
        chance = math.sqrt(mean * (1 - mean) * (1 / len(samples[0]) + 1 / len(samples[stretch])))
        if growth > max(_LEAST_GROWTH, _STANDARD_ERRORS * chance):
            grown.append((-round(growth, 2), feature[0], -len(feature[1]), feature, shares[0], peak))
    phrases: list[Phrase] = []
    taken: list[tuple[set[tuple[int, int]], set[str]]] = []
    for *_, feature, before, after in sorted(grown)[:_CANDIDATES]:
        is_shape, text = feature
        places = ((at, index, each) for at, sample in enumerate(samples) for index, each in enumerate(sample))
        holders = {(at, index) for at, index, each in places if feature in each}
        pieces = set() if is_shape else set(_PIECE.findall(text))
        # One that shares a word with an earlier one, and is seldom found without it, is part of the same behaviour.
        if all(
            len(holders & others) < _MOST_OVERLAP * len(holders if pieces & their_pieces else holders | others)
            for others, their_pieces in taken
        ):
            label, pattern = (SHAPES[text], text) if is_shape else (text, _pattern(text))
            phrases.append(Phrase(label, pattern, before, after))
            taken.append((holders, pieces))
    return phrases[:_MOST_PHRASES]


def _samples(session: Session, control: Control) -> list[list[set[tuple[bool, str]]]]:
    """For each stretch of the run, the features of some of its completions."""
    steps, samples = range(1, session.steps_done + 1), []
    for stretch in equal_stretches(len(steps), _STRETCHES):
        chosen = [steps[stretch][part.start] for part in equal_stretches(len(steps[stretch]), _STEPS_PER_STRETCH)]
        texts: list[list[str]] = []
        for step in chosen:
            lines = session.rollouts.lines_between(step, step, poll=control.poll)
            written = (each.texts for line, _ in lines for each in outline_of(line, session.rollouts).rollouts)
            texts += islice(written, _COMPLETIONS_PER_STRETCH // len(chosen))
        samples.append([set().union(*map(_features, turns)) for turns in texts])
    return samples


def _features(text: str) -> set[tuple[bool, str]]:
    """Each with whether it is a shape. Of a long text, the two ends are read."""
    half = _MOST_CHARACTERS // 2
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n{text[-half:]}"
    spans = [piece.span() for piece in _PIECE.finditer(text)]
    phrases = {
        (False, text[start:end]) for at, (start, _) in enumerate(spans) for _, end in spans[at : at + _MOST_PIECES]
    }
    return phrases | {(True, pattern) for pattern in SHAPES if regex.search(pattern, text)}


def _pattern(text: str) -> str:
    """A word matches only whole."""
    before = f"(?<!{_LETTER.pattern})" if _LETTER.match(text[0]) else ""
    after = f"(?!{_LETTER.pattern})" if _LETTER.match(text[-1]) else ""
    return before + regex.escape(text, literal_spaces=True).replace("\\\n", r"\n") + after
