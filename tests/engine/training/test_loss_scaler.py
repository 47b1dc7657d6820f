import math

import pytest

from benchmarks.float16 import gradient_errors
from engine.core.control import Control
from engine.core.events import Notice
from engine.methods.catalogue import METHODS
from engine.models.policy import Policy
from engine.settings.loading import load_settings
from engine.training.gradients import LossScaler
from sessions.store.session import Session
from tests.builders.responses import write_method_project
from tests.builders.text import GROUP_METHODS, Recorder, write_model_in, write_project

LANGUAGE_METHODS = [name for name, method in METHODS.items() if method.needs.model]
SIZES = (64, 32768, 1_000_000)


def float16_settings(folder, name, precision="float16", changes=None):
    changes = write_model_in(precision, folder / "model") | {"train.batch_size": 4} | (changes or {})
    if name in GROUP_METHODS:
        return load_settings(write_project(folder, "", changes | {"method.name": name}))
    return load_settings(write_method_project(folder, "", name, changes))


@pytest.mark.parametrize("name", LANGUAGE_METHODS)
@pytest.mark.slow
def test_the_gradient_is_within_two_percent_of_float32s_at_every_size(tmp_path, name):
    assert max(gradient_errors(float16_settings(tmp_path, name), SIZES)) < 0.02


@pytest.mark.parametrize(
    ("precision", "changes"),
    [("4-bit", {}), ("float16", {"lora.rank": 0}), ("float16", {"train.micro_batch_tokens": 16})],
    ids=["4-bit", "full weights", "divided groups"],
)
@pytest.mark.slow
def test_so_it_is_on_each_path_where_without_scaling_it_is_not(tmp_path, precision, changes):
    settings = float16_settings(tmp_path, "dapo", precision, changes)
    assert max(gradient_errors(settings, SIZES)) < 0.02
    assert gradient_errors(settings, SIZES[-1:], is_scaled=False)[0] > 0.1


@pytest.mark.slow
def test_an_overflow_costs_no_step_and_the_scale_is_resumed(tiller, tmp_path):
    toml = write_project(tmp_path, "", write_model_in("float16", tmp_path / "model") | {"train.eval_every": 0})
    tiller("run", toml, "--dir", tmp_path / "whole", set=["train.steps=3"])
    tiller("run", toml, "--dir", tmp_path / "split", set=["train.steps=2"])
    tiller("resume", tmp_path / "split", set=["train.steps=3"])
    metrics, _ = history = tiller.history(tmp_path / "whole")
    assert [row["updates"] for row in metrics] == [1] * 3
    assert tiller.history(tmp_path / "split") == history
    whole, split = (Session(tmp_path / run).checkpoints.load(3).values["loss_scaler"] for run in ("whole", "split"))
    assert whole == split
    assert (whole["scale"] < LossScaler().scale, whole["clean_updates"] > 2) == (True, True)


def test_a_loss_that_is_not_finite_leaves_the_scale_alone(build_method, tmp_path, monkeypatch):
    trainer, control = build_method("sft", write_model_in("float16", tmp_path / "model")), Recorder()
    trainer.step(Control())
    before, logprobs = trainer.state().values["loss_scaler"], Policy.logprobs
    monkeypatch.setattr(Policy, "logprobs", lambda *given: logprobs(*given) * math.nan)
    assert trainer.step(control).metrics["updates"] == 0
    assert "skipped" in control.of(Notice)[0].text
    assert trainer.state().values["loss_scaler"] == before


def test_the_scale_rises_again_after_clean_updates():
    scaler = LossScaler(1024.0)
    scaler.back_off_to(256.0)
    for _ in range(20):
        scaler.count_update()
    assert scaler.scale == 1024


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_types_with_a_wide_exponent_are_not_scaled(build_method, tmp_path, precision):
    assert "loss_scaler" not in build_method("sft", write_model_in(precision, tmp_path / "model")).state().values
