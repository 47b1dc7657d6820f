"""Sharing a prompt and its image, against the model's own forward pass over one whole sequence at a time."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_vlm.models.cache import KVCache

from engine.core.events import Notice
from engine.models.backend import FastPaths
from engine.models.load import load_policy
from engine.models.passes.training_mode import training_mode
from tests.builders.passes import micro_batch, sampled
from tests.builders.text import Recorder, bare_settings
from tests.builders.vision import TOKEN, writing

COMPLETIONS = [[20, 21, 22, 23, 24, 1], [1], [30, 31, 1], [27, 27], [40, 41, 42, 43], [35, 2]]
TEMPERATURE = 0.7


def trained_a_little(folder, changes=None, control=None):
    settings = bare_settings({"model.name": str(folder), "lora.rank": 4, "lora.vision": True} | (changes or {}))
    policy = load_policy(settings, control or Recorder(), with_images=True)
    # A fresh adapter is zero, and would hide half of the gradient.
    mx.random.seed(1)
    policy.set_weights({name: w + 0.05 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


def prompts_for(policy):
    """A wide image, no image, and a tall one."""
    shown = [("read.", [writing("ab", (160, 64))]), ("no image", []), ("and this one.", [writing("c", (64, 96))])]
    return [policy.chat.encode(text, images) for text, images in shown]


@pytest.fixture(scope="module")
def loaded(each_vision_model):
    control = Recorder()
    policy = trained_a_little(each_vision_model, control=control)
    assert policy.fast_paths.prompt_sharing, control.of(Notice)
    return policy


@pytest.fixture(params=["shared", "plain"])
def policy(request, loaded, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(loaded, "fast_paths", FastPaths())
    return loaded


def unbatched(policy, prompt, completion):
    network, inputs = policy.network, dict(prompt.image_inputs)
    for name in ("_position_ids", "_rope_deltas"):
        setattr(network.language_model, name, None)
    inputs.pop("attention_mask", None)
    logits = network(mx.array([[*prompt.token_ids, *completion]]), inputs.pop("pixel_values", None), **inputs).logits
    logits = logits[0, len(prompt) - 1 : -1] / TEMPERATURE
    is_banned = mx.array([token in policy.chat.image_tokens for token in range(logits.shape[-1])])
    return -nn.losses.cross_entropy(mx.where(is_banned, -1e4, logits), mx.array(completion))


def assert_same_gradient(policy, sides):
    prompts = prompts_for(policy)
    weights = [np.linspace(-1, 2 + row, len(each)).tolist() for row, each in enumerate(COMPLETIONS)]

    def objective(rows):
        return sum((row * mx.array(weight)).sum() for row, weight in zip(rows, weights, strict=True)), rows

    def fast():
        logprobs = policy.logprobs(micro_batch(prompts, COMPLETIONS), TEMPERATURE)
        return objective([logprobs[row, : len(each)] for row, each in enumerate(COMPLETIONS)])

    def plain():
        return objective([unbatched(policy, prompts[row // 2], each) for row, each in enumerate(COMPLETIONS)])

    with training_mode(policy.network):
        (_, fast_rows), fast_gradient = nn.value_and_grad(policy.network, fast)()
        (_, plain_rows), plain_gradient = nn.value_and_grad(policy.network, plain)()
    np.testing.assert_allclose(mx.concatenate(fast_rows), mx.concatenate(plain_rows), atol=1e-4)
    assert {name.startswith("language_model") for name, _ in tree_flatten(plain_gradient)} == sides
    for is_language in sides:
        fast_side, plain_side = (
            np.concatenate(
                [np.ravel(part) for name, part in tree_flatten(tree) if name.startswith("language_") == is_language]
            )
            for tree in (fast_gradient, plain_gradient)
        )
        assert np.abs(plain_side).max() > 1e-3
        assert np.abs(fast_side - plain_side).max() < 1e-4 * np.abs(plain_side).max()


@pytest.mark.slow
def test_logprobs_and_both_sides_gradients_equal_the_plain_ones(policy):
    assert_same_gradient(policy, sides={True, False})


def sample(policy, prompts, limit=12):
    return sampled(policy, prompts, range(len(prompts)), 3, TEMPERATURE, limit)


def test_sampling_reports_the_plain_logprobs(policy, monkeypatch):
    # With many end tokens, rows finish at different times and leave the batch.
    monkeypatch.setattr(policy.chat, "end_tokens", set(range(20, 38)))
    prompts = prompts_for(policy)
    samples = sample(policy, prompts)
    assert len({len(each.token_ids) for each in samples}) > 2
    for row, each in enumerate(samples):
        np.testing.assert_allclose(each.logprobs, unbatched(policy, prompts[row // 3], each.token_ids), atol=1e-4)


def test_image_tokens_cannot_be_sampled_even_when_the_model_wants_nothing_else(loaded, monkeypatch):
    prompt = prompts_for(loaded)[0]
    [slot] = {TOKEN["<image>"], TOKEN["<|image|>"], TOKEN["<|image_pad|>"]}.intersection(prompt.token_ids)
    head = loaded.network.language_model.lm_head
    biased = nn.Sequential(head, lambda logits: logits + 50 * (mx.arange(72) == slot))
    monkeypatch.setitem(loaded.network.language_model, "lm_head", biased)
    written = {token for each in sample(loaded, [prompt]) for token in each.token_ids}
    assert written
    assert written.isdisjoint({slot} | loaded.chat.image_tokens)
    assert loaded.chat.end_tokens.isdisjoint(loaded.chat.image_tokens)


@pytest.mark.parametrize(
    ("changes", "sides"),
    [
        ({"lora.vision": False}, {True}),
        ({"lora.language": False}, {False}),
        ({"lora.vision": False, "lora.rank": 0}, {True}),
        ({"lora.rank": 0}, {True, False}),
    ],
)
@pytest.mark.slow
def test_each_choice_of_layers_has_the_plain_gradient_with_features_from_the_cache(vision_model, changes, sides):
    policy = trained_a_little(vision_model, changes)
    sample(policy, prompts_for(policy), limit=1)
    policy.set_weights({name: 1.1 * weight for name, weight in policy.weights().items()})
    assert_same_gradient(policy, sides)


def test_the_reference_sees_through_the_starting_tower(vision_model):
    policy = trained_a_little(vision_model)
    untrained = load_policy(policy.settings, Recorder(), with_images=True)
    prompts = prompts_for(policy)
    before = policy.logprobs(micro_batch(prompts, COMPLETIONS), 1.0)
    with policy.as_reference():
        reference = policy.logprobs(micro_batch(prompts, COMPLETIONS), 1.0)
    np.testing.assert_allclose(
        reference, untrained.logprobs(micro_batch(prompts_for(untrained), COMPLETIONS), 1.0), atol=1e-5
    )
    assert not np.allclose(before, reference, atol=1e-2)
    np.testing.assert_array_equal(policy.logprobs(micro_batch(prompts, COMPLETIONS), 1.0), before)


def test_a_cache_that_cannot_be_batched_takes_the_plain_path_and_says_so(vision_model, monkeypatch):
    monkeypatch.delattr(KVCache, "merge")
    control = Recorder()
    policy = trained_a_little(vision_model, control=control)
    assert "plain path" in control.of(Notice)[-1].text
    assert all(each.finish for each in sample(policy, prompts_for(policy)))
