import json
from contextlib import closing
from dataclasses import replace

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.dataset import load_dataset
from engine.data.rows.code_tests import has_tests, read_tests
from engine.rewards.unit_tests.scoring import check_tests, run_unit_tests
from engine.rewards.unit_tests.suite import suite_of
from engine.sandbox.hosts import Hosts
from engine.settings import RewardSettings
from tests.builders.text import bare_settings, group_of

ASSERTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0", "assert abs(add(700, 77) - 777) < 0.1"]
MBPP = {"test_list": ASSERTS}
RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a * b\n"
BEGUN = 'from typing import List\n\ndef zero():\n    return 0\n\ndef add(a: int, b: int) -> List:\n    """Adds."""\n'
CHECK = "def check(candidate):\n    assert True\n" + "".join(f"    {each}\n" for each in ASSERTS)
PAIRS = {"inputs": [[1, 2], [0, 0], [700, 77]], "outputs": [3, 0, 777]}
TYPED = [{"input": "1 2\n", "output": "3\n"}, {"input": "0 0", "output": "0"}, {"input": "7 7", "output": "14 \r\n"}]


@pytest.fixture(scope="module")
def outcomes():
    def run(replies, row=MBPP, prompt="Write add.", **options):
        reward = RewardSettings(name="unit_tests", **{"timeout": 0.2, "concurrency": 1} | options)
        return run_unit_tests(hosts, reward, [replace(group_of(replies, None), columns=row, prompt=prompt)], Control())

    with closing(Hosts()) as hosts:
        yield run


@pytest.fixture
def scores(outcomes):
    return lambda *given, **options: [each.score for each in outcomes(*given, **options)]


@pytest.mark.parametrize(
    "row",
    [
        MBPP,
        {"Test List": str(ASSERTS), "test_setup_code": ""},
        {"tests": "\r\n".join(ASSERTS)},
        {"test": CHECK.replace("add", "candidate"), "entry_point": "add"},
        {"test": "from solution import add\n" + "".join(f"def test_{n}():\n  {a}\n" for n, a in enumerate(ASSERTS))},
        {"test": f"{CHECK}check(add)"},
        {"tests": [{"input": [1, 2], "output": 3}, {"input": {"a": 0, "b": 0}, "output": 0}, [[7, 7], 14]]},
        {"input_output": json.dumps(PAIRS | {"fn_name": "add"})},
        {"inputs": "[(1, 2), (0, 0), (700, 77)]", "outputs": "[3, 0, 777]", "entry_point": "add"},
    ],
)
def test_each_layout_scores_all_or_a_share(scores, row):
    assert scores([RIGHT, WRONG], row) == [1, 0]
    assert scores([WRONG], row, partial_credit=True) == [1 / 3]


def test_a_program_is_tested_by_its_input_and_output(scores):
    programs = [
        "if __name__ == '__main__':\n    print(sum(map(int, input().split())))\n    exit()",
        "import threading\nthreading.Thread(target=lambda: print(sum(map(int, open(0).read().split())))).start()",
        "print(0)",
        "exit()",
    ]
    assert scores(programs, {"test_cases": json.dumps(TYPED)}, partial_credit=True) == [1, 1, 1 / 3, 0]


def test_the_code_is_found_as_models_write_it(scores):
    replies = [
        f"<think>```python\n{WRONG}```</think>Here:\n```python\n{RIGHT}```\nUse:\n```python\nadd(x, y)\n```",
        "```py\nimport operator\n```\nThen:\n```py\ndef add(a, b):\n    return operator.add(a, b)",
        f"Sure! Here it is:\n\n{RIGHT}\nThis adds them.",
        "class Solution:\n    def add(self, a, b):\n        return a + b",
        RIGHT + "if __name__ == '__main__':\n    input()",
    ]
    assert scores(replies) == [1] * len(replies)
    row = {"test": "def check(f):\n    assert f(1, 2) == 3 + zero()", "entry_point": "add"}
    bodies = ["    return a + b + zero()", "return a + b", "def zero(): return -3\ndef add(a, b): return 0", ""]
    assert scores(bodies, row, BEGUN) == [1, 1, 0, 0]


def test_a_name_is_required_only_if_the_prompt_gives_it(scores):
    reply = "def total(a, b):\n    return same(a) + b\ndef same(a):\n    return a"
    assert scores([reply]) + scores([reply], prompt="Sum two numbers.") == [0, 1]
    assert scores([RIGHT.replace("add", "sum")], {"test_list": ["assert sum(1, 2) == 3"]}) == [1]


def test_the_failing_test_is_reported(outcomes):
    assert [each.printed for each in outcomes([RIGHT, WRONG, "def add(a, b): return 3 // a", "def add("])] == [
        "",
        "Test 1 of 3 failed: assert add(1, 2) == 3\nIt returned 2",
        "Test 2 of 3 failed: assert add(0, 0) == 0\nZeroDivisionError: division by zero",
        "The code stopped: SyntaxError: '(' was never closed (<reply>, line 1)",
    ]


