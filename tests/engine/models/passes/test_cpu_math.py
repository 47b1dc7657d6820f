import mlx.core as mx
import pytest
from mlx import nn

from engine.host import device
from engine.models.passes.cpu_math import LEAST_NUMBERS, cpu_math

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
    "attention": lambda x: mx.fast.scaled_dot_product_attention(x, x[:, :, ::-1], x * x, scale=0.02, mask=None),
}
LEFT_ALONE = {
    "another axis": lambda x: mx.softmax(x, axis=1),
    "every axis": lambda x: mx.softmax(x),
    "half precision": lambda x: mx.exp(x.astype(mx.bfloat16)),
    "few numbers": lambda x: mx.exp(x[0, 0]),
    "a mask": lambda x: mx.fast.scaled_dot_product_attention(x, x, x, scale=0.1, mask="causal"),
    "fewer key heads": lambda x: mx.fast.scaled_dot_product_attention(x, x[:, :2], x[:, :2], scale=0.1),
}


def drawn(seed):
    device.prepare_device()
    return 3 * mx.random.normal((1, 4, LEAST_NUMBERS // 64, 32), key=mx.random.key(seed))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_mlxs_own_to_rounding(name):
    (value,), (gradient,) = mx.vjp(FUNCTIONS[name], [drawn(0)], [drawn(1)])
    with cpu_math():
        (quick_value,), (quick_gradient,) = mx.vjp(FUNCTIONS[name], [drawn(0)], [drawn(1)])
    assert not mx.array_equal(value, quick_value)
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
    with cpu_math():
        found = LEFT_ALONE[name](drawn(0))
    assert mx.array_equal(found, LEFT_ALONE[name](drawn(0)))
