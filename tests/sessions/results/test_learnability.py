import shlex

import pytest

import tiller as api
from engine.core.control import Control, Interrupted
from engine.core.events import Progress
from engine.settings.loading import load_settings
from sessions.results.learnability import describe_sampled, sample_run
from tests.builders.text import project_settings, write_project
from tests.builders.vision import write_vision_project

# The model writes random characters, and the answers have three.
EXACT = "def vowels(response, answer):\n    return float(response == answer)\n"
ALWAYS = "def vowels(response, answer):\n    return float(bool(answer))\n"
LONG = (
    "def vowels(completions, completion_ids, answer):\n    return [len(ids) > 6 for ids in answer and completion_ids]\n"
)
PLAIN = {"curriculum": None, "train.batch_size": 8, "train.steps": 1, "train.fast_paths": []}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("code", "changes", "verdict", "words"),
    [
        (EXACT, {}, "needs_sft", "run run.toml --sft-first"),
        pytest.param(LONG, {}, "too_short", "run.toml --sample --set method.max_completion_length=24", marks=SLOW),
        pytest.param(EXACT, {"method.max_completion_length": 2}, "too_short", "length=8", marks=SLOW),
        pytest.param(ALWAYS, {}, "already_solved", "run run.toml --set train.steps=1", marks=SLOW),
        pytest.param(ALWAYS, {"method.name": "sft"}, "already_solved", "run run.toml", marks=SLOW),
    ],
    ids=["exact", "long", "no room", "always", "sft"],
)
def test_verdicts(tmp_path, chat_model, code, changes, verdict, words):
    sampled = sample_run(project_settings(tmp_path, chat_model, PLAIN | changes, code), Control(), "run.toml")
    assert (sampled["verdict"], words in sampled["next"]) == (verdict, True)
    assert sampled["pass_at_1"]["value"] == (code == ALWAYS)
    assert describe_sampled(sampled)[-1].text == f"Next: {sampled['next']}"


@SLOW
def test_the_command_and_the_api_agree_and_the_next_command_works(tiller, tmp_path):
    changes = {"train.steps": 2, "train.batch_size": 8, "train.eval_every": 0}
    [report] = tiller.json("check", "addition", "--sample", *(f"--set={key}={each}" for key, each in changes.items()))
    sampled, again = report["sampled"], api.check("addition", changes=changes, sample=True)["sampled"]
    assert sampled["verdict"] == "ready"
    assert sampled["expected_seconds"] == pytest.approx(2 * sampled["seconds_per_step"])
    assert all(sampled[key] == again[key] for key in sampled if "seconds" not in key)
    tiller(*shlex.split(sampled["next"])[1:])
    assert api.open().metrics()[0]["tied_fraction"] == sampled["tied_fraction"]


def test_sampling_can_be_watched_and_cancelled(tmp_path, chat_model):
    class Cancelling(Control):
        has_begun = False

        def emit(self, event):
            self.has_begun |= event == Progress("sampling groups", 0, 8)

        def poll(self):
            if self.has_begun:
                raise Interrupted

    with pytest.raises(Interrupted):
        sample_run(load_settings(write_project(tmp_path, chat_model, PLAIN | {"train.eval_every": 0})), Cancelling())


@SLOW
def test_images_are_sampled_too(tmp_path, vision_model):
    changes = {"train.batch_size": 8, "method.num_generations": 4, "method.max_completion_length": 3}
    sampled = sample_run(load_settings(write_vision_project(tmp_path, vision_model, changes)), Control())
    assert sampled["completions"] == 4 * sampled["groups"] >= 32
    assert len(sampled["replies"]) == 3
