"""Rewards that begin while the model is still writing, and where a step's time goes."""

from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.events import Progress
from engine.rewards.scorer import Scorer
from engine.trainer import build_trainer
from tests.builders.text import project_settings, wait_until, write_project

CODE = """import pathlib, random
def vowels(response, truth):
    pathlib.Path(__file__).with_name("began").touch()
    print(response)
    return random.random()
def whole(prompts, completions, **columns):
    return [len(completions) + place for place in range(len(completions))]
"""


def test_scoring_begins_during_decoding_and_gives_the_scores_of_afterwards(tmp_path, chat_model):
    changes = {"method.max_completion_length": 60, "rewards.whole.file": "rewards.py"}
    settings, tokens_written = project_settings(tmp_path, chat_model, changes, CODE), []

    class Watching(Control):
        is_decoding = False

        def emit(self, event):
            self.is_decoding = event.activity == "sampling" if isinstance(event, Progress) else self.is_decoding

        def poll(self):
            tokens_written.extend([1] * self.is_decoding)
            if len(tokens_written) == 20:
                wait_until((tmp_path / "began").exists, seconds=20)

    with closing(build_trainer(settings, Control())) as trainer:
        groups = trainer.step(Watching()).groups
    assert len(tokens_written) > 20
    with closing(Scorer(settings)) as scorer:
        assert scorer.score(groups, Control()) == groups


def test_a_steps_seconds_are_split_by_phase(tmp_path, chat_model, tiller):
    slow = "import time\ndef vowels(prompts, completions, **_):\n    time.sleep(0.3)\n    return range(len(prompts))"
    tiller("run", write_project(tmp_path, chat_model, {"train.steps": 2, "method.beta": 0.04}, slow))
    _, row = tiller.json("metrics", "run-1")
    phases = row["seconds_by_phase"]
    assert list(phases) == ["prompt", "decoding", "rewards", "reference", "gradient"]
    assert phases["rewards"] >= 0.3
    assert min(phases.values()) > 0
    assert sum(phases.values()) == pytest.approx(row["seconds"], rel=0.2)
