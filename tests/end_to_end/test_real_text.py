"""SmolLM2-135M-Instruct, from the hub."""

import io
import json
from contextlib import redirect_stderr

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.core.events import Progress
from engine.host.device import compute_dtype
from engine.host.hub import download_model
from engine.models.load import load_policy
from engine.models.passes.logprobs import plain_logprobs, shared_prompt_logprobs
from engine.models.passes.training_mode import training_mode
from tests.builders.text import Recorder, bare_settings, trained_logits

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


def test_the_shared_prompt_gradient_equals_the_plain_one():
    policy = load_policy(bare_settings({"model.name": MODEL, "model.dtype": "float32"}), Control())
    policy.set_weights({name: w + 0.002 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    prompts = [policy.chat.encode(text).token_ids for text in ("Hi!", "What is the capital of France, please?")]
    completions = [[504, 3575, 282, 2], [7042, 2], [7042, 30, 2], [504, 3575, 282, 4649, 314]]
    weights = mx.array([[(-1) ** row] * len(each) + [0] * (5 - len(each)) for row, each in enumerate(completions)])

    def gradient(logprobs):
        with training_mode(policy.network):
            differentiate = nn.value_and_grad(
                policy.network, lambda: (logprobs(policy.network, prompts, completions, 0.7) * weights).sum()
            )
            return np.concatenate([np.ravel(part) for _, part in tree_flatten(differentiate()[1])])

    shared, plain = gradient(shared_prompt_logprobs), gradient(plain_logprobs)
    assert policy.backend.shares_prompts
    assert np.abs(shared - plain).max() < 1e-4 * np.abs(plain).max()


def test_short_answers_learns_and_its_adapter_loads_in_mlx_lm(tiller, tmp_path):
    run = tmp_path / "run"
    tiller("run", "short-answers", "--dir", run, set=["train.steps=20", "train.eval_every=0"])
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
        method = {{ name = "grpo", num_generations = 4, max_completion_length = 16 }}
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
