"""The addition task: sums in five buckets, by the digits of each operand."""

import hashlib
from itertools import product

BUCKETS = ("1+1", "2+1", "1+2", "2+2", "3+1")
HELD_OUT_PER_BUCKET = 60

_OPERANDS = {"1": range(10), "2": range(10, 100), "3": range(100, 1000)}


def splits() -> dict[str, list[dict[str, str]]]:
    """Every sum, as `train` and `test`. Neither the student's warm-up nor a run trains on `test`."""
    train, test = [], []
    for bucket in BUCKETS:
        operands = product(*(_OPERANDS[digits] for digits in bucket.split("+")))
        rows = [{"prompt": f"{a}+{b}=", "answer": str(a + b), "bucket": bucket} for a, b in operands]
        # A hash gives the same split in every version of every library.
        rows.sort(key=lambda row: hashlib.sha256(row["prompt"].encode()).digest())
        test += rows[:HELD_OUT_PER_BUCKET]
        train += rows[HELD_OUT_PER_BUCKET:]
    return {"train": train, "test": test}
