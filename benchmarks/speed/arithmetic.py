"""The least time that a step's matrix products can take here: `python -m benchmarks.speed.arithmetic WORK…`.

It takes the works of `benchmarks.speed`, and `disco` for a step of `disco-cartpole`. A token that rows have in common
is counted once. The speed is the best of a few large float32 products, and the bandwidth the best of a few products of
a vector with a matrix that no cache holds.
"""

import argparse
import json
import operator
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.measuring import Trial
from benchmarks.speed.ours import settings_of
from benchmarks.speed.works import RANK, TILLER, WORKS, Work, write_rows
from engine.checking.rows import MeasuredRow, measure_rows
from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.experiments.disco.agent import new_agent
from engine.experiments.disco.weights import LIFETIME, SHAPES
from engine.host.arrays import in_quicker_library
from engine.models.load import load_policy
from engine.models.memory.costs import linear_shapes
from engine.models.passes.shared_prompt import common_tokens
from engine.models.policy import Policy
from engine.models.weights.names import LANGUAGE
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


def bytes_a_second() -> float:
    import mlx.core as mx

    weight, seconds = mx.array(np.ones((64 * _SIDE, _SIDE), np.float32)), []
    # MLX's CPU product would first rearrange the matrix, which is slower than reading it.
    product = in_quicker_library(operator.matmul)
    for _ in range(_TRIES):
        started = time.perf_counter()
        mx.eval(product(weight, weight[0]))
        seconds.append(time.perf_counter() - started)
    return weight.nbytes / min(seconds)


def _first_step(work: Work, gsm8k: Path | None) -> tuple[Policy, list[MeasuredRow]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_of(Trial(work, write_rows(work, 1, Path(folder), gsm8k), 1, "float32"))
        policy = load_policy(settings, Control(), with_images=work.has_images)
        rows = load_dataset(settings.pinned_data, Control(), settings.method).train
        return policy, measure_rows(policy.chat, settings, rows.examples, rows.indices)


def seconds_of_sampled(work: Work, gsm8k: Path | None, tokens: float, speed: float) -> dict[str, float]:
    """By phase, for `tokens` in completions of equal length. Decoding waits for memory or arithmetic, not for both."""
    policy, rows = _first_step(work, gsm8k)
    prompts, costs = [row.prompt.token_ids for row in rows], policy.budget.costs
    shapes = linear_shapes(*policy.network.get(LANGUAGE, policy.network).layers)
    frozen, adapter = sum(outputs * inputs for outputs, inputs in shapes), RANK * sum(map(sum, shapes))
    head, length = costs.hidden * costs.vocabulary, tokens / (len(prompts) * work.generations)

    def forwards(start: float, end: float) -> np.ndarray:
        """Of one row's tokens between two positions: in frozen weights, in the adapter, and in attention."""
        pairs = (end * (end + 1) - start * (start + 1)) / 2
        return np.array([frozen * (end - start), adapter * (end - start), 2 * costs.hidden * costs.layers * pairs])

    shared = len(common_tokens(prompts))
    common = forwards(0, shared)
    own = np.sum([forwards(shared, len(each)) for each in prompts], axis=0)
    written = work.generations * np.sum([forwards(len(each), len(each) + length) for each in prompts], axis=0)
    written[0] += tokens * head
    tower = len(prompts) * _tower_forwards(policy) if work.has_images else np.zeros(3)
    with_backwards = np.array([2, 3, 3])
    return {
        "prompt": (common + own + tower).sum() / speed,
        "decoding": max(written.sum() / speed, length * costs.number * (frozen + head) / bytes_a_second()),
        "reference": bool(work.beta) * (own + written) @ [1, 0, 1] / speed,
        "gradient": (common + own + written + work.vision_lora * tower) @ with_backwards / speed,
    }


def _tower_forwards(policy: Policy) -> np.ndarray:
    """Of SmolVLM's, for one unsplit image. Its adapter is left out."""
    tower = policy.network.vision_model
    patches, hidden = tower.embeddings.num_patches, tower.embeddings.embed_dim
    frozen = patches * sum(outputs * inputs for outputs, inputs in linear_shapes(tower))
    return np.array([frozen, 0, 2 * hidden * len(tower.encoder.layers) * patches**2])


def of_given_responses(work: Work) -> float:
    """Frozen weights are met going forwards and backwards, an adapter three times, and a reference forwards only."""
    policy, rows = _first_step(work, None)
    batch, costs = MicroBatch([row.responses for row in rows]), policy.budget.costs
    shapes, packing, reference = linear_shapes(*policy.network.layers), batch.packing, work.method == "dpo"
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
    parser.add_argument("works", nargs="+", choices=[*WORKS, _DISCO])
    parser.add_argument("--record", type=Path, help="That of `benchmarks.speed`, for how many tokens were written.")
    parser.add_argument("--gsm8k", type=Path, help="As for `benchmarks.speed`.")
    options = parser.parse_args()
    recorded = json.loads(options.record.read_text()) if options.record else {}

    def squared(matrix: Any) -> Any:
        return matrix @ matrix

    speed = multiplications_a_second(squared)
    print(f"{2 * speed / 1e9:.0f} GFLOP/s, {bytes_a_second() / 1e9:.1f} GB/s")
    for name in options.works:
        if name == _DISCO:
            seconds = {"update": of_disco() / multiplications_a_second(in_quicker_library(squared))}
        elif (work := WORKS[name]).method == "grpo":
            written = (found["tokens"] for key, found in recorded.items() if key.startswith(f"{name} {TILLER} "))
            tokens = next(written, work.batch_size * work.generations * work.completion_tokens)
            seconds = seconds_of_sampled(work, options.gsm8k, tokens, speed)
        else:
            seconds = {"gradient": of_given_responses(work) / speed}
        phases = ", ".join(f"{phase} {each:.2g}" for phase, each in seconds.items() if each)
        print(f"{name}: {sum(seconds.values()):.3g} s ({phases})", flush=True)


if __name__ == "__main__":
    main()
