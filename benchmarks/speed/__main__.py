"""Times Tiller and its peers on the same steps, one after another. Leave the machine alone meanwhile."""

import argparse
import json
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.app_cost import measure_app
from benchmarks.speed.ours import NAME
from benchmarks.speed.sides import run_side
from benchmarks.speed.works import WORKS

Found = dict[str, Any]
_APP = "app"


def report(name: str, ours: Found, peers: dict[str, Found]) -> str:
    work, speed = WORKS[name], ours["tokens"] / ours["seconds"]
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in ours["phases"].items() if seconds >= 0.05)
    lines = [f"{name}: {work.title}, on {work.model}", f"  Tiller: {_figures(ours, speed)} ({phases})"]
    for peer, theirs in peers.items():
        their_speed = (theirs["tokens"] or ours["tokens"]) / theirs["seconds"]
        faster = theirs["seconds"] / ours["seconds"]
        lines += [
            f"  {peer} {theirs['version']}: {_figures(theirs, their_speed)}",
            f"    {faster:.2f}× faster a step (target {work.target:g}×{', MISSED' * (faster < work.target)}), "
            f"{speed / their_speed:.2f}× the tokens a second, {ours['memory'] / theirs['memory']:.2f}× the memory",
        ]
    return "\n".join(lines)


def _figures(found: Found, speed: float) -> str:
    memory = f"{found['memory'] / 1e9:.2f} GB at the peak, {found['resident'] / 1e9:.2f} GB resident"
    return f"{found['seconds']:.1f} s a step, {speed:.1f} tokens a second, {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Default: all of {', '.join([*WORKS, _APP])}.")
    parser.add_argument("--steps", type=int, default=2, help="Timed steps, after one to warm up.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--record", type=Path, help="A JSON file of measurements. Those in it are not made again.")
    options = parser.parse_args()
    if unknown := set(options.works) - {*WORKS, _APP}:
        parser.error(f"there is no work named {unknown.pop()}")
    recorded = json.loads(options.record.read_text()) if options.record and options.record.exists() else {}

    def measured(label: str, measure: Callable[[int, str], Found]) -> Found:
        if (key := f"{label} {options.dtype} {options.steps}") not in recorded:
            recorded[key] = measure(options.steps, options.dtype)
            if options.record:
                options.record.write_text(json.dumps(recorded, indent=1))
        return dict(recorded[key])

    print(f"{platform.platform()}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB\n")
    for name in options.works or [*WORKS, _APP]:
        if name == _APP:
            lines = (f"  {figure}: {seconds:.3f} s" for figure, seconds in measured(name, measure_app).items())
            print("app: `text` in a terminal", *lines, sep="\n", flush=True)
            continue
        sides = {side: measured(f"{name} {side}", partial(run_side, side, name)) for side in (NAME, *WORKS[name].peers)}
        print(report(name, sides.pop(NAME), sides), flush=True)


if __name__ == "__main__":
    main()
