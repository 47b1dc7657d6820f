"""Time and memory to read and check a data file, at ten times the rows: `python -m benchmarks.many_rows`."""

import csv
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil

from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.settings import DataSettings


def write(path: Path, count: int) -> None:
    rows = (
        {"prompt": f"Row {number}. " + "Some words of a question. " * 20, "answer": "007"} for number in range(count)
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("prompt", "answer"), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path) -> tuple[float, float]:
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    dataset = load_dataset(DataSettings(source=str(path)), Control())
    assert dataset.train.indices
    return time.perf_counter() - started, max(0, psutil.Process().memory_info().rss - before) / 1e6


def main() -> None:
    print("| file | rows | MB on disk | seconds | MB of memory |\n|---|---|---|---|---|")
    for name, count in ((name, count) for name in ("rows.jsonl", "rows.csv") for count in (30_000, 300_000)):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            write(path := Path(folder) / name, count)
            seconds, memory = fresh.apply(measure, (path,))
            print(f"| {path.suffix} | {count:,} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
