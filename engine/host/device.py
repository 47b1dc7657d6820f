"""The one place that knows which device MLX runs on, and what follows from it."""

import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import mlx.core as mx
import numpy as np
import psutil
from mlx import nn

from engine.host.allocator import keep_freed_memory, release_freed_memory
from engine.host.blas import load_openblas

# Completion lengths differ from step to step, so freed buffers rarely fit again and would pile up.
BUFFER_CACHE_BYTES = 1 << 30
# A new buffer costs a CPU less than it does Metal.
_CPU_BUFFER_CACHE_BYTES, _CPU_BUFFER_CACHE_BYTES_AT_PEAK = 1 << 26, 1 << 22
_LEAST_CPU_PASS_BYTES, _CPU_PASS_SHARE = 200e6, 0.2
_PACKED_CPU_PASS_BYTES = 1.6e9
# How much larger a network's error may be than one product's. Under TF32, 3e-4 has been seen to grow to 4e-3.
_ERROR_GROWTH = 50


def on_cpu() -> bool:
    return mx.default_device().type == mx.DeviceType.cpu


def device_name() -> str:
    return f"{'CPU' if on_cpu() else 'GPU'} ({mx.device_info().get('device_name', 'unnamed')})"


def lacks_fast_blas() -> bool:
    return on_cpu() and sys.platform == "linux" and not load_openblas()


def peak_memory_bytes() -> int:
    return int(mx.get_peak_memory())


def peak_bytes_of(work: Callable[[], object]) -> int:
    """The most that it adds to what MLX held before."""
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    work()
    mx.synchronize()
    return max(0, int(mx.get_peak_memory() - before))


@cache
def memory_limit_bytes() -> int:
    """What the device should be asked to hold. A Mac lets its GPU use only part of its memory."""
    info = {} if on_cpu() else mx.device_info()
    return int(
        info.get("max_recommended_working_set_size") or info.get("total_memory") or psutil.virtual_memory().total
    )


def useful_pass_bytes(weight_bytes: float, packs_rows: bool) -> float:
    """A GPU is faster the more a backward pass holds. A CPU gains little past a hundred tokens or so, unless the rows
    are packed: those bring no padding with them, and share only what is in one pass.
    """
    usual = max(_LEAST_CPU_PASS_BYTES, _CPU_PASS_SHARE * weight_bytes) if on_cpu() else math.inf
    return max(usual, _PACKED_CPU_PASS_BYTES) if packs_rows else usual


def attention_span_tokens(row_tokens: int) -> int:
    """How many queries of a packed row attend at once. A CPU pays for each score, and a GPU for each call."""
    least, most_spans = (64, 32) if on_cpu() else (256, 8)
    return max(least, math.ceil(row_tokens / most_spans))


def keeps_fused_attention() -> bool:
    """Until something else has been timed as quicker. A CPU has no fused kernel to keep."""
    return not on_cpu()


def bytes_worth_sharing() -> float:
    """How much of one layer's cache must be copies of prompts, for attention in two parts to beat MLX's in one.

    It has been measured only on a CPU. A GPU shares where it has been timed or told to, and then at any size.
    """
    return 0.25e6 if on_cpu() else 0


def prepare_device() -> None:
    mx.set_cache_limit(_CPU_BUFFER_CACHE_BYTES if on_cpu() else BUFFER_CACHE_BYTES)
    if on_cpu():
        keep_freed_memory()
        # Compiling there calls a C++ compiler, which takes seconds and may be absent.
        mx.disable_compile()
    else:
        from mlx_lm.utils import maybe_set_recommended_wired_limit  # Slow to import.

        mx.enable_compile()
        maybe_set_recommended_wired_limit()


@contextmanager
def at_peak_memory() -> Iterator[None]:
    """Around backward passes. Freed buffers that a CPU kept for reuse would come on top of the process's peak."""
    usual = mx.set_cache_limit(_CPU_BUFFER_CACHE_BYTES_AT_PEAK) if on_cpu() else None
    try:
        yield
    finally:
        if usual is not None:
            mx.set_cache_limit(usual)


def double_precision() -> AbstractContextManager[object]:
    """Where float64 can be computed. Metal has none."""
    return mx.stream(mx.cpu)


@contextmanager
def on_plain_cpu() -> Iterator[None]:
    """Where results are worked out to check another device's against."""
    mx.disable_compile()
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        prepare_device()


def float32_tolerance(usual: float) -> float:
    """`usual`, unless this device's float32 products are too coarse for it, as when TF32 has been turned on."""
    inputs, weight = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    layer, exact = nn.Linear(128, 128, bias=False), inputs.astype(np.float64) @ weight.T
    layer.weight = mx.array(weight)
    error = np.linalg.norm(np.array(layer(mx.array(inputs))) - exact) / np.linalg.norm(exact)
    return max(usual, _ERROR_GROWTH * float(error))


def release_thread() -> None:
    """A thread's last MLX call. Left to the thread's own teardown, this can abort a process that is exiting."""
    with suppress(RuntimeError):  # A GPU that has failed says so again.
        mx.synchronize()
    mx.clear_streams()
    release_freed_memory()


def summable(logits: mx.array) -> mx.array:
    """For MLX's cross-entropy, which a GPU adds up in float32, and a CPU in the logits' own type."""
    return logits.astype(mx.float32) if on_cpu() else logits


def compute_dtype(setting: str) -> mx.Dtype | None:
    """The type to cast a model to, or None to keep its checkpoint's. Only float32 reaches the CPU's BLAS."""
    if setting == "auto":
        return mx.float32 if on_cpu() else None
    return {"float32": mx.float32, "bfloat16": mx.bfloat16, "float16": mx.float16}[setting]
