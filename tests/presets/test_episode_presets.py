import json
from pathlib import Path

import pytest

import presets
from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.settings.loading import load_settings
from engine.tasks import guesser
from presets.environments import guess
from presets.environments.calculator import calculator
from sessions.store.session import Session

BEST_BLIND = guesser.TURNS / guesser.HIGHEST


def test_the_game_is_the_one_that_the_student_knows_and_halving_always_wins_it():
    assert load_settings(presets.find_toml("guess")).environment.max_turns == guesser.TURNS
    for secret in range(1, guess.HIGHEST + 1):
        game, number = guess.Guess(), 8
        assert game.reset() == guesser.QUESTION
        game.secret = secret
        assert (game.respond("higher"), game.get_reward()) == ("what?", 0)
        for stride in (4, 2, 1, 0):
            if (answer := game.respond(str(number))) is None:
                break
            number += {"higher": stride, "lower": -stride}[answer]
        assert (answer, game.get_reward()) == (None, 1)


@pytest.mark.slow
def test_guess_learns_to_beat_any_player_who_ignores_the_answers(tiller, tmp_path):
    tiller("run", "guess", "--dir", tmp_path / "run", set=["train.steps=50"])
    before, after = (row["reward"] for row in Session(tmp_path / "run").evaluations.rows())
    # The standard error on 512 games is 0.02.
    assert before < BEST_BLIND + 0.04
    assert after > BEST_BLIND + 0.1


@pytest.mark.parametrize(("text", "value"), [(" 52 * 18", 936), ("-(1 + 2) / 4 - 0.25", -1)])
def test_the_calculator_does_arithmetic(text, value):
    assert calculator(text) == value


@pytest.mark.parametrize("text", ["abs(1)", "x", "9 ** 9", "'a' * 3", "1,000", "(1).real"])
def test_the_calculator_does_nothing_else(text):
    with pytest.raises(ValueError, match="use only numbers"):
        calculator(text)


def test_the_products_are_right_and_none_comes_twice():
    rows = list(map(json.loads, Path(presets.bundled_path("bundled:products.jsonl")).read_text().splitlines()))
    assert len({row["question"] for row in rows}) == len(rows)
    assert all(str(calculator(row["question"].removeprefix("What is ")[:-1])) == row["answer"] for row in rows)


def test_each_product_follows_the_worked_example():
    settings = presets.with_bundled_paths(load_settings(presets.find_toml("calculator")))
    _, call, result, answer, question = load_dataset(settings.data, Control(), settings.method).train.examples[0].prompt
    assert str(calculator(**call["tool_calls"][0]["function"]["arguments"])) == result["content"] == answer["content"]
    assert question["content"].startswith("What is ")
