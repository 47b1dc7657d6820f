"""How much a preset learns, and how fast: `python benchmarks/learning.py PRESET_OR_TOML [--seeds N] [--set KEY=VALUE]`.

Each seed is an ordinary headless run. Its held-out figures are printed before and after, as a Markdown table.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from engine.core.records import Metrics
from sessions.store.session import Session

_OWN_FIGURES = ("cer", "wer", "exact_match", "loss", "perplexity", "accuracy", "margin", "divergence")
_EPISODE_FIGURES = ("turns", "tool_calls", "valid_call_fraction")


def measure(source: str, seed: int, assignments: list[str]) -> dict[str, str]:
    options = [part for assignment in [f"seed={seed}", *assignments] for part in ("--set", assignment)]
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home) / "sessions" / "run"
        command = ["env", f"TILLER_HOME={home}", sys.executable, "-m", "tiller", "run", source, "--dir", str(folder)]
        started = time.perf_counter()
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        metrics, evaluations = list(Session(folder).metrics.rows()), list(Session(folder).evaluations.rows())
    before, after = _held_out(evaluations[0]), _held_out(evaluations[-1])
    groups = {name: bucket["groups"] for name, bucket in metrics[-1]["buckets"].items()}
    return {
        "seed": str(seed),
        **{name: f"{_shown(before[name])} → {_shown(after[name])}" for name in before},
        "groups by bucket": ", ".join(f"{count / sum(groups.values()):.0%}" for count in groups.values()),
        "s/step": f"{median(row['seconds'] for row in metrics):.2f}",
        "whole run, s": f"{seconds:.0f}",
    }


def _shown(figure: float | None) -> str:
    return "none" if figure is None else f"{figure:.3f}"


def _held_out(figures: Metrics) -> Metrics:
    own = {f"held-out {name}": figures[name] for name in _OWN_FIGURES if figures.get(name) is not None}
    if "reward" not in figures:
        return own
    own |= {name: figures[name] for name in _EPISODE_FIGURES if name in figures}
    passed = {f"pass@1 {name}": value for name, value in figures["pass_at_1"].items()}
    return {"reward": figures["reward"], **figures["rewards"], **own, "tokens": figures["length"], **passed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        row = measure(arguments.source, seed, arguments.assignments)
        if seed == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(row.values())} |", flush=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nPeak resident memory: {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
