"""A bfloat16 model whose first layer has scores of 2,048, against the same model in float32."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.doctor.tiny_runs import enlarge_scores, picture, tiny_settings, write_model
from engine.models.backend import FastPaths
from engine.models.load import load_policy
from engine.models.passes import attention
from engine.models.passes.logprobs import token_logprobs
from engine.models.passes.shared_prompt import read_common_prefix
from engine.models.passes.training_mode import training_mode
from engine.models.reward_model import last_hidden
from engine.models.vision.features import embed
from engine.models.weights.precision import in_float32
from engine.settings.loading import changed
from tests.builders.passes import micro_batch

TOKENS = np.random.default_rng(0).integers(9, 45, (6, 8)).tolist()
PROMPTS, REPLIES = [TOKENS[0] + TOKENS[1], TOKENS[0] + TOKENS[2][:5]], TOKENS[2:]


def policy_of(folder, architecture):
    write_model(folder / "model", "bfloat16", architecture)
    settings = tiny_settings(folder / "model", "bfloat16", architecture, "dpo")
    return load_policy(changed(settings, {"train.fast_paths": []}), Control(), architecture == "vision")


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return policy_of(tmp_path_factory.mktemp("large"), "large-scores")


def errors(network, compute):
    """Of the values with no gradient taken, and of the gradient, as shares of how much each varies."""
    found = []
    for each in (network, in_float32(network)):
        values = compute(each).astype(mx.float32)
        shares = mx.random.normal(values.shape, key=mx.random.key(0))
        with training_mode(each):
            _, tree = nn.value_and_grad(each, lambda own, by: (compute(own) * by).sum())(each, shares)
        found.append((np.array(values), np.concatenate([np.ravel(part) for _, part in tree_flatten(tree)])))
    return [np.std(narrow - wide) / np.std(wide) for narrow, wide in zip(*found, strict=True)]


def check_needs_float32_scores(monkeypatch, network, compute):
    assert max(errors(network, compute)) < 0.03
    monkeypatch.setattr(attention, "_with_float32_scores", lambda usual, *given, **named: usual(*given, **named))
    assert errors(network, compute)[1] > 0.1


@pytest.mark.parametrize("path", ["plain", "prompt_sharing", "common_prefix", "shared_cache", "packing"])
def test_on_every_path_of_a_text_model(policy, monkeypatch, path):
    paths = FastPaths() if path == "plain" else FastPaths(**{"prompt_sharing": True, path: True})

    def logprobs(network):
        batch = micro_batch(PROMPTS, REPLIES)
        batch.is_packed = paths.packing
        batch.prefix = read_common_prefix(network, TOKENS[0]) if paths.common_prefix else None
        return token_logprobs(policy.backend.for_probe(network)[0].outputs(batch, paths), mx.array(REPLIES), 1.0)

    check_needs_float32_scores(monkeypatch, policy.network, logprobs)


def test_in_a_reward_model(policy, monkeypatch):
    check_needs_float32_scores(monkeypatch, policy.network, lambda network: last_hidden(network, TOKENS))


@pytest.mark.slow
def test_in_a_vision_tower(tmp_path, monkeypatch):
    policy = policy_of(tmp_path, "vision")
    layer = policy.network.vision_model.encoder.layers[0].self_attn
    layer.q_proj, layer.k_proj = layer.q_proj.linear, layer.k_proj.linear
    enlarge_scores(layer)
    prompt = policy.chat.encode("read", [picture()])
    check_needs_float32_scores(monkeypatch, policy.network, lambda network: embed(network, prompt).embeddings_1TD)


@pytest.mark.parametrize(("takes_gradient", "expected"), [(False, (mx.bfloat16, True)), (True, (mx.float32, False))])
def test_where_a_fused_kernel_exists_only_a_gradient_widens_the_inputs(takes_gradient, expected):
    calls, x = [], mx.zeros((1, 1, 4, 64), mx.bfloat16)

    def kernel(usual, q, *others, force_fused=False, **named):
        calls.append((q.dtype, force_fused))
        return q

    with attention.wrapped_attention(kernel), attention.custom_attention(takes_gradient), attention.custom_attention():
        assert mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0).dtype == mx.bfloat16
    assert calls == [expected]
