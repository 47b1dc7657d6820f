"""The estimate of `tiller check` beside the measured peak: `python -m benchmarks.memory [CHECKPOINT…]`.

Each checkpoint is a random model of its true widths, and takes the largest backward pass of a GRPO step.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.true_widths import CHECKPOINTS, Checkpoint, shallow_sam, write_checkpoint
from engine.core.control import Control
from engine.core.records import Metrics
from engine.doctor.real_step import LEAST_RATIO, MOST_RATIO, try_real_step
from engine.settings.loading import validate


def measure(checkpoint: Checkpoint, model: Path, trains_tower: bool, tokens: int) -> Metrics:
    data: dict[str, Any] = {"source": "formulas", "split": "train[:1]", "eval_split": "test[:1]", "max_pixels": 320**2}
    if not checkpoint.processor:
        (rows := model.with_name("rows.jsonl")).write_text(json.dumps({"prompt": "x" * 56}))
        data = {"source": str(rows)}
    document = {
        "model": {"name": str(model), "dtype": checkpoint.dtype},
        "lora": {"vision": trains_tower},
        "data": data,
        "method": {"name": "grpo", "num_generations": 4, "max_completion_length": tokens},
        "train": {"batch_size": 1, "memory_budget_mb": 8000},
        "rewards": [{"name": "length"}],
    }
    return try_real_step(validate(document), Control(), with_step=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHECKPOINTS), help=", ".join(CHECKPOINTS))
    parser.add_argument("--tokens", type=int, default=48, help="In each of the four completions.")
    parser.add_argument("--dtype", help="Unpacked, in this type. Default: each checkpoint's own.")
    arguments, ratios = parser.parse_args(), []
    print("| model | precision | estimate | peak | ratio | ratio beyond the weights |\n" + "|---" * 6 + "|")
    for name in arguments.names:
        checkpoint = (
            replace(CHECKPOINTS[name], dtype=arguments.dtype, bits=None) if arguments.dtype else CHECKPOINTS[name]
        )
        with tempfile.TemporaryDirectory() as scratch, shallow_sam():
            model = write_checkpoint(checkpoint, Path(scratch) / "model")
            for trains_tower in [False, True][: 1 + bool(checkpoint.processor)]:
                found = measure(checkpoint, model, trains_tower, arguments.tokens)
                estimate, peak, weights = (
                    found["estimated_bytes"],
                    found["peak_bytes"],
                    found["estimated_parts"]["weights"],
                )
                ratios.append(found["ratio"])
                print(
                    f"| {name}{', tower trained' * trains_tower} | {found['precision']} | {estimate / 1e6:,.0f} MB "
                    f"| {peak / 1e6:,.0f} MB | {found['ratio']:.2f} | {(estimate - weights) / (peak - weights):.2f} |",
                    flush=True,
                )
    if not all(LEAST_RATIO <= ratio <= MOST_RATIO for ratio in ratios):
        raise SystemExit(f"An estimate is outside {LEAST_RATIO} to {MOST_RATIO} of its peak.")


if __name__ == "__main__":
    main()
