"""Says whether an answer is right. It is all or nothing, and no answer is ever run as code.

reasoning-gym's own scorers give credit to junk and to substrings, and some pass the answer to `eval` or to sympy. So
one is used only where a task has many right answers, and its scorer has been read and does none of that.
"""

import ast
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from typing import Any, NamedTuple

from engine.core.control import Control
from engine.library.formulas import are_close, parse, slope_of, value_of

_DIGITS = r"(?:\d+(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(rf"[-+]?(?:\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?|{_DIGITS}(?:e[-+]?\d{{1,3}})?)", re.IGNORECASE)
_TOKEN = re.compile(rf"(?P<number>-?{_DIGITS}(?!\w))|\w+|\n|[^\s'\"°]")
_LETTER = re.compile(r"[^\W\d]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_SIGNS: dict[type[ast.AST], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
# Formulas are compared at these. None is a root or a pole of one with small whole coefficients.
_POINTS = (0.1372, 0.6491, 1.3183)
# Their answers are text that is copied or computed from the question's. Unchecked, its case drifts in training.
_CASE_COUNTS = {
    *("ab", "bf", "caesar_cipher", "emoji_mystery"),
    *("string_insertion", "string_manipulation", "word_sequence_reversal"),
}


class Problem(NamedTuple):
    task: str
    question: str
    answer: str
    metadata: dict[str, Any]


Check = Callable[[str, Problem], bool]


def score(cases: list[tuple[str, list[dict[str, Any]]]], control: Control) -> list[float | None]:
    """Of each answer, by the best of the problems that it may answer. It runs in a worker."""
    return [
        max((float(is_right(answer, Problem(**each))) for each in problems), default=None) for answer, problems in cases
    ]


def is_right(answer: str, problem: Problem) -> bool:
    answer = answer.strip().replace("−", "-")
    if not answer or len(answer) > 1000 + 10 * len(problem.answer):
        return False
    try:
        return CHECKS.get(problem.task, _same)(answer.removesuffix("."), problem)
    except (ImportError, OSError):
        raise
    except Exception:
        return False  # It could not be read as an answer of this kind.


def _same(answer: str, problem: Problem, tolerance: str = "0") -> bool:
    """But for spacing, quotes, the spelling of numbers and, in most tasks, case."""
    if problem.task in _CASE_COUNTS and _LETTER.findall(answer) != _LETTER.findall(problem.answer):
        return False
    expected = problem.answer.strip().replace("−", "-").removesuffix(".")
    if _NUMBER.fullmatch(expected):
        return abs(_number(answer) - _number(expected)) <= Decimal(tolerance)
    given, wanted = _tokens(answer if "\n" in expected else answer.replace("\n", " ")), _tokens(expected)
    return len(given) == len(wanted) and all(
        abs(own - other) <= Decimal(tolerance)
        if isinstance(own, Decimal) and isinstance(other, Decimal)
        else own == other
        for own, other in zip(given, wanted, strict=True)
    )


def _tokens(text: str) -> list[str | Decimal]:
    lines = "\n".join(line for line in text.casefold().splitlines() if line.strip())
    return [Decimal(each[0]) if each["number"] else each[0] for each in _TOKEN.finditer(lines)]


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text := text.strip().removesuffix("°")):
        raise ValueError("this is not a number")
    return Decimal(text.replace(",", ""))


def _same_as(reading: Callable[[str], Any]) -> Check:
    return lambda answer, problem: bool(reading(answer) == reading(problem.answer.removesuffix(".")))


def _to_figures(answer: str, problem: Problem, figures: int) -> bool:
    """Right to that many significant figures, as a decimal or as a fraction."""
    top, _, bottom = answer.partition("/")
    given, expected = _number(top) / _number(bottom or "1"), _number(problem.answer)
    return abs(given - expected) <= Decimal(5).scaleb(expected.adjusted() - figures) * bool(expected)


def _complex(text: str) -> complex:
    return complex("".join(text.split()).replace("i", "j"))


def _factors(text: str) -> list[int]:
    return sorted(map(int, re.split(r"[×x*·]", text)))


def _fraction(text: str) -> list[int]:
    """As it is written, since it must be in its lowest terms."""
    top, _, bottom = _LATEX_FRACTION.sub(r"\1/\2", text).strip("$ ").partition("/")
    return [int(top), int(bottom or 1)]


def _rows_of_digits(text: str) -> list[list[str]]:
    """The signs between a futoshiki's cells may be left out."""
    return [row for line in re.sub("[<>∧∨]", " ", text).splitlines() if (row := line.split())]


def _roles(text: str) -> list[list[str]]:
    """Of `Ava is a knight, and Leo is a knave`, in any order."""
    clauses = (clause.split() for clause in re.split(r"[,.\n]|\band\b", text.lower()))
    return sorted([word for word in words if word not in ("a", "an")] for words in clauses if words)


def _roots(answer: str, problem: Problem) -> bool:
    given, wanted = (sorted(map(_number, text.split(","))) for text in (answer, problem.answer))
    return all(abs(own - other) <= Decimal("0.0001") for own, other in zip(given, wanted, strict=True))


