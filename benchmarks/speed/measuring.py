"""What every side reports, taken in the same way. Each is a process, given NAME WORK ROWS STEPS DTYPE."""

import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median

import engine  # noqa: F401 (loads the same BLAS for every side, before MLX)
from benchmarks.speed.works import WORKS, Work, package_of


@dataclass
class Trial:
    work: Work
    rows: Path
    # The first is a warm-up, and is not counted.
    steps: int
    dtype: str
    ends: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    phases: list[dict[str, float]] = field(default_factory=list)

    def step_done(self, completion_tokens: float) -> None:
        self.ends.append(time.perf_counter())
        self.tokens.append(completion_tokens)


def measure(sides: dict[str, Callable[[Trial], None]]) -> None:
    import mlx.core as mx

    # mlx-lm imports this extra wherever it is installed, which would count against the sides that run from a checkout.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    side, work, rows, steps, dtype = sys.argv[1:]
    trial = Trial(WORKS[work], Path(rows), int(steps) + 1, dtype)
    sides[side](trial)
    seconds = [later - earlier for earlier, later in pairwise(trial.ends)]
    phases, resident = trial.phases[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = {
        "seconds": median(seconds),
        "tokens": median(trial.tokens[1:]),
        "tokens_a_second": median(count / each for count, each in zip(trial.tokens[1:], seconds, strict=True)),
        "resident": resident * (1 if sys.platform == "darwin" else 1024),
        "phases": {name: median(each[name] for each in phases) for first in phases[:1] for name in first},
        "version": version(package_of(side)),
        "memory": mx.get_peak_memory(),
    }
    trial.rows.with_name("measured.json").write_text(json.dumps(found))
