"""Resident memory over a long run of `addition` with the app open: `python -m benchmarks.long_run`."""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.terminal import TILLER, Terminal
from sessions.store.session import Session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    changes = [part for each in (f"train.steps={options.steps}", *options.set) for part in ("--set", each)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILLER_HOME"] = folder
        session = Session(Path(folder) / "run")
        with closing(Terminal([*TILLER, "run", "addition", "--dir", session.folder, *changes])) as terminal:
            process, stretch = psutil.Process(terminal.process.pid), options.steps // 10
            print("| steps | resident MB, median | most |\n|---|---|---|")
            for end in range(stretch, options.steps + 1, stretch):
                sizes = [process.memory_info().rss]
                while session.steps_done < end:
                    time.sleep(0.5)
                    sizes.append(process.memory_info().rss)
                sizes.sort()
                print(f"| to {end} | {sizes[len(sizes) // 2] / 1e6:.0f} | {sizes[-1] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
