import mlx.core as mx
import pytest
from mlx import nn

from engine.host import device
from engine.models.passes.cpu_math import LEAST_NUMBERS, cpu_math
from engine.models.passes.cpu_tower import cpu_tower

pytestmark = pytest.mark.skipif(not device.on_cpu(), reason="A GPU keeps MLX's own kernels.")


@pytest.fixture(autouse=True)
def plain_arithmetic():
    """In place of the fixture that turns it off."""


FUNCTIONS = {
    "exp": lambda x: mx.exp(x),
    "silu": lambda x: nn.silu(x),
    "gelu": lambda x: nn.gelu_approx(x),
    "gelu layer": lambda x: nn.GELU("precise")(x),
    "softmax": lambda x: mx.softmax(x, axis=-1, precise=True),
    "cross-entropy": lambda x: x * mx.fast.cross_entropy(x, mx.zeros(x.shape[:-1], mx.int32))[..., None],
    "attention": lambda x: attention(x, x, mask=None),
    "causal attention": lambda x: attention(x, x[:, :2, 9:], mask=None) + attention(x, x[:, :2], mask="causal"),
    "masked attention": lambda x: attention(x, x[:, :2], mask=drawn(2)[:, :, :, :1].swapaxes(2, 3) > 0),
    "rope": lambda x: nn.RoPE(32)(x, offset=3) + nn.RoPE(32)(x, offset=4) + nn.RoPE(32, base=99)(x, offset=4),
    "rope by row": lambda x: nn.RoPE(32)(x.swapaxes(0, 1), offset=mx.array([5, 0, -2, 7])).swapaxes(0, 1),
}
LEFT_ALONE = {
    "another axis": lambda x: mx.softmax(x, axis=1),
    "every axis": lambda x: mx.softmax(x),
    "half precision": lambda x: mx.exp(x.astype(mx.bfloat16)),
    "few numbers": lambda x: mx.exp(x[0, 0]),
    "an added mask": lambda x: attention(x, x, mask=x[..., :1].swapaxes(2, 3)),
    "sinks": lambda x: attention(x, x, sinks=x[0, :, 0, 0]),
    "rope in neighbouring pairs": lambda x: nn.RoPE(32, traditional=True)(x),
    "rope of part of a head": lambda x: nn.RoPE(16)(x),
}


def attention(queries, keys, **named):
    return mx.fast.scaled_dot_product_attention(queries, keys[..., ::-1], keys * keys, scale=0.02, **named)


def drawn(seed):
    device.prepare_device()
    return 3 * mx.random.normal((1, 4, LEAST_NUMBERS // 64, 32), key=mx.random.key(seed))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_mlxs_own_to_rounding(name):
    (value,), (gradient,) = mx.vjp(FUNCTIONS[name], [drawn(0)], [drawn(1)])
    with cpu_math():
        (quick_value,), (quick_gradient,) = mx.vjp(FUNCTIONS[name], [drawn(0)], [drawn(1)])
    assert not mx.array_equal(value, quick_value) or "rope" in name
    for usual, quick in ((value, quick_value), (gradient, quick_gradient)):
        assert mx.linalg.norm(usual - quick) < 2e-6 * mx.linalg.norm(usual)


@pytest.mark.parametrize("name", ["silu", "gelu", "softmax"])
def test_very_large_inputs_overflow_nothing(name):
    x = 1e4 * drawn(0)
    with cpu_math():
        (value,), (gradient,) = mx.vjp(FUNCTIONS[name], [x], [drawn(1)])
    assert mx.allclose(value, FUNCTIONS[name](x), atol=1e-5)
    assert mx.isfinite(gradient).all()


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_calls_reach_mlx(name):
    with cpu_math(), cpu_tower():
        found = LEFT_ALONE[name](drawn(0))
    assert mx.array_equal(found, LEFT_ALONE[name](drawn(0)))


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize("name", ["gelu", "gelu layer", "attention", "causal attention"])
def test_a_frozen_tower_gives_mlxs_values_and_leaves_its_input_alone(name, size):
    x = (size * drawn(0)).swapaxes(2, 3).reshape(2, 2, 32, -1).swapaxes(2, 3)
    before = x.tolist()
    with cpu_tower():
        found = FUNCTIONS[name](x)
    usual = FUNCTIONS[name](x)
    assert mx.linalg.norm(usual - found) < 2e-6 * size * mx.linalg.norm(usual)
    assert x.tolist() == before
