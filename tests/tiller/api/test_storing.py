import importlib
import re
import runpy
import subprocess
import sys
import textwrap

import pytest

from engine.core.errors import InputError
from sessions.store.reward_code import write_folder
from tiller.api.arguments import reward_tables
from tiller.api.storing import stored_functions

KEY = "made-up-9f3a7c1e5b2d8046"
MODULE = """
import collections, dataclasses, enum, logging, pathlib, threading
import numpy as np

TARGET, TABLE, LOCK, LOG, HERE = 1, {"a": 1}, threading.Lock(), logging.getLogger(__name__), pathlib.Path("here")
WEIGHTS, halve = np.ones(2), lambda x: x / 2
COUNTS = collections.Counter()

class Mode(enum.Enum):
    A, B = 1, 2

MODE = Mode.A

@dataclasses.dataclass
class Options:
    scale: float = 1.0

    @classmethod
    def twice(cls, x): return 2 * x

OPTIONS = Options()

def bonus(extra=0): return TARGET + extra
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Runs a script beside the module `own`, and gives its `f`."""
    (tmp_path / "own.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)

    def running(text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return importlib.import_module("script").f

    yield running
    for name in ("own", "script"):
        sys.modules.pop(name, None)


def stored_result(function, folder):
    file, [name], code = stored_functions([function], "reward")
    write_folder(folder / "stored", code)
    program = f"from {file.removesuffix('.py')} import {name} as f; print(repr(f()))"
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder / "stored", text=True).strip()


DEFINED_IN_A_LOOP = """
    import functools
    def times(factor):
        def decorate(function):
            @functools.wraps(function)
            def wrapper(): return [factor * each for each in function()]
            return wrapper
        return decorate
    def make(local):
        def inner(local=local): return local
        return inner
    first, made = make(3), []
    for n in (2, 5):
        @times(n)
        def g(n=n, *, more=n + 1, pair=(n, 0)):  # It keeps its comment.
            return [n, more, pair[0], first()]
        made.append(g)
    f = made[0]
"""
SET_BY_THE_SCRIPT = """
    import own
    from own import bonus
    class Config:
        scale = 1.0
        @staticmethod
        def of(k=0): return k + own.TABLE["a"]
    def other(x): return -x
    def f():
        of_own = [own.TARGET, own.bonus(), bonus(), own.OPTIONS.scale, own.halve(4), own.WEIGHTS.tolist()]
        return [*of_own, own.MODE is own.Mode.B, Config.scale, Config.of(), f.top]
    own.TARGET, own.TABLE["a"], own.OPTIONS.scale, own.halve = 7, 2, 3.0, other
    own.WEIGHTS[0], own.MODE = 5, own.Mode.B
    Config.scale, Config.of.__defaults__, f.top = 9.0, (10,), 4
"""


@pytest.mark.parametrize(
    ("text", "result"),
    [(DEFINED_IN_A_LOOP, [4, 6, 4, 6]), (SET_BY_THE_SCRIPT, [7, 7, 7, 3.0, -4, [5.0, 1.0], True, 9.0, 12, 4])],
)
def test_the_stored_function_has_the_values_that_the_script_gave_it(script, tmp_path, text, result):
    function = script(text)
    assert stored_result(function, tmp_path) == repr(function()) == repr(result)


@pytest.mark.slow
def test_a_value_set_on_a_library_is_stored(script, tmp_path, monkeypatch):
    monkeypatch.setattr("string.octdigits", "01")
    assert stored_result(script("import string\ndef f(): return string.octdigits"), tmp_path) == "'01'"


@pytest.mark.slow
def test_a_module_that_the_script_left_alone_is_only_copied(script):
    code = stored_functions([script("import own\ndef f(): return own.bonus()")], "reward")[2]
    assert code == {"own.py": MODULE, "f_reward.py": "import own\n\n\ndef f(): return own.bonus()\n"}


@pytest.mark.slow
def test_a_change_that_has_no_source_is_refused(script):
    with pytest.raises(InputError, match=r"own\.COUNTS, which holds a Counter"):
        stored_functions([script("import own\nown.COUNTS[0] = 5\ndef f(): return own.COUNTS[0]")], "reward")


@pytest.mark.slow
@pytest.mark.parametrize(("file", "old", "new"), [("script.py", "+ 10", "- 10"), ("own.py", "T + extra", "T - extra")])
def test_a_function_edited_since_its_import_is_refused(script, tmp_path, file, old, new):
    function = script("import own\ndef f(): return own.bonus() + 10")
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=f"has been edited in {file} since it was imported"):
        stored_functions([function], "reward")


@pytest.mark.slow
def test_other_edits_since_the_import_change_nothing(script, tmp_path):
    function = script("import own\ndef f(k=10): return own.bonus() + k")
    (tmp_path / "script.py").write_text("import own\ndef g(): return 0\n\ndef f(k=20): return own.bonus() + k")
    (tmp_path / "own.py").write_text(MODULE.replace("HERE = 1,", "HERE = 500,").replace("extra=0", "extra=600"))
    assert stored_result(function, tmp_path) == "11"


@pytest.mark.slow
def test_a_secret_is_read_from_its_variable(script, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", KEY)
    monkeypatch.setenv("PIN_KEY", "k77")
    function = script("""
        import os, own
        KEY, TOKEN = os.environ["GRADER_KEY"], os.environ["PIN_KEY"]
        HEADERS, own.TARGET = {"auth": f"Bearer {KEY}"}, KEY.encode()
        def f(key=KEY[:]): return [KEY, TOKEN, HEADERS["auth"], own.TARGET, key]
    """)
    assert not re.search(f"{KEY}|k77", str(stored_functions([function], "reward")))
    assert stored_result(function, tmp_path) == repr([KEY, "k77", f"Bearer {KEY}", KEY.encode(), KEY])


@pytest.mark.slow
def test_a_partial_keeps_arguments_that_settings_cannot_hold(script, tmp_path):
    function = script("""
        import functools
        def g(first, scale, table, limit): return first, scale, table, limit
        f = functools.partial(g, 0, scale=2, table={1: (2,)}, limit=None)
    """)
    [table] = reward_tables(function, None, tmp_path / "stored")
    assert table["args"] == {"scale": 2}
    assert runpy.run_path(table["file"])["g"](**table["args"]) == (0, 2, {1: (2,)}, None)
