"""For small networks written once for both MLX and NumPy: MLX runs them on a GPU, and NumPy on a CPU.

MLX's CPU build takes `exp` and `tanh` one number at a time, and hands every operation to another thread. That is
nothing beside a language model's matrix products, and most of the time of a network of a million weights.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from engine.host import device

# MLX's or NumPy's. NumPy makes float64 of whatever is not told its type, so such code names its types.
type Array = Any


def library_of(array: Array) -> Any:
    return mx if isinstance(array, mx.array) else np


def in_quicker_library[**Given, Result](
    function: Callable[Given, Result], compiles: bool = False
) -> Callable[Given, Result]:
    """It takes trees of MLX's arrays, and gives that library's. On a GPU nothing is evaluated or read."""
    on_gpu: Callable[Given, Result] = mx.compile(function) if compiles else function

    @wraps(function)
    def call(*given: Given.args, **named: Given.kwargs) -> Result:
        if not device.on_cpu():
            return on_gpu(*given, **named)
        given, named = tree_map(np.asarray, (given, named))  # Views, not copies.
        with np.errstate(all="ignore"):  # As in MLX, what is not finite is for the caller to find.
            return function(*given, **named)

    return call
