"""Runs a row's tests, in an interpreter where none of the reply's code runs."""

import json
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from engine.sandbox.guest.interpreter import new_module, prepare, redirect
from engine.sandbox.guest.remote import Ended, Link
from engine.sandbox.guest.values import cut, describe


def main(tests: dict[str, Any], seconds: float) -> dict[str, Any]:
    """How many `passed`, and the place of the first step that `failed`, with the `cause`."""
    link, scope, steps = Link(), new_module("tests"), tests["steps"]
    prepare("".join([tests["context"], *(source for source, _ in steps)]), seconds)
    redirect()
    with suppress(Exception):  # The prompt's code may import what only the reply's annotations need.
        exec(tests["context"], scope)
    try:
        defined = link.receive()
    except Ended:
        return {"passed": 0}
    theirs = {name: link.decode(defined[name]) for name in tests["names"] if name in defined}
    scope |= {name: getattr(import_module(module), name) for name, module in tests["library"].items()}
    scope |= theirs | {"_link": link, "_tester": sys.modules[__name__]}
    passed, failure = 0, dict[str, Any]()
    for place, (source, is_test) in enumerate(steps):
        link.last_result = None
        try:
            exec(source, scope)
        except Ended:
            return {"passed": 0, "failed": place}
        except BaseException as error:
            failure = failure or {"failed": place, "cause": _cause(error, link)}
            if not (is_test and tests["runs_all"]):
                break
        else:
            passed += is_test
    if link.answers == 1 and not failure:
        return {"passed": 0, "cause": "The tests never called it."}
    return {"passed": passed} | failure


def _cause(error: BaseException, link: Link) -> str:
    if isinstance(error, AssertionError) and link.last_result:
        with suppress(Exception, Ended):  # Its `repr` may be the reply's own.
            return cut("It {} {!r}".format(*link.last_result))
    return describe(error)


def check_program(link: Link, typed: str, expected: str) -> None:
    """Space at the ends of lines does not count, as in contests."""
    lines = [[line.rstrip() for line in text.strip().splitlines()] for text in (link.ask("run", typed), expected)]
    assert lines[0] == lines[1]


def check_call(link: Link, function: Any, pair: str) -> None:
    given, accepted = json.loads(pair)
    assert _as_json(link.ask("apply", function, given)) in accepted


def _as_json(value: Any) -> Any:
    """A pair's output comes from JSON, which has no tuples and only text for keys."""
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return {str(key): _as_json(each) for key, each in value.items()} if isinstance(value, dict) else value


def run_test_class(kind: type, method: str) -> None:
    """Of unittest's or of pytest's."""
    if hasattr(kind, "debug"):
        kind.setUpClass()  # type: ignore[attr-defined]
        kind(method).debug()
    else:
        getattr(kind(), method)()
