import hashlib
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.library import catalogue
from engine.library.levels import configs
from engine.library.problems import draw


def drawn(name, options=None, levels=None, problems=None, held_out=None, shots=0):
    return draw(name, options or {}, levels, problems, held_out, shots, 1, Control())


def questions(rows):
    return [row["question"] for row in rows]


def test_a_small_task_is_divided_in_the_same_way_under_any_levels_and_options():
    draws = [
        drawn("chain_sum", levels=[0]),
        drawn("chain_sum", {"allow_negation": True}, [0], shots=3),
        drawn("chain_sum", {"max_terms": 2, "min_digits": 1}, [0, 1], problems=300),
    ]
    trained = {question for each in draws for question in questions(each["train"] + each["shots"])}
    assert not trained & {question for each in draws for question in questions(each["test"])}
    assert len(draws[0]["train"]) + len(draws[0]["test"]) in range(190, 201)  # There are 200 such sums.
    for each in draws:
        assert max(Counter(questions(each["train"] + each["test"] + each["shots"])).values()) == 1


def test_a_problem_is_not_held_out_in_other_words():
    found = drawn("puzzle24", levels=[0], problems=200, held_out=40)
    train, test = ({tuple(sorted(row["metadata"]["numbers"])) for row in found[side]} for side in ("train", "test"))
    assert test
    assert not train & test


def test_counts_are_kept_and_the_held_out_problems_do_not_depend_on_the_others():
    few, more = drawn("gcd", None, [1, 2], 5, 7), drawn("gcd", None, [1, 2], 50, 7, shots=3)
    assert [row["level"] for row in few["train"]] == [1, 2] * 5
    assert len(few["test"]) == 7
    assert few["test"] == more["test"]
    assert len({shot["answer"] for shot in more["shots"]}) > 1


def test_examples_go_on_into_the_next_level_if_the_first_has_too_few():
    assert len(set(questions(drawn("tower_of_hanoi", shots=8)["shots"]))) == 8


def test_the_problems_stay_those_that_stored_sessions_were_trained_on():
    found = [drawn(name, problems=3, held_out=4, shots=1) for name in ("countdown", "chain_sum", "spell_backward")]
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "d9f3921c77fca7ea"


def test_a_generator_that_makes_nothing_is_stopped(monkeypatch):
    monkeypatch.setattr(catalogue, "_SECONDS_FOR_A_PROBLEM", 0.01)
    with pytest.raises(InputError, match="gcd made no problem in"):
        catalogue.find_tasks(["gcd"], Control())


def test_an_option_holds_at_every_level_and_merges_those_that_it_makes_alike():
    by_level = configs("chain_sum", [0, 1, 2], {"max_terms": 3})
    assert [(each.min_terms, each.max_terms, each.max_digits) for each in by_level.values()] == [
        (2, 3, 1),
        (3, 3, 2),
        (3, 3, 3),
    ]
    assert list(configs("chain_sum", [0, 1, 2], {"max_terms": 2, "max_digits": 1})) == [0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chain_sum", {"max_term": 3}, "data.options.max_term: chain_sum has no such option. The nearest is max_terms"),
        ("chain_sum", {"max_terms": "many"}, "data.options.max_terms: should be a valid integer"),
        ("chain_sum", {"min_terms": 0}, "at level 0 of chain_sum, min_terms must be positive"),
        ("chain_sum", {"size": 9}, "Set data.problems"),
        ("puzzle24", {"max_value": 1}, "cannot make such problems at level 0: no expression"),
        ("gcd", {"min_value": 1, "max_value": 2, "max_numbers": 2}, "too few problems"),
    ],
)
def test_bad_options_are_named(name, options, message, monkeypatch):
    monkeypatch.setattr("engine.library.generators._MOST_TRIES", 10)
    with pytest.raises(InputError, match=re.escape(message)):
        drawn(name, options, shots=3)


def test_problems_do_not_depend_on_the_shared_generators():
    first = drawn("list_functions", problems=30, held_out=0)
    random.random()
    assert drawn("list_functions", problems=30, held_out=0) == first


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(catalogue, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=re.escape("In Tiller's clone, run: uv tool install '.[tasks]'")):
        catalogue.find_tasks(["gcd"], Control())


@pytest.mark.slow
def test_every_task_gives_the_same_problems_in_another_process_and_order(tmp_path):
    program = """
import json, sys
from engine.core.control import Control
from engine.library.catalogue import generated, offers
common = {"options": {}, "problems": 2, "held_out": 0, "shots": 0, "tasks": 1}
requests = [common | {"name": name, "levels": each.levels[-1:]} for name, each in offers().items()]
order = int(sys.argv[1])
print(json.dumps(generated("draw", requests[::order], "", Control())[::order]))
"""

    def run(order, hash_seed):
        variables = os.environ | {"PYTHONHASHSEED": hash_seed, "TILLER_HOME": str(tmp_path / hash_seed)}
        return json.loads(subprocess.check_output([sys.executable, "-c", program, order], env=variables))

    for first, second in zip(run("1", "1"), run("-1", "2"), strict=True):
        assert first == second
