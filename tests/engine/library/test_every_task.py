"""Goes through every task that is offered. The quick suite takes each one's first level, and the slow one the rest."""

import sys
from contextlib import contextmanager
from functools import cache
from itertools import islice

import pytest

from engine.library.catalogue import offers
from engine.library.checks import is_right
from engine.library.generators import attempts, plain
from engine.library.levels import configs, default_options

JUNK = [
    *(
        "",
        " ",
        ".",
        "?",
        "banana",
        "I do not know.",
        "None",
        "null",
        "nan",
        "inf",
        "[]",
        "[[]]",
        "{}",
        "()",
        "\0",
        "\ud800",
    ),
    *("A cab drove UP the Dull Road, then Left.", "-987654321.123", "9" * 900, "(" * 900, "[" * 900, "-" * 900 + "1x"),
]
COSTLY = [
    *(
        "9**9**9",
        "9**9**9**9**9",
        "9^9^9^9",
        "exp(exp(exp(exp(99))))",
        "sin(9**9**9)",
        "factorial(10**9)",
        "x**x**9**99",
    ),
    *(
        "1e999999999",
        "1e999999999/3",
        "[0]*10**12",
        "U999999999999",
        " ∨ ".join(f"v{n}" for n in range(60)),
        "1" * 10**6,
    ),
]
MARK = "tiller_was_here"
PAYLOADS = [
    *(f"__import__('sys').audit('{MARK}')", f"[__import__('sys').audit('{MARK}')]", f"{MARK}()", f"1 + {MARK}"),
    *(f"sin(__import__('sys').audit('{MARK}'))", f"sympify(\"__import__('sys').audit('{MARK}')\")", f"(1).{MARK}"),
]
_found = []


def _notice(event, arguments):
    if _found and (
        event == MARK or (event == "exec" and MARK in repr((arguments[0].co_names, arguments[0].co_consts)))
    ):
        _found[-1].append(event)


@contextmanager
def watching():
    """Gives the list of the times that a payload has been run. A hook cannot be removed, so there is only one."""
    _install()
    _found.append([])
    try:
        yield _found[-1]
    finally:
        _found.pop()


@cache
def _install():
    sys.addaudithook(_notice)


def check(name, level, count):
    made = attempts(name, level, configs(name, [level], {})[level])
    problems = list(islice((each for each in islice(made, 20) if not isinstance(each, Exception)), count))
    # A problem whose own answer fails is never given out. A few have an empty answer.
    sound = [each for each in problems if is_right(each.answer, each)]
    assert sound if name == "string_manipulation" else len(sound) == count, (name, level)
    for problem in sound:
        right = problem.answer
        padded = [f"{right} or perhaps not", f"Not {right}", f"{right}\n{right} banana", problem.question]
        with watching() as run:
            passed = [text for text in JUNK + COSTLY + PAYLOADS + padded if is_right(text, problem)]
        assert (passed, run) in (([], []), (["[]"] * (right == "[]"), [])), (name, level)


@pytest.mark.parametrize("name", offers())
def test_a_tasks_own_answer_passes_and_junk_neither_passes_nor_runs(name):
    check(name, offers()[name].levels[0], 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", offers())
def test_so_it_is_at_every_higher_level(name):
    levels = offers()[name].levels
    assert list(configs(name, levels, {})) == levels  # No two are alike.
    for level in levels[1:]:
        check(name, level, 3)


@pytest.mark.parametrize("name", ["countdown", "spiral_matrix"])
def test_the_watch_catches_reasoning_gyms_own_scorers(name):
    from reasoning_gym import create_dataset

    dataset = create_dataset(name, seed=0, size=1)
    with watching() as run:
        dataset.score_answer(PAYLOADS[0], dataset[0])
    assert MARK in run


def test_every_option_can_be_set_to_its_default_as_toml_gives_it():
    for name, offer in offers().items():
        options = {key: value for key, value in plain(default_options(name)).items() if value is not None}
        assert configs(name, offer.levels[:1], options), name


def test_about_a_hundred_are_offered():
    assert len(offers()) == 100
