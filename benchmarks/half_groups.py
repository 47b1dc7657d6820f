"""Whether sampling half a group first, and the rest only where that has not tied, learns `addition` sooner.

`python -m benchmarks.half_groups [--seeds N] [--seconds S]`. Each way trains for the same processor time.
"""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from statistics import fmean

from engine.core.control import Control, Unshown
from engine.core.records import Group
from engine.host.device import prepare_device
from engine.learners.batch import Batch
from engine.methods.base import Sampling
from engine.settings.loading import load_settings
from engine.training.collect import collect
from engine.training.resampling import has_signal
from engine.training.step import LanguageTrainer
from presets import find_toml, with_bundled_paths


class HalfFirst(LanguageTrainer):
    """A half that ties stands for the whole group, which then gets no gradient."""

    def _sample(self, step: int, sampling: Sampling | None, control: Control) -> tuple[Batch, list[Group], int]:
        assert sampling
        half = replace(sampling, copies=sampling.copies // 2)
        batch, _, skipped = super()._sample(step, half, control)
        seconds = {number: group.rollouts for number, group in enumerate(batch.groups)}
        if untied := [number for number, group in enumerate(batch.groups) if has_signal(group)]:
            tasks = [replace(batch.tasks[number], key=(*batch.tasks[number].key, "rest")) for number in untied]
            rest = collect(self.policy, tasks, step, half, control)
            self._scoring.score(rest, self._dataset.train.examples, control)
            seconds |= {number: group.rollouts for number, group in zip(untied, rest.groups, strict=True)}
        whole = [replace(group, rollouts=group.rollouts + seconds[number]) for number, group in enumerate(batch.groups)]
        batch.groups = self._scoring.scorer.with_advantages(whole)
        return batch, [], skipped


def gain(kind: type[LanguageTrainer], seed: int, seconds: float) -> tuple[float, int]:
    """In held-out pass@1 over all the buckets, with the steps that it took."""
    settings = with_bundled_paths(load_settings(find_toml("addition"), {"seed": seed, "method.track_kl": False}))
    control, steps = Unshown(Control()), 0
    with closing(kind(settings, control)) as trainer:

        def held_out() -> float:
            return float((trainer.evaluate(control) or {})["rewards"]["exact_match"])

        before, deadline = held_out(), time.process_time() + seconds
        while time.process_time() < deadline:
            trainer.step(control)
            steps += 1
        return held_out() - before, steps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.half_groups", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    prepare_device()
    for name, kind in {"whole groups": LanguageTrainer, "half first": HalfFirst}.items():
        found = [gain(kind, seed, options.seconds) for seed in range(options.seeds)]
        by_seed = ", ".join(f"{gained:+.3f} in {steps} steps" for gained, steps in found)
        print(f"{name}: {by_seed}; mean {fmean(gained for gained, _ in found):+.3f}", flush=True)


if __name__ == "__main__":
    main()
