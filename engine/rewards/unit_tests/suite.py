"""Divides a row's tests into steps, and finds which of their names the reply has to define. It runs none of them."""

import ast
import builtins
import json
import symtable
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.data.rows.cells import as_list
from engine.data.rows.code_tests import Tests

# Tests often count on the reply to import these. If they came from it, it could redefine them.
_LIBRARY = {
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"), "collections"),
    **dict.fromkeys(("isclose", "inf", "pi"), "math"),
    **{"Decimal": "decimal", "Fraction": "fractions", "deepcopy": "copy"},
}
_PACKAGES = {"np", "numpy", "pd", "pandas", "torch", "pytest"}


class Step(NamedTuple):
    """A test, or a statement that prepares for the later ones."""

    source: str
    is_test: bool
    shown: str


@dataclass(frozen=True)
class Suite:
    """With no `names`, the reply is a whole program. `context` is the prompt's own code, such as HumanEval's."""

    steps: list[Step]
    names: list[str] = field(default_factory=list)
    context: str = ""
    library: dict[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(step.is_test for step in self.steps)


def suite_of(tests: Tests, prompt: str = "") -> Suite:
    """Raises ValueError for tests that no reply could pass."""
    entry_point = tests.entry_point.rpartition(".")[2]  # As in `Solution().twoSum`.
    if entry_point and not entry_point.isidentifier():
        raise ValueError(f"its entry point, {tests.entry_point!r:.60}, is not the name of a function")
    with warnings.catch_warnings(action="ignore"):  # Of escapes such as "\d".
        context = prompt if entry_point in _defined_in(prompt) else ""
        if tests.pairs:
            return _suite_of_pairs(tests, entry_point, context)
        try:
            return _suite_of_code(tests.code, entry_point, context)
        except SyntaxError as error:
            raise ValueError(f"its tests are not Python: {error.msg}, in {(error.text or '').strip()!r:.80}") from None
        except (RecursionError, MemoryError):
            raise ValueError("its tests are nested too deeply") from None


def _suite_of_pairs(tests: Tests, function: str, context: str) -> Suite:
    """Without a function's name, text is for a whole program, and other values are for the reply's main function."""
    if not function and not all(isinstance(line, str) for given, _ in tests.pairs for line in as_list(given)):
        function = "_main_function"
    steps = []
    for given, expected in tests.pairs:
        if function:
            # APPS puts many of its outputs in a list of one.
            is_wrapped = tests.column == "input_output" and isinstance(expected, list) and len(expected) == 1
            pair = json.dumps([given, [expected, *expected] if is_wrapped else [expected]])
            source = f"_tester.check_call(_link, {function}, {pair!r})"
        else:
            source = f"_tester.check_program(_link, {_as_lines(given)!r}, {_as_lines(expected)!r})"
        steps.append(Step(source, True, f"input {given!r}, output {expected!r}"))
    return Suite(steps, [function] if function else [], context)


def _as_lines(value: Any) -> str:
    return "\n".join(map(_as_lines, value)) if isinstance(value, list) else str(value)


def _suite_of_code(code: str, entry_point: str, context: str) -> Suite:
    tree = ast.parse(code)
    statements = [each for each in tree.body if not _is_left_out(each)]
    match statements:
        case [*before, ast.Expr(value=ast.Call(func=ast.Name(id="check"), args=[ast.Name(id=candidate)]))]:
            statements, entry_point = before, candidate
    steps = list(_steps(statements, entry_point))
    if not any(step.is_test for step in steps):
        raise ValueError("its tests assert nothing that is run. If they define check(candidate), give its entry_point")
    source = "\n".join(step.source for step in steps)
    nodes = list(ast.walk(ast.parse(source)))
    free = _free_names(source) - {"_tester"} - set(_defined_in(context))
    bases = {each.value.id for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.value, ast.Name)}
    _check_imports(nodes, free & bases & _PACKAGES)
    modules = sorted(free & bases & sys.stdlib_module_names)
    library = {name: _LIBRARY[name] for name in sorted(free) if name in _LIBRARY and name != entry_point}
    free -= {*modules, *library}
    # A name such as `sum` is the reply's only if the tests use nothing else that could be.
    names = (free - set(vars(builtins))) | ({entry_point} if entry_point else set()) or free
    imports = [Step(f"import {name}", False, "") for name in modules]
    if not names:
        raise ValueError("its tests call no function that a reply could define")
    return Suite(imports + steps, sorted(names), context, library)


