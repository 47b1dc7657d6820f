"""Puts the system's OpenBLAS in front of the unoptimised BLAS in MLX's Linux wheel."""

import ctypes
import functools
import sys

INSTALL_HINT = "Install OpenBLAS (Debian and Ubuntu: `apt-get install libopenblas0-pthread`)."


@functools.cache
def load_openblas() -> bool:
    """Whether MLX will multiply matrices on the CPU with OpenBLAS."""
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return False
    try:
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True
