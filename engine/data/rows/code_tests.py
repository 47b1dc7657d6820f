"""Finds the tests in a row of a coding task, in the layouts that data sets use. Problems are raised as ValueError."""

import json
from dataclasses import dataclass
from textwrap import dedent
from typing import Any

from engine.data.column_names import cell, dotted_names, plain
from engine.data.formats.text_formats import Row
from engine.data.rows.cells import as_list, parsed

# Likeliest first.
_TESTS = (
    *("test_list", "test", "tests", "unit_tests", "test_cases", "testcases", "test_code", "input_output"),
    *("verification_info.test_cases", "private_tests", "public_tests", "inputs"),
)
_SETUP = ("test_imports", "test_setup_code")
_ENTRY_POINTS = ("entry_point", "fn_name", "func_name", "function_name")
_INPUTS, _OUTPUTS = ("inputs", "input", "stdin", "args"), ("outputs", "output", "stdout", "expected_output", "expected")
_SOLUTIONS = ("canonical_solution", "code", "solution")
TEST_COLUMNS = (*_TESTS, *_SETUP, *_ENTRY_POINTS, "outputs", "verification_info", "challenge_test_list")


@dataclass(frozen=True)
class Tests:
    """Either `code` that asserts, or `pairs` of an input and its output. Pairs test a function if one is named."""

    column: str
    code: str = ""
    pairs: tuple[tuple[Any, Any], ...] = ()
    entry_point: str = ""


def read_tests(row: Row, column: str | None = None) -> Tests:
    """From `column`, or else from the first of the usual ones that holds any."""
    cells = {plain(name): parsed(cell(row, name)) for name in [*row, *dotted_names(row)]}
    entry_point = _text(cells, _ENTRY_POINTS)
    for name in [plain(column)] if column else _TESTS:
        value = cells if name == "inputs" else cells.get(name)
        if pairs := _pairs(value):
            own = _text(value, _ENTRY_POINTS) if isinstance(value, dict) else ""
            return Tests(name, pairs=pairs, entry_point=own or entry_point)
        if "assert" in (code := _code(value)):
            setup = [_code(cells.get(each)) for each in _SETUP]
            return Tests(name, code="\n".join([*setup, code]), entry_point=entry_point)
    where = f"in its column '{column}'" if column else f"among its columns ({', '.join(row)})"
    raise ValueError(
        f"there are no tests {where}. Give assert statements in test_list, HumanEval's test and entry_point, "
        "or lists of inputs and outputs"
    )


def has_tests(row: Row) -> bool:
    try:
        read_tests(row)
    except ValueError:
        return False
    return True


def is_of_tests(column: str) -> bool:
    """Whether a column of that name holds a task's tests or its solution."""
    return plain(column) in (*TEST_COLUMNS, *_SOLUTIONS)


def solution_of(row: Row) -> str:
    """The reference code, if the row has any."""
    cells = {plain(name): value for name, value in row.items()}
    return next((cells[name] for name in _SOLUTIONS if isinstance(cells.get(name), str)), "")


def _text(cells: Row, names: tuple[str, ...]) -> str:
    return next((cells[name].strip() for name in names if isinstance(cells.get(name), str)), "")


def _code(value: Any) -> str:
    parts = as_list(value)
    return "\n".join(dedent(each.replace("\r\n", "\n")) for each in parts if isinstance(each, str))


def _pairs(value: Any) -> tuple[tuple[Any, Any], ...]:
    if isinstance(value, dict):
        inputs, outputs = _sides(value) or (None, None)
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            return ()
        if len(inputs) != len(outputs):
            raise ValueError(f"its tests have {len(inputs)} inputs, but {len(outputs)} outputs")
        value = list(map(list, zip(inputs, outputs, strict=True)))
    if not isinstance(value, list):
        return ()
    pairs = [_sides(each) if isinstance(each, dict) else each for each in value]
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return ()
    # As Python's text, a CSV cell may hold tuples, which the same row as JSON would not.
    return tuple(map(tuple, json.loads(json.dumps(pairs, default=str))))


def _sides(table: Row) -> tuple[Any, Any] | None:
    keys = [next((name for name in names if name in table), None) for names in (_INPUTS, _OUTPUTS)]
    return (table[keys[0]], table[keys[1]]) if keys[0] and keys[1] else None
