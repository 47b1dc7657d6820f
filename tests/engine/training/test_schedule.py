import numpy as np
import pytest

from engine.training.schedule import learning_rate
from sessions.store.session import Session
from tests.builders.responses import write_method_project
from tests.builders.text import bare_settings


def test_a_warm_up_ratio_rounds_up_and_the_rate_falls_toward_its_minimum():
    own = {"steps": 6, "learning_rate": 1.0, "warmup_ratio": 0.25, "min_learning_rate": 0.2, "lr_schedule": "linear"}
    train = bare_settings({f"train.{key}": value for key, value in own.items()}).train
    assert [learning_rate(train, step) for step in range(1, 7)] == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])


def test_epochs_become_steps_over_the_training_rows(tiller, tmp_path, chat_model):
    toml = write_method_project(tmp_path, chat_model, "sft", {"train.steps": None, "train.epochs": 1.5})
    tiller("run", toml, "--name", "run", set=["train.batch_size=5"])
    assert len(tiller.json("metrics", "run")) == 3
    tiller("resume", "run", set=["train.epochs=2"])
    assert len(tiller.json("metrics", "run")) == 4


def test_adams_betas_weigh_the_first_gradient(tiller, tmp_path, chat_model):
    changes = {"train.steps": 1, "train.adam_beta1": 0.5, "train.adam_beta2": 0.9}
    tiller("run", write_method_project(tmp_path, chat_model, "sft", changes), "--dir", tmp_path / "run")
    arrays = Session(tmp_path / "run").checkpoints.load(1).arrays
    name = next(name for name in arrays if "m/" in name and name.endswith("lora_b"))
    mean, square = np.array(arrays[name]), np.array(arrays[name.replace("m/", "v/")])
    assert np.abs(mean).max() > 0
    np.testing.assert_allclose((mean / 0.5) ** 2, square / 0.1, rtol=1e-4, atol=1e-20)
