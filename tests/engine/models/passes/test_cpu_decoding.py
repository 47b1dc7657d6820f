import mlx.core as mx
import pytest
from mlx import nn

from engine.models.passes.cpu_decoding import CpuDecoding


@pytest.fixture(autouse=True)
def plain_arithmetic():
    """In place of the fixture that turns it off."""


def rope(x, dims=16, **changes):
    named = {"traditional": False, "base": 100.0, "scale": 1.0, "offset": mx.array([3, 900])} | changes
    return mx.fast.rope(x, dims, **named)


FUNCTIONS = [
    rope,
    lambda x: rope(x, offset=mx.array([4, 900])),
    lambda x: rope(x, offset=7),
    lambda x: rope(x, dims=8),
    lambda x: rope(x, traditional=True, scale=0.5),
    lambda x: rope(x, base=None, freqs=mx.arange(1.0, 9.0)),
    lambda x: rope(x, base=None, freqs=mx.arange(2.0, 10.0)),
    lambda x: rope(x.swapaxes(1, 2)),
    lambda x: mx.fast.rms_norm(x, mx.arange(16.0), 0.5),
    lambda x: mx.fast.rms_norm(x[:, 0], mx.arange(16.0), 1e-5),
    lambda x: mx.fast.rms_norm(x.swapaxes(1, 2), mx.arange(16.0), 1e-5),
    lambda x: mx.fast.rms_norm(x, None, 1e-5),
    lambda x: nn.silu(100 * x),
]


def test_layers_with_different_arguments_each_get_mlxs_own_results():
    x = mx.random.normal((2, 3, 1, 16), key=mx.random.key(0))
    with CpuDecoding().applied():
        found = [function(x) for function in FUNCTIONS]
    for number, function in enumerate(FUNCTIONS):
        assert mx.allclose(found[number], function(x), atol=1e-5), number
