"""The shared prompt and batched decoding, against one plain forward pass per sequence."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.events import Notice
from engine.models.load import load_policy
from engine.models.passes.training_mode import training_mode
from engine.sampling.decoding import draw_tokens
from tests.builders.passes import micro_batch, sampled
from tests.builders.text import ARCHITECTURES, Recorder, bare_settings, write_model

PROMPTS = [[1, 9, 4, 17, 30, 8, 21, 5, 6], [1], [1, 12, 13]]
COMPLETIONS = [[5, 6, 7, 8, 9, 2], [2], [20, 21, 2], [7, 7], [30, 31, 32, 33], [11, 3]]
TEMPERATURE = 0.7
# mlx-lm's Mamba lets padding into its state, which the check at load time finds.
CANNOT_SHARE = {"mamba"}


def moved_policy(folder, rank=4, control=None):
    policy = load_policy(bare_settings({"model.name": str(folder), "lora.rank": rank}), control or Recorder())
    # A fresh adapter is zero, and would hide half of the gradient.
    policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "4-bit", "full weights"])
def policy(request, tmp_path_factory):
    kind = request.param
    architecture = kind if kind in ARCHITECTURES else "llama"
    folder, control = write_model(tmp_path_factory.mktemp("model"), architecture, kind == "4-bit"), Recorder()
    loaded = moved_policy(folder, 0 if kind == "full weights" else 4, control)
    said_so = any("plain path" in notice.text for notice in control.of(Notice))
    assert said_so == (not loaded.fast_paths.prompt_sharing) == (kind in CANNOT_SHARE), control.of(Notice)
    return loaded


def unbatched(network, prompt, completion):
    logits = network(mx.array([prompt + completion]))[0, len(prompt) - 1 : -1] / TEMPERATURE
    return -nn.losses.cross_entropy(logits, mx.array(completion))


def test_after_the_shortest_prompts_logprobs_and_gradient_equal_the_plain_ones(policy):
    """`test_gradients.py` has longer ones."""
    prompts, completions = PROMPTS[1:], COMPLETIONS[2:]
    weights = [np.linspace(-1, 2 + row, len(each)).tolist() for row, each in enumerate(completions)]

    def objective(rows):
        return sum((row * mx.array(weight)).sum() for row, weight in zip(rows, weights, strict=True)), rows

    def fast():
        logprobs = policy.logprobs(micro_batch(prompts, completions), TEMPERATURE)
        return objective([logprobs[row, : len(each)] for row, each in enumerate(completions)])

    def plain():
        return objective([unbatched(policy.network, prompts[row // 2], each) for row, each in enumerate(completions)])

    with training_mode(policy.network):
        (_, fast_rows), fast_gradient = nn.value_and_grad(policy.network, fast)()
        (_, plain_rows), plain_gradient = nn.value_and_grad(policy.network, plain)()
    np.testing.assert_allclose(mx.concatenate(fast_rows), mx.concatenate(plain_rows), atol=1e-4)
    fast_gradient, plain_gradient = (
        np.concatenate([np.ravel(part) for _, part in tree_flatten(tree)]) for tree in (fast_gradient, plain_gradient)
    )
    assert np.abs(plain_gradient).max() > 0.01
    assert np.abs(fast_gradient - plain_gradient).max() < 1e-4 * np.abs(plain_gradient).max()


def sample(policy, prompts, keys, limit=24):
    return sampled(policy, prompts, keys, 4, TEMPERATURE, limit)


def test_sampling_reports_the_plain_logprobs_at_its_temperature(policy):
    for row, each in enumerate(sample(policy, PROMPTS, "abc")):
        expected = unbatched(policy.network, PROMPTS[row // 4], each.token_ids)
        np.testing.assert_allclose(each.logprobs, expected, atol=1e-4)


def test_a_sample_does_not_depend_on_its_batch(chat_model):
    policy = moved_policy(chat_model)
    together, alone = sample(policy, PROMPTS, "abc")[8:], sample(policy, PROMPTS[2:], "c")
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]


def test_each_prompt_runs_once_and_all_completions_decode_together(chat_model, monkeypatch):
    policy = moved_policy(chat_model)
    shapes, call = [], type(policy.network).__call__

    def recording(network, inputs, **options):
        shapes.append(inputs.shape)
        return call(network, inputs, **options)

    monkeypatch.setattr(type(policy.network), "__call__", recording)
    sample(policy, PROMPTS, "abc", limit=2)
    assert shapes == [(3, 8), (12, 1), (12, 1)]
    shapes.clear()
    policy.logprobs(micro_batch(PROMPTS, COMPLETIONS), TEMPERATURE)
    assert shapes == [(3, 8), (6, 6)]


def test_logits_of_the_prompt_are_never_computed(chat_model):
    policy, vocabulary = moved_policy(chat_model), 100_000
    policy.network.lm_head = nn.Linear(64, vocabulary, bias=False)
    policy.network.lm_head.freeze()
    mx.eval(policy.network.parameters())
    prompt = [5] * 300
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(
        nn.value_and_grad(policy.network, lambda: policy.logprobs(micro_batch([prompt], COMPLETIONS[:2]), 1.0).sum())()
    )
    assert mx.get_peak_memory() - before < len(prompt) * vocabulary * 4


def test_generation_stops_at_each_end_token_and_keeps_it(chat_model):
    samples = sample(moved_policy(chat_model), PROMPTS * 3, "abcdefghi", limit=30)
    assert {each.token_ids[-1] for each in samples if each.finish == "stop"} == {2, 3}
    assert {len(each.token_ids) for each in samples if each.finish == "length"} == {30}
    assert not any({2, 3} & set(each.token_ids[:-1]) for each in samples)


def test_tokens_are_drawn_in_proportion():
    chances, draws = np.array([0.5, 0, 0.25, 0.05, 0, 0.2, 0]), 40_000
    uniforms = np.random.default_rng(0).random((draws, 2), np.float32)
    uniforms[:2] = [[0, 0], [np.nextafter(np.float32(1), 0)] * 2]
    logits = mx.broadcast_to(2 * mx.log(mx.array(chances)), (draws, 7))
    tokens, logprobs, entropy = map(np.array, draw_tokens(logits, 2.0, mx.array(uniforms)))
    np.testing.assert_allclose(np.bincount(tokens, minlength=7) / draws, chances, atol=0.01)
    np.testing.assert_allclose(np.exp(logprobs), chances[tokens], rtol=1e-5)
    assert chances[tokens].all()
    assert entropy[0] == pytest.approx(1.16482, abs=1e-4)
    assert draw_tokens(logits[:1], 0.0, mx.array(uniforms[:1]))[0].item() == 0
