import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.host.device import peak_bytes_of
from engine.models.load import load_policy
from engine.models.passes.training_mode import DELTA_CHUNK_TOKENS, training_mode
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
