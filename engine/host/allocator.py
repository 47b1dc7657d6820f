"""Tunes glibc's allocator, which holds the arrays of MLX's CPU build and of NumPy."""

import ctypes
import sys

# From malloc.h, with what each is set to. glibc takes no higher threshold for mapping a block apart.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_OPTIONS = {_TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20, _MMAP_THRESHOLD: 32 << 20}


def keep_freed_memory() -> None:
    """glibc would give it back to the system after each pass, and the next would fault it in a page at a time."""
    if sys.platform == "linux":
        for option, value in _OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
