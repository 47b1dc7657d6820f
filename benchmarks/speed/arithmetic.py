"""The least time that a step's matrix products can take here: `python -m benchmarks.speed.arithmetic WORK…`.

It takes the works of given responses, and `disco` for a step of `disco-cartpole`. A token that rows have in common is
counted once, and the speed is the best of a few large float32 products.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.measuring import Trial
from benchmarks.speed.ours import settings_of
from benchmarks.speed.works import RANK, WORKS, write_rows
from engine.checking.rows import measure_rows
from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.experiments.disco.agent import new_agent
from engine.experiments.disco.weights import LIFETIME, SHAPES
from engine.host.arrays import in_quicker_library
from engine.models.costs import linear_shapes
from engine.policies.choice import load_policy
from engine.tokens.micro_batch import MicroBatch

_SIDE, _TRIES = 2048, 5
_DISCO = "disco"


def multiplications_a_second(product: Callable[[Any], Any]) -> float:
    import mlx.core as mx  # After the engine, which loads its BLAS.

    square, seconds = mx.array(np.ones((_SIDE, _SIDE), np.float32)), []
    for _ in range(_TRIES):
        started = time.perf_counter()
        mx.eval(product(square))
        seconds.append(time.perf_counter() - started)
    return _SIDE**3 / min(seconds)


def of_given_responses(name: str) -> float:
    """Frozen weights are met going forwards and backwards, an adapter three times, and a reference forwards only."""
    work, control = WORKS[name], Control()
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_of(Trial(work, write_rows(work, 1, Path(folder)), 1, "float32"))
        policy = load_policy(settings, control)
        rows = load_dataset(settings.pinned_data, control, settings.method).train
        groups = [row.responses for row in measure_rows(policy.chat, settings, rows.examples, rows.indices)]
    batch, costs = MicroBatch(groups), policy.budget.costs
    shapes, packing, reference = linear_shapes(*policy.network.layers), batch.packing, settings.method.needs.reference
    frozen = len(packing.tokens) * sum(outputs * inputs for outputs, inputs in shapes)
    frozen += sum(batch.scored_targets) * costs.hidden * costs.vocabulary
    adapter = len(packing.tokens) * RANK * sum(map(sum, shapes))
    attention = 2 * costs.hidden * costs.attention_layers * sum(position + 1 for position in packing.positions)
    return (2 + reference) * frozen + (3 + reference) * attention + 3 * adapter


def of_disco(rows: int = 32 * 8, actions: int = 2) -> float:
    """The agent and its target go forwards for every action, and the agent backwards for the one taken."""
    sizes = {name: w.size for name, w in new_agent(4, actions, [512, 512], 128, 128, 0).items() if w.ndim == 2}
    of_action = sum(size for name, size in sizes.items() if name.startswith(("z", "q", "next_policy")))
    once = sum(sizes.values())
    rule = sum(
        np.prod(shape) for name, shape in SHAPES.items() if name not in ("lstm/linear", f"{LIFETIME}/lstm/linear")
    )
    return rows * float(2 * (once + (actions - 1) * of_action) + 2 * once + rule)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.arithmetic", description=__doc__)
    known = [name for name, work in WORKS.items() if work.method in ("sft", "dpo")]
    parser.add_argument("works", nargs="+", choices=[*known, _DISCO])

    def squared(matrix: Any) -> Any:
        return matrix @ matrix

    for name in parser.parse_args().works:
        count = of_disco() if name == _DISCO else of_given_responses(name)
        speed = multiplications_a_second(in_quicker_library(squared) if name == _DISCO else squared)
        print(f"{name}: {2 * count / 1e9:.1f} GFLOP at {2 * speed / 1e9:.0f} GFLOP/s is {count / speed:.3g} s")


if __name__ == "__main__":
    main()
