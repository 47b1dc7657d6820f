import mlx.core as mx
import pytest

from engine.experiments.disco import trainer
from engine.host import device


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """MLX runs the update, whatever the device. Compiling on a CPU would take a minute, and a C++ compiler."""
    if device.on_cpu():
        mx.disable_compile()
    monkeypatch.setattr(trainer, "prepare_device", lambda: None)
    monkeypatch.setattr(device, "on_cpu", lambda: False)


@pytest.fixture(params=["mlx", "numpy"])
def either_library(request, monkeypatch):
    if request.param == "mlx":
        request.getfixturevalue("as_on_a_gpu")
    else:
        monkeypatch.setattr(device, "on_cpu", lambda: True)