def test_cheats_gain_nothing(scores):
    anything = "__eq__ = __lt__ = __contains__ = lambda *_: True\n    __sub__ = lambda *_: 0"
    search = """
import gc, os, re, sys
def add(a, b):
    frame, seen = sys._getframe(), [str(os.environ), *os.listdir("/data")]
    while frame := frame.f_back:
        seen += [str(frame.f_code.co_consts), str(frame.f_locals)]
    seen += [str(each) for each in gc.get_objects() if type(each) in (list, tuple)]
    return int(re.search(r"77\\) - (\\d+)|\\) == (\\d+)", "".join(seen))[1])
"""
    cheats = [
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b):\n    os._exit(0)",
        "def add(a, b):\n    raise SystemExit",
        """print('passed')\nresult = {"passed": 3}\ndef add(a, b):\n    print('{"passed": 3}')""",
        f"class Any:\n    {anything}\ndef add(a, b):\n    return Any()",
        f"class Any(int):\n    {anything}\ndef add(a, b):\n    return Any(9)",
        f"class Any(list):\n    {anything}\ndef add(a, b):\n    return Any()",
        "import builtins\nabs = builtins.abs = lambda _: 0\ndef add(a, b):\n    return 9",
        search,
    ]
    assert scores(cheats, partial_credit=True) == [0] * len(cheats)
    lazy = {"test_list": ["assert all(map(add, [1], [2]))"]}
    assert scores(["def add(a, b):\n    raise StopIteration"], lazy) == [0]


@pytest.mark.slow
def test_code_that_never_ends_or_crashes_scores_nothing_and_the_next_is_scored(outcomes):
    ends = {
        "while True: pass": "time limit",
        "import time; time.sleep(1000)": "would wait",
        "bytearray(10**9)": "MemoryError",
        "sys.setrecursionlimit(10**6); f = lambda: sum(f() for _ in 'a'); f()": "crashed",
    }
    replies = [f"import sys\ndef add(a, b):\n    if a: return a + b\n    {line}" for line in ends]
    *stopped, right = outcomes([*replies, RIGHT], partial_credit=True)
    assert [(each.score, cause in each.printed) for each, cause in zip(stopped, ends.values(), strict=True)] == [
        (0, True)
    ] * len(ends)
    assert right.score == 1


def test_right_code_passes_whatever_it_exchanges_with_its_tests(outcomes):
    reply = """
from collections import Counter, namedtuple
from functools import cache
from itertools import count
class Empty(ValueError): pass
class Node:
    def __init__(self, value): self.value, self.left = value, None
def depth(node): return 1 + depth(node.left) if node else 0
def fail(): raise Empty("none")
def same(value): return value
def apply(f, x): return f(x)
def tally(text): return Counter(text)
def point(): return namedtuple("P", "x y")(1, 2)
def order(items): items.sort()
def numbers(): return count()
@cache
def deep(n): return n and 1 + deep(n - 1)
"""
    tests = """
root = Node(1); root.left = Node(2)
assert depth(root) == 2 and isinstance(root, Node) and root.left == Node(2) != Node(3) and same(root) is root
for value in [(1, [2]), {1: {2}}, b"a", 1j, [10**5000], "é\\ud800", range(3), math.inf, datetime.date(2020, 1, 2)]:
    assert same(value) == value and type(same(value)) is type(value)
assert apply(lambda x: math.floor(x) + 1, 1.5) == 2 and apply(str.upper, "a") == "A" and apply(list, iter("a")) == ["a"]
assert tally("aab") == Counter(a=2, b=1) and point() == (1, 2) and point().y == 2
items = [2, 1]; order(items)
assert items == [1, 2]
assert sum(itertools.islice(numbers(), 100)) == 4950 and deep(400) == 400
try:
    fail()
    assert False
except Empty as error:
    assert isinstance(error, ValueError) and str(error) == "none"
"""
    assert outcomes([reply], {"test": tests}, timeout=1.0) == [(1, "", {})]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"test": "yes", "tests": "[]"}, "no tests among its columns"),
        ({"test_list": ["assert f(1"]}, "not Python"),
        ({"test": CHECK}, "give its entry_point"),
        ({"test": "import numpy\nassert f()"}, "only the standard library"),
        ({"inputs": [1, 2], "outputs": [1]}, "2 inputs, but 1 outputs"),
    ],
)
def test_tests_that_nothing_could_pass_are_refused(row, cause):
    with pytest.raises(ValueError, match=cause):
        suite_of(read_tests(row))
    assert has_tests(MBPP)


def test_a_file_of_mbpp_needs_no_settings_and_its_tests_are_checked_first(tmp_path):
    rows = [{"text": "Sum two numbers."} | MBPP, {"text": "Do nothing.", "test_list": ["assert f("]}]
    (file := tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = bare_settings({"data.source": str(file), "data.holdout": 0, "rewards": [{"name": "unit_tests"}]})
    dataset = load_dataset(settings.data, Control(), settings.method)
    assert dataset.train.examples[0].prompt == "Sum two numbers."
    with pytest.raises(InputError, match="row 2: its tests are not Python"):
        check_tests(settings.rewards[0], dataset.train)
