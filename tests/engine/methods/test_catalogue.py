import ast
import re
from pkgutil import resolve_name

import pytest

from engine.methods.catalogue import METHODS
from tests.builders.text import CHECKOUT
from tui.history import TITLES
from tui.rollouts.pane import LAYOUTS

SOURCES = [
    path for folder in ("engine", "presets", "sessions", "tiller", "tui") for path in (CHECKOUT / folder).rglob("*.py")
]
CLASSES = {kind.__name__ for method in METHODS.values() for kind in method.__mro__ if "methods" in kind.__module__}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_everything_that_a_method_names_exists(method):
    assert all(callable(resolve_name(name)) for name in (method.trainer, method.learner, method.objective) if name)
    assert bool(method.learner) == method.needs.model
    assert set(method.curves) <= set(TITLES)
    assert method.layout in LAYOUTS


def test_every_module_that_declares_a_method_is_listed():
    sources = (path.read_text() for path in (CHECKOUT / "engine" / "methods").glob("*.py"))
    assert {name for source in sources for name in re.findall(r'name: Literal\["(\w+)"\]', source)} == set(METHODS)


def test_no_two_methods_share_a_loss_by_accident():
    objectives = [method.objective for method in METHODS.values() if method.objective]
    assert len(objectives) == len(set(objectives))


def dispatches(node):
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass", "getattr", "hasattr"):
        subject, wanted = map(ast.unparse, node.args[:2])
        return subject.endswith("method") or bool(CLASSES & set(re.findall(r"\w+", wanted)))
    if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith("method.name"):
        return any(isinstance(part, ast.Constant) for other in node.comparators for part in ast.walk(other))
    return False


def test_no_code_asks_which_method_it_has():
    planted = ["isinstance(x, Dpo)", "getattr(settings.method, 'beta')", "method.name in ('dpo',)"]
    assert all(dispatches(ast.parse(code, mode="eval").body) for code in planted)
    texts = {path: text for path in SOURCES if "method" in (text := path.read_text())}
    nodes = ((path, node) for path, text in texts.items() for node in ast.walk(ast.parse(text)))
    assert [f"{path.name}: {ast.unparse(node)}" for path, node in nodes if dispatches(node)] == []


@pytest.mark.parametrize("package", ["engine", "sessions"])
def test_a_package_has_at_most_five_loose_files(package):
    assert len(list((CHECKOUT / package).glob("*.py"))) <= 5