def _reaches_target(answer: str, problem: Problem) -> bool:
    """With each of the numbers once, and the four operations alone."""
    metadata = problem.metadata
    answer = re.sub(rf"=\s*{metadata['target']}\Z", "", answer)
    formula = parse(answer.replace("×", "*").replace("÷", "/"))
    nodes, allowed = list(ast.walk(formula)), metadata.get("operators", _SIGNS.values())
    if any(isinstance(node, ast.Name) for node in nodes):
        return False
    if any(_SIGNS.get(type(node.op)) not in allowed for node in nodes if isinstance(node, ast.BinOp)):
        return False
    used = sorted(map(int, re.findall(r"\d+", answer)))
    is_whole = all(type(node.value) is int for node in nodes if isinstance(node, ast.Constant))
    return is_whole and used == sorted(metadata["numbers"]) and are_close(value_of(formula, {}), metadata["target"])


def _is_antiderivative(answer: str, problem: Problem) -> bool:
    formula, variable = parse(answer), problem.metadata["variable"]
    integrand = parse(problem.metadata["integrand"])
    return all(are_close(slope_of(formula, variable, at), value_of(integrand, {variable: at})) for at in _POINTS)


def _is_expansion(answer: str, problem: Problem) -> bool:
    """The product that was asked about has the same values, but a sum inside a product."""
    formula, expected = parse(answer), parse(problem.answer)
    for node in ast.walk(formula):
        if isinstance(node, ast.BinOp) and not _is_sum(node) and any(map(_is_sum, ast.walk(node))):
            return False
    variables = problem.metadata["variables"]
    points = [{name: at * 1.0713**place for place, name in enumerate(variables)} for at in _POINTS]
    return all(are_close(value_of(formula, point), value_of(expected, point)) for point in points)


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def _places_queens(answer: str, problem: Problem) -> bool:
    return any(_same(answer, problem._replace(answer=board)) for board in problem.metadata["valid_answers"])


def _fills_survo(answer: str, problem: Problem) -> bool:
    """The last row and column hold sums, and 0 marks an empty cell."""
    grid = [list(map(int, line.split())) for line in answer.splitlines() if line.strip()]
    cells = [pair for rows in zip(problem.metadata["puzzle"], grid, strict=True) for pair in zip(*rows, strict=True)]
    placed = sorted(given for asked, given in cells if not asked)
    adds_up = all(sum(line[:-1]) == line[-1] for line in [*grid, *zip(*grid, strict=True)])
    keeps_the_rest = all(asked in (0, given) for asked, given in cells)
    return adds_up and keeps_the_rest and placed == sorted(problem.metadata["candidate_numbers"])


def _solves_cube(answer: str, problem: Problem) -> bool:
    """Its own scorer skips the moves of inner layers, and repeats a move as often as it is told to."""
    from magiccube import Cube

    cube = Cube(problem.metadata["cube_size"])
    cube.rotate(" ".join([problem.metadata["scramble_moves"], *answer.split()]))
    return bool(cube.is_done())


def _by_its_scorer(answer: str, problem: Problem, form: str = ".*") -> bool:
    """`form` keeps out what the scorer would pass over in silence, or take long over."""
    if not re.fullmatch(form, answer, re.DOTALL):
        return False
    entry = {"question": problem.question, "answer": problem.answer, "metadata": dict(problem.metadata)}
    return bool(_scorer(problem.task)(answer, entry) == 1)


@cache
def _scorer(task: str) -> Any:
    from reasoning_gym import create_dataset

    # It knows only the words of the lengths that it was made for.
    options = {"min_word_length": 3, "max_word_length": 5} if task == "word_ladder" else {}
    return create_dataset(task, seed=0, size=1, **options).score_answer


# Any other task has one right answer.
CHECKS: dict[str, Check] = {
    **dict.fromkeys(("countdown", "puzzle24"), _reaches_target),
    **dict.fromkeys(("simple_integration", "intermediate_integration"), _is_antiderivative),
    **dict.fromkeys(("cryptarithm", "graph_color", "group_anagrams", "jugs"), _by_its_scorer),
    **dict.fromkeys(("palindrome_generation", "palindrome_partitioning"), _by_its_scorer),
    **dict.fromkeys(("shortest_path", "tower_of_hanoi", "word_ladder"), _by_its_scorer),
    "kakurasu": partial(_by_its_scorer, form=r"[01\s]+"),
    "quantum_lock": partial(_by_its_scorer, form=r"[ABC→>,\s-]+"),
    "sokoban": partial(_by_its_scorer, form=r"[UDLR\s]+"),
    "advanced_geometry": partial(_same, tolerance="0.005"),
    "pool_matrix": partial(_same, tolerance="0.01"),
    "coin_flip": partial(_to_figures, figures=3),
    "power_function": partial(_to_figures, figures=3),
    "base_conversion": _same_as(lambda text: text.lower().lstrip("0")),  # There, 1e3 is not 1000.
    "knights_knaves": _same_as(_roles),
    "complex_arithmetic": _same_as(_complex),
    "fraction_simplification": _same_as(_fraction),
    "futoshiki": _same_as(_rows_of_digits),
    "prime_factorization": _same_as(_factors),
    "time_intervals": _same_as(lambda text: _tokens(text.removesuffix(" days"))),
    "word_sorting": _same_as(lambda text: [word.strip() for word in text.split(",")]),  # It sorts by case.
    "n_queens": _places_queens,
    "polynomial_equations": _roots,
    "polynomial_multiplication": _is_expansion,
    "rubiks_cube": _solves_cube,
    "survo": _fills_survo,
}
