"""Times Tiller and its peers on the same steps, one after another. Leave the machine alone meanwhile."""

import argparse
import json
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.speed.app_cost import measure_app
from benchmarks.speed.sides import run_side
from benchmarks.speed.table import Found, table
from benchmarks.speed.works import OURS, TILLER, WORKS
from engine.host.device import on_cpu

_APP = "app"
_USUAL = ["text", "system", "vision"]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    every = ", ".join([*WORKS, _APP])
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Any of {every}. Default: {', '.join(_USUAL)}.")
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one to warm up.")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32" if on_cpu() else "bfloat16",
        help="Default: bfloat16, or float32 on a CPU.",
    )
    parser.add_argument("--record", type=Path, help="A JSON file of measurements. Those in it are not made again.")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSONL, for `system`. Without it, stand-in problems.")
    parser.add_argument("--without", action="append", default=[], metavar="SIDE", help="A side to leave out.")
    options = parser.parse_args()
    if unknown := set(options.works) - {*WORKS, _APP}:
        parser.error(f"there is no work named {unknown.pop()}")
    return options


def _machine() -> str:
    import mlx.core as mx  # After the engine, which loads its BLAS.

    device = "the CPU" if on_cpu() else mx.device_info()["device_name"]
    size = f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB"
    return f"{platform.platform()}, {size}; mlx {version('mlx')} on {device}"


def main() -> None:
    options = _options()
    recorded = json.loads(options.record.read_text()) if options.record and options.record.exists() else {}

    def measured(label: str, measure: Callable[[int, str], Found]) -> Found:
        key = f"{label} {options.dtype} {options.steps}"
        if key not in recorded or "failure" in recorded[key]:
            print(f"Timing {label}…", file=sys.stderr, flush=True)
            recorded[key] = measure(options.steps, options.dtype)
            if options.record:
                options.record.write_text(json.dumps(recorded, indent=1))
        return dict(recorded[key])

    works, notes = dict[str, dict[str, Found]](), []
    for name in options.works or _USUAL:
        if name == _APP:
            notes += [f"- `app`, {figure}: {each:.3f} s" for figure, each in measured(name, measure_app).items()]
            continue
        work = WORKS[name]
        ours = OURS if on_cpu() and work.peers else [TILLER]  # A GPU has no `cpu_math` to do without.
        sides = [side for side in (*ours, *work.peers) if side not in options.without]
        works[name] = {
            side: measured(f"{name} {side}", partial(run_side, side, name, gsm8k=options.gsm8k)) for side in sides
        }
        phases = works[name].get(TILLER, {}).get("phases", {})
        spent = ", ".join(f"{phase} {seconds:.2g} s" for phase, seconds in phases.items() if seconds >= 0.005)
        notes.append(f"- `{name}`: {work.title}, on {work.model}. Tiller's phases: {spent}.")
    heading = f"{_machine()}, in {options.dtype}. Medians of {options.steps} steps, after one to warm up."
    print(heading, *([table(works)] if works else []), "\n".join(notes), sep="\n\n")
    if any("failure" in found for sides in works.values() for found in sides.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
