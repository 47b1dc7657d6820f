"""What the per-prompt curriculum adds to a step: `python -m benchmarks.curriculum_cost [--rows N]`.

It feeds made-up groups from a file of sums, and times all that a step asks of the feed, with and without it.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.data.curriculum.feed import Feed
from engine.data.dataset import Dataset, load_dataset
from engine.settings import CurriculumSettings, DataSettings


def seconds_a_step(dataset: Dataset, curriculum: CurriculumSettings | None, batch: int) -> float:
    rollouts = [Rollout("", [0], [0.0], "stop", {"right": number % 2}, number % 2) for number in range(8)]
    feed, groups, times = Feed(dataset, 0, curriculum), [Group(1, 0, "", "", None, {}, rollouts)] * batch, []
    for step in range(200):
        started = time.process_time()
        feed.observe(feed.draw(step, range(batch), lambda *_: True), groups, lambda _: [True] * batch)
        feed.metrics()
        for array in feed.state()[1].values():
            array.copy()
        times.append(time.process_time() - started)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        sums = (divmod(number, 1000) for number in range(parser.parse_args().rows))
        with (Path(folder) / "sums.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": f"{a}+{b}=", "answer": str(a + b)}) + "\n" for a, b in sums)
        dataset = load_dataset(DataSettings(source=file.name, holdout=0), Control())
    for batch in (8, 16):
        plain, own = (seconds_a_step(dataset, each, batch) for each in (None, CurriculumSettings(mode="per-prompt")))
        print(f"{batch} groups a step: {1000 * (own - plain):.1f} ms more")


if __name__ == "__main__":
    main()
