"""What every side reports, taken in the same way. Each is a process, given NAME WORK ROWS STEPS DTYPE."""

import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import engine  # noqa: F401 (loads the same BLAS for every side, before MLX)
from benchmarks.speed.works import WORKS, Work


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

    side, work, rows, steps, dtype = sys.argv[1:]
    trial = Trial(WORKS[work], Path(rows), int(steps) + 1, dtype)
    sides[side](trial)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found = {
        "version": version(side),
        "seconds": (trial.ends[-1] - trial.ends[0]) / int(steps),
        "tokens": fmean(trial.tokens[1:]),
        "memory": mx.get_peak_memory(),
        "resident": resident,
        "phases": {name: fmean(each[name] for each in trial.phases[1:]) for each in trial.phases[:1] for name in each},
    }
    trial.rows.with_name("measured.json").write_text(json.dumps(found))
