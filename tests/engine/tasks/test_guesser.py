from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

import presets
from engine.tasks import guesser


def chances_of_numbers(folder, text):
    tokens = guesser.build_tokenizer().encode(f"<user>{guesser.QUESTION}</s>{text}").ids
    return mx.softmax(load_model(folder)[0](mx.array([tokens]))[0, -1])[guesser.FIRST_NUMBER :]


@pytest.mark.parametrize("answer", ["higher", "lower"])
def test_the_student_starts_out_ignoring_the_answers(answer):
    folder = Path(presets.bundled_path("bundled:guess-student"))
    for turns in range(guesser.TURNS):
        chances = chances_of_numbers(folder, f"<assistant>8</s><user>{answer}</s>" * turns + "<assistant>")
        assert chances.tolist() == pytest.approx([1 / guesser.HIGHEST] * guesser.HIGHEST, abs=0.01)


@pytest.mark.slow
def test_the_students_command_teaches_what_an_answer_means(tmp_path, monkeypatch):
    monkeypatch.setattr(guesser, "STEPS", 100)
    guesser.train_guesser(tmp_path, seed=0)
    assert chances_of_numbers(tmp_path, "<assistant>8</s><user>higher</s><user>It was ")[8:].sum() > 0.65
