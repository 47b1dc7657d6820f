import mlx.core as mx
import pytest

from engine.host import device


@pytest.mark.parametrize("on_cpu", [True, False])
def test_only_a_cpu_keeps_fewer_freed_buffers_at_the_peak_and_not_after_a_failure(monkeypatch, on_cpu):
    monkeypatch.setattr(device, "on_cpu", lambda: on_cpu)
    usual, limits = 1 << 28, []
    original = mx.set_cache_limit(usual)

    @device.at_peak_memory()
    def failing_pass():
        limits.append(mx.set_cache_limit(usual - on_cpu))
        raise MemoryError

    with pytest.raises(MemoryError):
        failing_pass()
    assert mx.set_cache_limit(original) == usual
    assert (limits[0] < usual) == on_cpu
