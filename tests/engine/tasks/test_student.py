from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

import presets
from engine.tasks.addition import BUCKETS, splits
from engine.tasks.student import answer_logprobs, build_tokenizer, train_student

BUNDLED = Path(presets.__file__).parent / "bundled"


def test_the_student_starts_where_the_task_says():
    """By the exact chance of each held-out answer, since a sampled figure is off by a few hundredths."""
    network, tokenizer = load_model(BUNDLED / "addition-student")[0], build_tokenizer()
    chances = mx.exp(answer_logprobs(network, tokenizer, splits()["test"])).reshape(len(BUCKETS), -1)
    rare, *middle, unseen = chances.mean(axis=1).tolist()
    assert 0.03 < rare < 0.25
    assert all(0.3 <= chance <= 0.5 for chance in middle)
    assert unseen < 0.01


@pytest.mark.slow
def test_the_students_command_trains_one_that_runs(tiller, tmp_path):
    passed = train_student(tmp_path / "student", seed=1)
    assert passed["3+1"] < 0.01
    tiller("run", "addition", set=["train.steps=1", f"model.name={tmp_path / 'student'}"])
    assert tiller.json("metrics", "addition-1")[0]["eval"]["pass_at_1"]["2+2"] > 0.2
