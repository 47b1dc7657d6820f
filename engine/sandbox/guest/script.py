"""Runs the code of a call to the `python` tool."""

import ast
import sys
import traceback
from typing import Any

from engine.sandbox.guest.interpreter import as_main, prepare, redirect
from engine.sandbox.guest.values import describe

_FILE = "<code>"


def main(code: str, seconds: float, most: int) -> str:
    """What it prints, and then the value of its last line or its error, as in a notebook."""
    prepare(code, seconds)
    printed = redirect()
    sys.stderr = sys.stdout
    try:
        with as_main() as scope:
            ending = "" if (value := _run(code, scope)) is None else repr(value)
    except SystemExit as error:
        ending = describe(error) if error.code else ""
    except BaseException as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == _FILE]
        ending = describe(error) + (f" (line {lines[-1]})" if lines else "")
    parts = (printed.getvalue()[: 4 * most].decode(errors="replace").rstrip("\n"), ending)
    return "\n".join(part if len(part) <= most else f"{part[:most]}…" for part in parts if part)


def _run(code: str, scope: dict[str, Any]) -> Any:
    tree = ast.parse(code, _FILE)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, _FILE, "exec"), scope)
    return eval(compile(ast.Expression(last.value), _FILE, "eval"), scope) if isinstance(last, ast.Expr) else None
