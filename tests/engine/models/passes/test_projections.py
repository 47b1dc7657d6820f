"""Fused projections against the libraries' own layers, with adapters that add something."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from engine.doctor.random_models import random_text_network
from engine.host.device import peak_bytes_of, prepare_device
from engine.models.passes.projections import FusedProjections
from engine.models.passes.training_mode import training_mode
from engine.models.weights.adapters import AdapterDropout
from engine.models.weights.precision import in_float32
from engine.models.weights.stacks import place_in_stack, stack_projections
from tests.builders.marks import slow_after
from tests.builders.text import ARCHITECTURES, SMALL

TOKENS = [[5, 9, 12, 7], [8, 8, 30, 4]]
QKV, MLP = {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}


def adapted(architecture="llama", packs=None, keys=None, use_dora=False, dtype=mx.float32):
    prepare_device()
    network = random_text_network({"model_type": architecture, **SMALL, **ARCHITECTURES[architecture]})
    network.set_dtype(dtype)
    if packs:
        nn.quantize(network, class_predicate=lambda name, _: name.endswith("_proj") and packs(name))
    network.freeze()
    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    linear_to_lora_layers(network, 2, parameters, use_dora)
    for layer in network.modules():
        if "lora_b" in layer:
            layer.lora_b, layer.dropout = 0.05 * mx.random.normal(layer.lora_b.shape), nn.Identity()
    mx.eval(network.eval().parameters())
    return network


def stack(network):
    """The last names of the layers that are then in a stack."""
    stack_projections(network, lambda: network(mx.array(TOKENS)))
    names = (name for name, layer in network.named_modules() if place_in_stack(layer))
    return {name.removesuffix(".linear").rpartition(".")[2] for name in names}


def results(network, with_checkpoints=False):
    with training_mode(network, with_checkpoints):
        _, gradient = nn.value_and_grad(network, lambda: mx.square(network(mx.array(TOKENS))).mean())()
    return {"logits": network(mx.array(TOKENS))} | dict(tree_flatten(gradient))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert mx.abs(found[name] - array).max() <= 1e-4 * mx.abs(array).max(), name


CASES = {
    "llama": ({}, QKV | MLP),
    "biases": ({"architecture": "qwen2"}, QKV | MLP),
    "packed": ({"architecture": "qwen2", "packs": lambda _: {"bits": 4, "group_size": 32}}, QKV | MLP),
    "v packed finer": (
        {"packs": lambda name: {"bits": 8 if "v_proj" in name else 4, "group_size": 32}},
        QKV - {"v_proj"} | MLP,
    ),
    "q and v adapted": ({"keys": ["self_attn.q_proj", "self_attn.v_proj"]}, QKV | MLP),
    "dora": ({"use_dora": True}, set()),
    "mxfp4": ({"packs": lambda _: {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, QKV | MLP),
    "experts": ({"architecture": "qwen3_moe"}, QKV),
    "gated delta": ({"architecture": "qwen3_5"}, QKV | MLP | {"in_proj_qkv", "in_proj_z"}),
}


@pytest.mark.parametrize("case", slow_after(6, list(CASES)))
def test_logits_and_gradients_are_the_libraries_own(case):
    options, stacked = CASES[case]
    network = adapted(**options)
    expected, weights = results(network), dict(tree_flatten(network.parameters()))
    assert stack(network) == stacked
    after = dict(tree_flatten(network.parameters()))
    assert after.keys() == weights.keys()
    assert all(mx.array_equal(after[name], weight) for name, weight in weights.items())
    with FusedProjections(network).applied():
        assert_same(results(network), expected)
        assert_same(results(network, with_checkpoints=True), expected)


def test_no_second_copy_of_the_weights_is_held():
    network = adapted()
    mx.synchronize()
    before = mx.get_active_memory()
    largest = 2 * network.layers[0].mlp.up_proj.linear.weight.nbytes
    assert peak_bytes_of(lambda: stack(network)) < 2.5 * largest
    assert mx.get_active_memory() - before < largest / 2


def test_weights_that_train_are_not_stacked():
    assert not stack(adapted().unfreeze())


def test_a_copy_with_other_weights_does_not_use_the_stack():
    stack(network := adapted())
    other = in_float32(network)
    other.layers[0].mlp.up_proj.linear.weight = 2 * other.layers[0].mlp.up_proj.linear.weight
    expected = results(other)
    with FusedProjections(other).applied():
        assert_same(results(other), expected)


def test_each_adapter_keeps_its_own_dropout_mask():
    stack(network := adapted())
    with AdapterDropout(network, 0.5).in_pass(0):
        expected = results(network)
        with FusedProjections(network).applied():
            assert_same(results(network), expected)


def test_decoding_in_half_precision_keeps_an_adapter_that_merging_would_lose():
    stack(network := adapted(dtype=mx.bfloat16))
    layer, x = network.layers[0].mlp.down_proj, mx.array([[[1, -1] + [0] * 62]], mx.bfloat16)
    # Two inputs cancel in the layer, which leaves only what the adapter adds.
    layer.linear.weight, layer.lora_b = mx.ones((64, 64), mx.bfloat16), 1e-3 * layer.lora_b
    assert not layer.fuse()(x).any()
    with FusedProjections(network, is_decoding=True).applied():
        found = layer(x)
    assert found.dtype == mx.bfloat16
    assert 0 < mx.abs(found - layer(x)).max() < 0.05 * mx.abs(layer(x)).max()
