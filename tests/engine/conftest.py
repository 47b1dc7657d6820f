import math

import pytest


@pytest.fixture(autouse=True)
def plain_arithmetic(monkeypatch):
    """The engine's results are checked in MLX's own arithmetic, which is what a Mac runs."""
    monkeypatch.setattr("engine.models.passes.cpu_math.LEAST_NUMBERS", math.inf)
    monkeypatch.setattr("engine.models.passes.cpu_decoding.CpuDecoding.applied", lambda _: lambda read: read)


@pytest.fixture(autouse=True)
def untimed_paths(monkeypatch):
    """A GPU tests the paths that it would otherwise take only once they were timed."""
    monkeypatch.setattr("engine.models.paths.keeps_fused_attention", lambda: False)
