"""SmolLM2-135M-Instruct, from the hub."""

import io
import json
from contextlib import closing, redirect_stderr
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from engine.core.control import Control
from engine.core.events import Progress
from engine.host.device import compute_dtype
from engine.host.hub import download_model
from engine.learners.planning import plan_passes
from engine.models.backend import FastPaths
from engine.trainer import build_trainer
from tests.builders.plain import check_against_a_plain_pass, step_with_gradient
from tests.builders.text import Recorder, project_settings, trained_logits

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class AppsStderr(io.StringIO):
    def fileno(self):
        return -1


def test_a_download_reports_its_progress_and_writes_nothing_to_the_terminal(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    control, stderr = Recorder(), AppsStderr()
    with redirect_stderr(stderr):
        folder = download_model(MODEL, ["*.safetensors"], control)
    assert (folder / "model.safetensors").resolve().is_relative_to(tmp_path)
    assert any(0 < event.done < event.total for event in control.of(Progress))
    assert "it/s" not in capfd.readouterr().err + stderr.getvalue()


def test_a_steps_gradient_on_the_fast_paths_equals_the_plain_one(tmp_path, monkeypatch):
    """The prompts have a common prefix, and each group is divided into pieces that attend to a shared cache."""
    changes = {"model.dtype": "float32", "method.beta": 0.0, "method.num_generations": 3, "train.micro_batch_tokens": 8}
    changes |= {"data.system": "Answer in a few plain words. " * 5, "method.max_completion_length": 4}
    changes["train.fast_paths"] = ["prompt_sharing", "common_prefix", "shared_cache"]
    with closing(build_trainer(project_settings(tmp_path, MODEL, changes), Control())) as trainer:
        policy = trainer.policy
        policy.budget = replace(policy.budget, least_shared_bytes=0)
        batch, gradient, _ = step_with_gradient(trainer, monkeypatch, spread=0.002)
        assert policy.fast_paths == FastPaths(prompt_sharing=True, common_prefix=True, shared_cache=True)
        parts = plan_passes(policy.budget, batch.sequences)
        assert all(part.is_piece for part in parts)
        assert policy.common_prefix_of(parts)
        check_against_a_plain_pass(policy, batch, gradient)


def test_short_answers_learns_and_its_adapter_loads_in_mlx_lm(tiller, tmp_path):
    run = tmp_path / "run"
    tiller("run", "short-answers", "--dir", run, set=["train.steps=12", "train.eval_every=0"])
    before, after = (tiller.json("eval", run, *step)[0]["reward"] for step in (("--step", 0), ()))
    assert after > before + 0.15
    tiller("export", run, "--to", tmp_path / "adapter")
    network, tokenizer = mlx_lm.load(MODEL, adapter_path=str(tmp_path / "adapter"))
    if dtype := compute_dtype("auto"):
        network.set_dtype(dtype)
    tokens = [tokenizer.encode("What is the capital of Peru?")]
    np.testing.assert_allclose(network(mx.array(tokens)).astype(mx.float32), trained_logits(run, tokens), atol=1e-4)


def test_grpo_runs_on_gsm8k_with_no_mapping_and_resumes_exactly(tiller, tmp_path, shared_inputs):
    source = shared_inputs / "gsm8k.jsonl"
    (tmp_path / "run.toml").write_text(f"""
        model.name = "{MODEL}"
        data.source = "{source}"
        method = {{ name = "grpo", num_generations = 4, max_completion_length = 16, beta = 0.04 }}
        train = {{ steps = 2, batch_size = 1, eval_every = 0, learning_rate = 1e-4 }}
        rewards = [{{ name = "final_number" }}, {{ name = "length", max_length = 10 }}]
    """)
    tiller("run", tmp_path / "run.toml")
    tiller("run", tmp_path / "run.toml", set=["train.steps=1"])
    tiller("resume", set=["train.steps=2"])
    metrics, rollouts = tiller.history("run-1")
    assert tiller.history("run-2") == (metrics, rollouts)
    assert metrics[1]["kl"] > 0
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    assert all({"question": row["prompt"], "answer": row["answer"]} in rows for row in rollouts)