def _is_left_out(statement: ast.stmt) -> bool:
    """The reply's names need no import, and the tests are called here."""
    match statement:
        case ast.ImportFrom(module="solution") | ast.Assert(test=ast.Constant(value=True)):
            return True
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id="unittest"), attr="main"))):
            return True
        case ast.Import(names=[ast.alias(name="pytest")]):  # It is often imported, and never used.
            return True
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))):
            return not _asserts(statement)
    return False


def _steps(statements: list[ast.stmt], entry_point: str) -> Iterator[Step]:
    calls = (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call))
    called = {call.func.id for call in calls if isinstance(call.func, ast.Name)}
    checks = {each.name for each in statements if isinstance(each, ast.FunctionDef) and _asserts(each)}
    later: list[Step] = []
    for statement in statements:
        source = ast.unparse(statement)
        match statement:
            case ast.If(test=ast.Compare(left=ast.Name(id="__name__")), body=body):
                yield from _steps(body, entry_point)
                continue
            case ast.FunctionDef(name="check", args=ast.arguments(args=[_])) if entry_point and "check" not in called:
                later += _steps_of_check(statement, entry_point)
            case ast.FunctionDef(name=name) if name.startswith("test") and name not in called:
                later += [] if statement.args.args else [Step(f"{name}()", True, source)]
            case ast.ClassDef(name=name, body=body) if "Test" in name or "TestCase" in source.partition("\n")[0]:
                methods = [each for each in body if isinstance(each, ast.FunctionDef) and each.name.startswith("test")]
                later += [
                    Step(f"_tester.run_test_class({name}, {each.name!r})", True, ast.unparse(each)) for each in methods
                ]
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        uses_check = any(isinstance(node, ast.Name) and node.id in checks for node in ast.walk(statement))
        yield Step(source, not is_definition and (_asserts(statement) or uses_check), source)
    yield from later


def _steps_of_check(check: ast.FunctionDef, entry_point: str) -> list[Step]:
    """Each of its statements by itself, unless they work only inside a function."""
    body = [each for each in check.body if not _is_left_out(each)]
    steps = [Step(f"{check.args.args[0].arg} = {entry_point}", False, ""), *_steps(body, "")]
    try:
        compile("\n".join(step.source for step in steps), "", "exec")
    except SyntaxError:
        steps = []
    return steps if any(step.is_test for step in steps) else [Step(f"check({entry_point})", True, ast.unparse(check))]


def _asserts(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Assert) for node in ast.walk(statement))


def _check_imports(nodes: list[ast.AST], unimported: set[str]) -> None:
    modules = sorted(unimported) + [each.module or "." for each in nodes if isinstance(each, ast.ImportFrom)]
    modules += [alias.name for each in nodes if isinstance(each, ast.Import) for alias in each.names]
    for module in modules:
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise ValueError(f"its tests use {module}, and the sandbox has only the standard library")


def _free_names(source: str) -> set[str]:
    tables, used = [symtable.symtable(source, "", "exec")], set[str]()
    while tables:
        tables += (table := tables.pop()).get_children()
        used |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
    return used - set(_defined_in(source))


def _defined_in(source: str) -> list[str]:
    """Nothing, if it is not Python."""
    try:
        symbols = symtable.symtable(source, "", "exec").get_symbols()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [each.get_name() for each in symbols if each.is_assigned() or each.is_imported()]
