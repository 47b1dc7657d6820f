"""Draws a task's training problems, its held-out problems and its worked examples. It runs in a worker."""

import math
import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from reasoning_gym.factory import DATASETS

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.progress import Meter
from engine.core.randomness import derive_seed
from engine.library.catalogue import offers
from engine.library.checks import Problem, is_right
from engine.library.generators import attempts, plain
from engine.library.levels import Options, configs, default_options, level_options

_ONE_HELD_OUT_IN = 5
_USUAL_PROBLEMS, _USUAL_HELD_OUT, _FEWEST_PROBLEMS = 8000, 400, 8
# After this many repeats in a row, a level has few problems left. After this many failures, it has none.
_MOST_REPEATS, _MOST_FAILURES = 100, 30
_CANDIDATES_FOR_A_SHOT = 4


def describe(name: str, control: Control) -> dict[str, Any]:
    offer = offers()[name]
    level, config = next(iter(configs(name, offer.levels, {}).items()))
    example = next(each for each in _distinct(name, level, config) if not is_held_out(each))
    return {
        "name": name,
        "category": DATASETS[name][0].__module__.split(".")[1],
        "description": offer.description,
        "options": plain(default_options(name)),
        "levels": [(level, plain(level_options(name, level))) for level in offer.levels],
        "question": example.question,
        "answer": example.answer,
    }


def draw(
    name: str,
    options: Options,
    levels: list[int] | None,
    problems: int | None,
    held_out: int | None,
    shots: int,
    tasks: int,
    control: Control,
) -> dict[str, list[Any]]:
    """`problems` is for each level, and `held_out` for all. Unset, they share the usual numbers among the `tasks`."""
    by_level = configs(name, levels or offers()[name].levels, options)
    usual, shares = _usual_counts(name, list(by_level), tasks), len(by_level) * tasks
    to_train_on = [problems or count for count in usual]
    if held_out is None:
        to_hold_out = [min(math.ceil(_USUAL_HELD_OUT / shares), count // (_ONE_HELD_OUT_IN - 1)) for count in usual]
    else:
        to_hold_out = [len(range(place, held_out, len(usual))) for place in range(len(usual))]
    meter, total = Meter(control, f"making the problems of {name}"), sum(to_train_on + to_hold_out)
    taken, examples = set[str](), list[Problem]()
    train, test = list[list[dict[str, Any]]](), list[list[dict[str, Any]]]()
    for place, (level, config) in enumerate(by_level.items()):
        stream = _distinct(name, level, config)
        if len(examples) < shots:
            chosen, drawn = _shots((each for each in stream if _wording(each) not in taken), shots - len(examples))
            examples, stream = examples + chosen, chain(drawn, stream)
            taken.update(map(_wording, examples))
        train.append([])
        test.append([])
        # What a level with few problems cannot hold out of a number that was asked for falls to the next.
        owed = sum(to_hold_out[: place + 1]) - sum(map(len, test)) if held_out else to_hold_out[place]
        for problem in stream:
            rows, wanted = (test[-1], owed) if is_held_out(problem) else (train[-1], to_train_on[place])
            if len(rows) < wanted and _wording(problem) not in taken:
                taken.add(_wording(problem))
                rows.append(problem._asdict() | {"level": level})
            meter.update(len(taken), total)
            if len(train[-1]) == to_train_on[place] and len(test[-1]) == owed:
                break
    if not any(train) or (held_out != 0 and not any(test)):
        raise InputError(
            f"data.options: {name} has too few problems like these both to train on and to hold out. "
            "Widen its options or data.levels, or lower data.shots."
        )
    return {"train": _interleaved(train), "test": _interleaved(test), "shots": [each._asdict() for each in examples]}


def is_held_out(problem: Problem) -> bool:
    """The question alone decides, so that no level, option or run trains on what another holds out."""
    if offers()[problem.task].is_reworded:
        return derive_seed(*sorted(re.findall(r"\d+", problem.question))) % _ONE_HELD_OUT_IN == 0
    return derive_seed(_wording(problem)) % _ONE_HELD_OUT_IN == 0


def _usual_counts(name: str, levels: list[int], tasks: int) -> list[int]:
    """As many as take a few seconds to make, however many levels and tasks share that time."""
    offer = offers()[name]
    counts = offer.problems or [_USUAL_PROBLEMS // len(offer.levels)] * len(offer.levels)
    scale = len(offer.levels) / len(levels) / tasks
    return [max(int(counts[offer.levels.index(level)] * scale), _FEWEST_PROBLEMS) for level in levels]


def _wording(problem: Problem) -> str:
    return " ".join(problem.question.split())


def _distinct(name: str, level: int, config: Any) -> Iterator[Problem]:
    """Until they run out. A problem whose own answer is not right is left out."""
    seen, repeats, failures = set[str](), 0, 0
    for made in attempts(name, level, config):
        if isinstance(made, Exception) or not is_right(made.answer, made):
            failures += 1
        elif _wording(made) in seen:
            repeats, failures = repeats + 1, 0
        else:
            seen.add(_wording(made))
            repeats = failures = 0
            yield made
        if failures == _MOST_FAILURES and not seen:
            cause = made if isinstance(made, Exception) else "its own answers are wrong"
            raise InputError(f"data.options: {name} cannot make such problems at level {level}: {cause}.")
        if repeats == _MOST_REPEATS or failures == _MOST_FAILURES:
            return


def _shots(stream: Iterator[Problem], count: int) -> tuple[list[Problem], list[Problem]]:
    """With all that were drawn to find them. Their answers differ where they can, or a small model would copy one."""
    drawn, candidates = [], []
    for problem in stream:
        drawn.append(problem)
        candidates += [] if is_held_out(problem) else [problem]
        if len(candidates) == _CANDIDATES_FOR_A_SHOT * count:
            break
    answers = [each.answer for each in candidates]
    order = sorted(range(len(candidates)), key=lambda place: answers[:place].count(answers[place]))
    return [candidates[place] for place in order[:count]], drawn


def _interleaved(by_level: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """So that a limit takes from every level."""
    return [row for rows in zip_longest(*by_level) for row in rows if row]
