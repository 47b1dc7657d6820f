"""What `train.replay` keeps and costs on the tickets task: `python benchmarks/forgetting.py [--set KEY=VALUE]`.

It trains with each share of `--replay`, from an empty cache, and prints a Markdown table. Times are the CPU's.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

from engine.core.control import Control
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.keys import parse_assignments, with_changes
from engine.settings.loading import changed, validate
from engine.trainer import build_trainer
from engine.training.keeping import Keeper
from sessions.formatting.wording import interval

TICKETS = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "data": {
        "source": str(Path(__file__).parents[1].resolve() / "examples" / "tickets.csv"),
        "instruction": "Give the ticket as JSON.",
        "holdout": 30,
        "columns": {"prompt": "ticket", "answer": "record"},
    },
    "method": {"name": "sft"},
    "train": {"steps": 30, "eval_temperature": 0.0},
    "rewards": [{"name": "json_match"}],
}


def measure(settings: Settings) -> dict[str, str]:
    """The replay is timed within its own run, since two runs differ by more than it costs."""
    control, replaying, add_replay = Control(), list[float](), Keeper.add_replay

    def timed(*arguments: Any) -> Metrics:
        started, metrics = time.process_time(), add_replay(*arguments)
        replaying.append(time.process_time() - started)
        return metrics

    with closing(build_trainer(settings, control)) as trainer, patch.object(Keeper, "add_replay", timed):
        started = time.process_time()
        replayed = sum(trainer.step(control).metrics.get("replayed", 0) for _ in range(settings.train.steps))
        seconds = time.process_time() - started
        trainer.configure(changed(settings, {"train.general_check": True}))
        figures = trainer.evaluate(control)
    assert figures
    general = figures["general"]
    return {
        "replay": f"{settings.train.replay:g}",
        "task's pass@1": interval(figures["overall_pass_at_1"], ".2f"),
        "general accuracy": f"{general['before']['accuracy']['value']:.3f} → {figures['general_accuracy']:.3f}",
        "change": interval(general["change"], "+.3f"),
        "worse in": ", ".join([*general["worse_in"], *general["worse_kinds"]]) or "nothing",
        "KL": f"{general['kl']:.3f}",
        "replies replayed": str(replayed),
        "CPU seconds in steps": f"{seconds:.0f}",
        "added by the replay": f"{sum(replaying) / (seconds - sum(replaying)):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", type=float, nargs="+", default=[0.0, 0.1])
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    arguments = parser.parse_args()
    settings = validate(with_changes(TICKETS, parse_assignments(arguments.assignments)))
    with tempfile.TemporaryDirectory() as home:
        os.environ["TILLER_HOME"] = home
        for number, share in enumerate(arguments.replay):
            row = measure(changed(settings, {"train.replay": share}))
            if not number:
                print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
            print(f"| {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
