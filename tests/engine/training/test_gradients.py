"""Chunked logits, divided groups and checkpointing, against one plain pass for each sequence."""

from contextlib import closing

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.host.device import peak_bytes_of, prepare_device
from engine.learners.batch import LossOutput
from engine.learners.planning import plan_passes
from engine.methods.base import Sampling
from engine.models.load import load_policy
from engine.models.memory import budget
from engine.models.passes.training_mode import training_mode
from engine.models.vision.features import embed
from engine.models.vision.passes import plain_logits
from engine.sampling.decoding import Sample, decode
from engine.settings.loading import changed
from engine.tokens.micro_batch import per_token
from engine.trainer import build_trainer
from engine.training.gradients import accumulate
from tests.builders import text as builders
from tests.builders import vision as vision_builders
from tests.builders.passes import micro_batch, sequences_of
from tests.builders.text import bare_settings, project_settings, write_model
from tests.builders.vision import write_vision_model, writing

COMPLETIONS = [[25, 26, 27, 28, 29, 2], [2], [20, 21, 2], [27, 27]]
TEMPERATURE = 0.7
TEXT = {name: (name, {}) for name in builders.ARCHITECTURES} | {
    "4-bit": ("llama", {}),
    "full weights": ("llama", {"lora.rank": 0}),
    "tied and capped": ("gemma2", {"lora.rank": 0}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(budget.Budget, "chunk_tokens", 3)


def policy_of(folder, changes, with_images=False):
    policy = load_policy(bare_settings({"model.name": str(folder), "lora.rank": 4} | changes), Control(), with_images)
    policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


def flat(gradient):
    return np.concatenate([np.ravel(part) for _, part in sorted(tree_flatten(gradient))])


def shares(completion):
    return np.linspace(-1, completion[0] / 16, len(completion)).tolist()


def check_against(policy, prompts, plain_row):
    def plain():
        losses = (
            -nn.losses.cross_entropy(plain_row(prompt, each) / TEMPERATURE, mx.array(each)) * mx.array(shares(each))
            for prompt in prompts
            for each in COMPLETIONS
        )
        return sum(each.sum() for each in losses)

    def measure(batch):
        return LossOutput((policy.logprobs(batch, TEMPERATURE) * per_token(map(shares, batch.targets))).sum())

    with training_mode(policy.network):
        loss, expected = nn.value_and_grad(policy.network, plain)()
    expected, usual = flat(expected), policy.settings
    groups = [sequences_of(prompt, COMPLETIONS) for prompt in prompts]
    for tokens, checkpointing, after_sampling in [(999, True, False), (7, False, True), (7, True, False)]:
        policy.configure(
            changed(usual, {"train.micro_batch_tokens": tokens, "train.gradient_checkpointing": checkpointing})
        )
        samples = [Sample((row,)) for row in range(2 * len(prompts))]
        prefixes = (
            decode(policy, [group[0].prompt for group in groups], samples, Sampling(1.0, 3)) if after_sampling else {}
        )
        batches = plan_passes(policy.budget, groups)
        assert any(batch.is_piece for batch in batches) == (tokens == 7 and policy.fast_paths.prompt_sharing)
        total = accumulate(policy, batches, measure, Control(), prefixes)
        assert total.loss == pytest.approx(float(loss), rel=1e-4)
        assert np.abs(flat(total.by_weight) - expected).max() < 2e-4 * np.abs(expected).max(), (tokens, checkpointing)


@pytest.mark.parametrize("kind", TEXT)
@pytest.mark.slow
def test_a_text_models_gradient(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(builders.ARCHITECTURES, "gemma2", {"final_logit_softcapping": 2.0})
    policy = policy_of(write_model(tmp_path, TEXT[kind][0], kind == "4-bit"), TEXT[kind][1])
    assert policy.backend.output_head.path

    def plain_row(prompt, completion):
        return policy.network(mx.array([prompt + completion]))[0, len(prompt) - 1 : -1]

    check_against(policy, [[1, 9, 4, 17, 30, 8, 21, 5, 6], [1, 12, 13], [1]], plain_row)


@pytest.mark.parametrize("architecture", vision_builders.VISION_ARCHITECTURES)
@pytest.mark.slow
def test_a_vision_models_gradient(tmp_path, architecture, small_sam):
    policy = policy_of(write_vision_model(tmp_path, architecture), {"lora.vision": True}, with_images=True)
    assert policy.backend.output_head.path

    def plain_row(prompt, completion):
        logits = plain_logits(policy.network, prompt, embed(policy.network, prompt), mx.array([[*completion, 25]]))
        return policy.allowed(logits)[0, :-1]

    check_against(policy, [policy.chat.encode("read.", [writing("ab")])], plain_row)


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.slow
def test_memory_never_holds_tokens_times_vocabulary(tmp_path, monkeypatch, rank):
    monkeypatch.setitem(builders.SMALL, "vocab_size", vocabulary := 20_000)
    monkeypatch.setattr(budget.Budget, "chunk_tokens", 32)
    policy, completions = policy_of(write_model(tmp_path), {"lora.rank": rank}), [[5] * 50] * 20
    with training_mode(policy.network):
        gradient = nn.value_and_grad(
            policy.network, lambda: policy.logprobs(micro_batch([[1, 5]], completions), 1.0).sum()
        )
        assert peak_bytes_of(lambda: mx.eval(gradient())) < 1000 * vocabulary * 4


@pytest.mark.slow
def test_each_way_of_saving_memory_saves_it_and_changes_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr(budget.Budget, "chunk_tokens", 999)
    monkeypatch.setitem(builders.SMALL, "num_hidden_layers", 12)
    model, peaks, results = write_model(tmp_path / "model"), [], []
    large = {"method.num_generations": 16, "method.max_completion_length": 24, "train.batch_size": 1}
    for changes in ({}, {"train.gradient_checkpointing": True}, {"train.memory_budget_mb": 2}):
        settings = project_settings(tmp_path / "project", model, large | changes)
        with closing(build_trainer(settings, Control())) as trainer:
            peaks.append(peak_bytes_of(lambda: results.append(trainer.step(Control()))))
    assert max(peaks[1:]) < peaks[0] / 2
    for result in results[1:]:
        assert [each.token_ids for each in result.groups[0].rollouts] == [
            each.token_ids for each in results[0].groups[0].rollouts
        ]
        assert result.metrics["grad_norm"] == pytest.approx(results[0].metrics["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_compiled_sampling_and_updates_give_the_plain_ones(tmp_path, chat_model):
    """A GPU compiles them. A CPU can too, slowly."""
    norms = []
    for compile_too in (mx.disable_compile, mx.enable_compile):
        settings = project_settings(tmp_path, chat_model, {"train.warmup_steps": 3, "method.max_completion_length": 2})
        with closing(build_trainer(settings, Control())) as trainer:
            compile_too()
            start, steps = trainer.state(), [trainer.step(Control())]
            trainer.restore(start)
            trainer.configure(changed(settings, {"train.weight_decay": 5.0}))
            steps += [trainer.step(Control()) for _ in range(2)]
        norms.append([step.metrics[name] for step in steps for name in ("grad_norm", "weight_change", "entropy")])
    prepare_device()
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)
