"""Computes the value of a formula that a model wrote, without running it as code."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from mpmath import MPContext

_mp = MPContext()
_mp.dps = 100
# Each step's result stays within this many bits of 1, so that no tower of powers takes long.
_MOST_BITS = 1000
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.Pow: operator.pow, ast.UAdd: operator.pos, ast.USub: operator.neg},
}
_FUNCTIONS = {
    name: getattr(_mp, name)
    for name in ("sin", "cos", "tan", "sec", "csc", "cot", "asin", "acos", "atan", "sinh", "cosh", "exp", "log", "sqrt")
} | {"ln": _mp.log, "arcsin": _mp.asin, "arccos": _mp.acos, "arctan": _mp.atan, "abs": abs, "Abs": abs}
_CONSTANTS = {"E": _mp.e, "e": _mp.e, "pi": _mp.pi, "I": _mp.j}


def parse(text: str) -> ast.expr:
    return ast.parse(" ".join(text.replace("^", "**").split()), mode="eval").body


def value_of(node: ast.expr, variables: dict[str, Any]) -> Any:
    """Raises ValueError for anything but numbers, those variables, arithmetic and the usual functions."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            value = _mp.mpf(str(number))
        case ast.Name(id=name) if name in variables or name in _CONSTANTS:
            value = _mp.mpmathify((_CONSTANTS | variables)[name])
        case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](value_of(operand, variables))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            value = _OPERATORS[type(sign)](value_of(left, variables), value_of(right, variables))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](value_of(argument, variables))
        case _:
            raise ValueError("this is not a formula")
    if value and not abs(_mp.mag(value)) <= _MOST_BITS:
        raise ValueError("a number is out of range")
    return value


def slope_of(node: ast.expr, variable: str, at: float) -> Any:
    """`C` is the constant of integration."""
    step = _mp.mpf("1e-30")
    after, before = (value_of(node, {"C": 1, variable: at + each}) for each in (step, -step))
    return (after - before) / (2 * step)


def are_close(first: Any, second: Any) -> bool:
    return bool(_mp.almosteq(first, second, 1e-40, 1e-40))
