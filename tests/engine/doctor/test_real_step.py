"""The memory estimate against the measured peak, and the doctor's report of it."""

from dataclasses import replace
from itertools import product

import mlx.core as mx
import pytest

from engine.core.control import Control
from engine.doctor.real_step import try_real_step
from engine.host.device import on_cpu, peak_bytes_of
from engine.models.load import load_policy
from engine.models.memory import costs
from engine.models.vision.features import embed
from engine.settings.loading import load_settings
from tests.builders import text
from tests.builders.text import bare_settings, write_model_in, write_project
from tests.builders.vision import VISION_ARCHITECTURES, write_vision_model, writing

LONG = {"method.max_completion_length": 24, "train.batch_size": 1, "method.beta": 0.0}


@pytest.fixture(autouse=True)
def deep_models(monkeypatch):
    """So that a pass outweighs all else."""
    monkeypatch.setitem(text.SMALL, "num_hidden_layers", 6)
    monkeypatch.setitem(text.SMALL, "intermediate_size", 192)


def ratio_of(tmp_path, precision, architecture, changes=None):
    toml = write_project(
        tmp_path, "", write_model_in(precision, tmp_path / "model", architecture) | LONG | (changes or {})
    )
    return try_real_step(load_settings(toml), Control())["ratio"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "precision"),
    [
        *product(["llama", "qwen3_5", "gemma3_text", "gpt2"], ["float32", "bfloat16"]),
        *product(["qwen3", "qwen3_moe", "mamba"], ["float32"]),
    ],
)
def test_the_estimate_is_near_the_peak_whether_the_architecture_is_known_or_measured(tmp_path, architecture, precision):
    assert 0.8 <= ratio_of(tmp_path, precision, architecture) <= 1.3


@pytest.mark.parametrize(
    "changes",
    [{"train.gradient_checkpointing": True}, {"train.micro_batch_tokens": 50}, {"lora.rank": 0}],
    ids=["checkpointed", "divided", "full weights"],
)
@pytest.mark.slow
def test_it_is_near_on_each_path(tmp_path, changes):
    assert 0.8 <= ratio_of(tmp_path, "float32", "llama", changes) <= 1.3


@pytest.mark.slow
def test_it_is_near_where_many_chunks_of_logits_outweigh_the_layers(tmp_path, monkeypatch):
    monkeypatch.setitem(text.SMALL, "vocab_size", 40_000)
    changes = {"method.max_completion_length": 48, "train.memory_budget_mb": 160}
    assert 0.8 <= ratio_of(tmp_path, "float32", "llama", changes) <= 1.3


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "4-bit"])
def test_the_doctor_catches_an_estimate_that_is_too_low(tiller, tmp_path, monkeypatch, precision):
    toml = write_project(tmp_path, "", write_model_in(precision, tmp_path / "model") | LONG)
    printed = tiller("doctor", "--train", toml).stdout
    assert f"in {precision}" in printed
    assert "Training works" in printed
    monkeypatch.setitem(costs.KNOWN_ARCHITECTURES, "llama", costs.Kept(language=0.1))
    assert "The memory estimate is only" in tiller("doctor", "--train", toml, status=1).stdout.partition("```")[2]


@pytest.mark.skipif(not on_cpu(), reason="only a CPU lacks the kernel")
def test_a_precision_that_the_device_cannot_run_is_named(tiller, tmp_path):
    toml = write_project(tmp_path, "", write_model_in("bfloat16", tmp_path / "model", "qwen3_moe"))
    for command in ("check", "run"):
        assert "Try model.dtype = float32" in tiller(command, toml, status=2).stderr


def test_a_measured_cost_is_kept_in_checkpoints(build_method, tmp_path):
    trainer = build_method("sft", model=text.write_model(tmp_path / "model", "gpt2"))
    state = trainer.state()
    trainer.restore(replace(state, values=state.values | {"bytes_per_token": 12345.0}))
    assert trainer.policy.budget.costs.per_token == 12345 != state.values["bytes_per_token"]


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
@pytest.mark.slow
def test_reading_a_towers_size_does_not_run_it(tmp_path, architecture, small_sam):
    policy = load_policy(
        bare_settings({"model.name": str(write_vision_model(tmp_path, architecture))}), Control(), True
    )
    prompt, sizes = policy.chat.encode("read.", [writing("ab", (256, 256))]), []
    reading = peak_bytes_of(lambda: sizes.append(policy.backend.tower_size(policy.network, prompt)))
    assert min(sizes[0].inputs, sizes[0].scores) > 0
    assert reading < peak_bytes_of(lambda: mx.eval(embed(policy.network, prompt).embeddings_1TD)) / 2


def test_the_doctor_says_what_it_cannot_try(tiller):
    assert "tiller doctor --train PRESET" in tiller("doctor", "addition", status=2).stderr
    assert "no model to try" in tiller("doctor", "--train", "gspo-lab", status=2).stderr
