"""Random streams named by what they are for, so that no draw depends on the draws before it."""

import hashlib

import numpy as np

Key = tuple[int | str, ...]


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def stream(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(*key)))
