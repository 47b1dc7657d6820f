import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.models.gated_delta import gated_delta_ops

from engine.core.control import Control
from engine.host.device import peak_bytes_of
from engine.models.load import load_policy
from engine.models.passes import gated_delta
from engine.models.passes.gated_delta import DELTA_CHUNK_TOKENS
from engine.models.passes.training_mode import training_mode
from tests.builders import text
from tests.builders.passes import micro_batch


@pytest.fixture
def policy(tmp_path, monkeypatch):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    monkeypatch.setitem(text.ARCHITECTURES, "qwen3_5", text.ARCHITECTURES["qwen3_5"] | heads)
    policy = load_policy(text.bare_settings({"model.name": str(text.write_model(tmp_path, "qwen3_5"))}), Control())
    policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


@pytest.mark.slow
def test_over_several_chunks_the_gradient_is_that_of_mlx_lms_loop_in_a_fraction_of_its_memory(policy):
    tokens = np.random.default_rng(0).integers(4, 40, (6, 2 * DELTA_CHUNK_TOKENS + 5)).tolist()
    batch = micro_batch(
        [tokens[0], tokens[1][:7]], [tokens[2], tokens[3][:3], tokens[4][:DELTA_CHUNK_TOKENS], tokens[5]]
    )
    gradients = []

    def differentiate():
        tree = nn.value_and_grad(policy.network, lambda: policy.logprobs(batch).sum())()[1]
        mx.eval(tree)
        gradients.append(np.concatenate([np.ravel(each) for _, each in tree_flatten(tree)]))

    with training_mode(policy.network):
        chunked_bytes = peak_bytes_of(differentiate)
    policy.network.train()
    assert chunked_bytes < peak_bytes_of(differentiate) / 4
    assert np.abs(gradients[0] - gradients[1]).max() < 1e-4 * np.abs(gradients[1]).max()


@pytest.mark.parametrize("kernel", ["right", "wrong"])
def test_mlxs_kernel_gives_the_forward_pass_only_if_it_is_right(monkeypatch, kernel):
    calls, update, factor = [], mx.fast.gated_delta_update, 1 if kernel == "right" else 2
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda q, *rest: calls.append(q) or update(factor * q, *rest))
    monkeypatch.setattr(gated_delta, "_is_one_operation", lambda _: True)
    monkeypatch.setattr(gated_delta, "_has_kernel", gated_delta._has_kernel.__wrapped__)
    shapes = [(2, 5, 1, 8), (2, 5, 1, 8), (2, 5, 2, 4), (2, 5, 2), (2, 5, 2), (2, 2, 4, 8)]
    arrays = [mx.random.uniform(0.1, 0.4, shape, key=mx.random.key(n)) for n, shape in enumerate(shapes)]
    mask = mx.arange(5) < mx.array([[5], [3]])
    cotangents = [arrays[2] * mask[..., None, None], arrays[5]]

    def results(rule):
        (output, state), gradients = mx.vjp(lambda *given: list(rule(*given, mask)), arrays, cotangents)
        return np.concatenate([np.ravel(each) for each in (output * cotangents[0], state, *gradients)])

    found = results(lambda *given: gated_delta.gated_delta(None, *given))
    np.testing.assert_allclose(found, results(gated_delta_ops), atol=1e-5)
    assert len(calls) == (2 if kernel == "right" else 1)
