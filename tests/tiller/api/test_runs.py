import functools
import re
import subprocess
import sys
import threading

import pytest

import tiller as api
from tests.builders.text import CHECKOUT, write_project

VOWEL, BONUS, LOCK = re.compile("[aeiou]"), {"a": 2}, threading.Lock()


def count(text):
    return len(VOWEL.findall(text))


def vowels(completions, scale=1, **_):
    return [scale * (count(text) + BONUS["a"] * text.count("a")) for text in completions]


def guarded(response, truth):
    with LOCK:
        return 1


def reworded(row):
    return {"prompt": f"now {row['prompt']}"}


@pytest.fixture
def settings(chat_model):
    return {
        "model": {"name": chat_model},
        "method": {"name": "grpo", "num_generations": 3, "max_completion_length": 5},
        "train": {"steps": 2, "batch_size": 2, "learning_rate": 1e-2},
    }


ROWS = [{"prompt": f"say {n}?", "answer": "a"} for n in range(20)]


def test_a_run_trains_resumes_forks_evaluates_and_exports_from_python(settings, tmp_path, capsys):
    rewards = [functools.partial(vowels, scale=10), "exact_match"]
    run = api.train(settings, rewards, "first", dataset=ROWS, changes={"data.map": reworded})
    assert "2/2" in capsys.readouterr().err
    assert (run.state, [row["step"] for row in run.metrics()]) == ("finished", [1, 2])
    rows = api.open("first").rollouts(step=2)
    assert [row["rewards"]["vowels"] for row in rows] == vowels([row["completion"] for row in rows], 10)
    assert {row["prompt"][:8] for row in rows} == {"now say "}
    fork = run.fork(0, name="second").resume({"train": {"steps": 3}})
    assert fork.rollouts(step=2) == run.resume({"train.steps": 3}).rollouts(step=2)
    assert run.resume({"train.steps": 4}, rewards=["cer"]).metrics()[-1]["rewards"].keys() == {"cer"}
    assert list(run.evaluate(samples=2)["pass_at_k"]) == ["1", "2"]
    assert run.export(tmp_path / "out", "peft")["library"] == "peft"


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda a, b: 1, "lambda"),
        (guarded, "LOCK, which holds a lock"),
        (threading.Event().wait, "method of an object"),
    ],
)
def test_a_function_that_cannot_be_stored_is_refused_before_anything_is_made(settings, tmp_path, reward, cause):
    with pytest.raises(api.InputError, match=cause):
        api.train(settings, [reward], "first", dataset=ROWS)
    assert not (tmp_path / "home" / "sessions" / "first").exists()


SCRIPT = """
import tiller
from helpers import weight

def make(letter):
    def mine(response, truth):
        return weight() * response.count(letter) + len(response)
    return mine

tiller.train("run.toml", rewards=[make("e")], name="first", changes={"train.steps": 2})
"""
READING = "import sys, tiller; print(len(tiller.open('first').rollouts(step=2)), 'mlx.core' in sys.modules)"


@pytest.mark.slow
def test_a_scripts_run_outlives_the_script_and_opens_without_mlx(tiller, tmp_path, chat_model):
    folder = write_project(tmp_path / "project", chat_model).parent
    (folder / "script.py").write_text(SCRIPT)
    (folder / "helpers.py").write_text("def weight(): return 100")
    subprocess.run([sys.executable, "script.py"], cwd=folder, check=True)
    for name in ("script.py", "helpers.py", "rewards.py"):
        (folder / name).unlink()
    tiller("resume", "first", set=["train.steps=3"])
    rows = tiller.json("rollouts", "first", "--step", 3)
    assert [row["reward"] for row in rows] == [
        100 * row["completion"].count("e") + len(row["completion"]) for row in rows
    ]
    assert subprocess.check_output([sys.executable, "-c", READING], cwd=CHECKOUT, text=True) == "8 False\n"
