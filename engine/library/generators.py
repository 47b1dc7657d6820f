"""Makes single problems. Where reasoning-gym's generator is too slow or gives no answer, this makes up for it."""

import json
import math
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from itertools import count
from typing import Any

import numpy as np
import sympy
from reasoning_gym.arc import arc_1d
from reasoning_gym.arithmetic import basic_arithmetic
from reasoning_gym.factory import DATASETS
from reasoning_gym.games import countdown, puzzle24

from engine.core.errors import InputError, explain
from engine.core.randomness import derive_seed
from engine.host.patching import wrapped
from engine.library.checks import CHECKS, Problem
from engine.library.formulas import parse, value_of

# Some generators prepare all their problems at once, so that a problem depends on how many are asked for.
_AT_A_TIME = 2000
_MOST_TRIES, _LONGEST_DETAIL = 100_000, 500
_BOOKKEEPING = ("source_index", "source_idx", "difficulty")


def attempts(name: str, level: int, config: Any) -> Iterator[Problem | Exception]:
    """Without end, and the same whatever the process has done before. Many generators fail now and then."""
    kind = _MENDED.get(name) or DATASETS[name][0]
    for start in count(0, _AT_A_TIME):
        seed = (derive_seed(name, level) + start) % 2**31
        _seed_shared_generators(seed)
        try:
            dataset = kind(replace(config, seed=seed, size=_AT_A_TIME))
        except Exception as error:
            raise InputError(f"data.options: {name} cannot start with these: {explain(error)}.") from error
        for index in range(_AT_A_TIME):
            _seed_shared_generators(seed + index)
            try:
                with localcontext():  # One generator lowers the precision of decimals for the whole process.
                    entry = dataset[index]
                yield _as_problem(name, entry)
            except Exception as error:
                yield error


def plain(value: Any) -> Any:
    """As JSON holds it."""

    def convert(other: Any) -> Any:
        if isinstance(other, np.generic | np.ndarray):
            return other.tolist()
        return sorted(other, key=str) if isinstance(other, set) else str(other)

    return json.loads(json.dumps(value, default=convert, skipkeys=True))


def _seed_shared_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def _as_problem(name: str, entry: dict[str, Any]) -> Problem:
    metadata = plain({key: value for key, value in entry["metadata"].items() if key not in _BOOKKEEPING})
    if name not in CHECKS:  # It goes into the log with every group.
        metadata = {key: value for key, value in metadata.items() if len(repr(value)) <= _LONGEST_DETAIL}
    question, answer = entry["question"].strip("\n"), entry["answer"]
    match name:
        case "aiw":  # One of its templates asks about somebody whom it has not mentioned.
            question = re.sub(r"(?<=does )\w+(?='s brother)", question.split()[0], question)
        case "decimal_arithmetic":  # Its own answer was rounded after every step.
            exact = value_of(parse(question.rpartition("\n")[2].removesuffix("= ?")), {})
            figures = int(re.findall(r"(\d+) significant", question)[0])
            rounded = Context(figures, ROUND_HALF_UP).normalize(Decimal(f"{Decimal(str(exact)):.50f}"))
            answer = f"{rounded:f}"
        case "graph_color":
            answer = json.dumps(metadata["possible_answer"])
        case "rubiks_cube":
            moves = reversed(metadata["scramble_moves"].split())
            answer = " ".join(move[:-1] if move.endswith("'") else f"{move}'" for move in moves)
        case "power_function":  # In the form that the question asks for.
            answer = f"{float(answer):.2e}"
    return Problem(name, question, str(answer).strip(), metadata | {"source_dataset": name})


def _expression(rng: random.Random, config: Any, size: int, targets: range) -> tuple[str, list[int], int]:
    """With its numbers and its value. Each operator applies to all that is before it, and divisions are exact."""
    for _ in range(_MOST_TRIES):
        numbers = [rng.randint(config.min_value, config.max_value) for _ in range(size)]
        text, value, is_sum = str(numbers[0]), numbers[0], False
        for number in numbers[1:]:
            # A product far past the target would seldom come back to it.
            unfit = "/" * bool(value % number) + "*" * (abs(value * number) > 10 * targets.stop)
            if not (possible := [each for each in config.operators if each not in unfit]):
                break
            operator = rng.choice(possible)
            value = {"+": value + number, "-": value - number, "*": value * number, "/": value // number}[operator]
            text = f"({text})" if is_sum and operator in "*/" else text
            text, is_sum = f"{text} {operator} {number}", operator in "+-"
        else:
            if value in targets:
                return text, numbers, value
    raise ValueError("no expression of such numbers reaches the target")


class _Countdown(countdown.CountdownDataset):  # type: ignore[misc]
    def _generate_expression(self, rng: random.Random) -> tuple[str, list[int], int]:
        config = self.config
        size = rng.randint(config.min_numbers, config.max_numbers)
        return _expression(rng, config, size, range(config.min_target, config.max_target + 1))


class _Puzzle24(puzzle24.Puzzle24Dataset):  # type: ignore[misc]
    def __getitem__(self, index: int) -> dict[str, Any]:
        rng, operators = random.Random(self.seed + index), self.config.operators
        answer, numbers, target = _expression(rng, self.config, 4, range(24, 25))
        rng.shuffle(numbers)
        question = puzzle24.QUESTION_TEMPLATE.format(
            numbers=", ".join(map(str, numbers)), operators=", ".join(operators)
        )
        metadata = {"numbers": numbers, "target": target, "operators": operators}
        return {"question": question, "answer": answer, "metadata": metadata}


class _Arc1D(arc_1d.Arc1DDataset):  # type: ignore[misc]
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # In a long row it may look for ever for a tenth colour among nine.
        self.task_names.remove("recolor_blocks_from_palette")


class _BasicArithmetic(basic_arithmetic.BasicArithmeticDataset):  # type: ignore[misc]
    def __getitem__(self, index: int) -> Any:
        """Its own search for divisors tries every number up to the root, which can take minutes."""
        with wrapped(basic_arithmetic, "find_common_divisors", lambda _, a, b: sympy.divisors(math.gcd(a, b))):
            return super().__getitem__(index)


# The first two search with sympy in reasoning-gym, which takes up to a second a problem.
_MENDED: dict[str, Any] = {
    "countdown": _Countdown,
    "puzzle24": _Puzzle24,
    "arc_1d": _Arc1D,
    "basic_arithmetic": _BasicArithmetic,
}
