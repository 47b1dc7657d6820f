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
    """Sides that sample write different amounts, so they are compared by the token."""
    work = WORKS[name]
    lines = [f"{name}: {work.title}, on {work.model}", f"  Tiller: {_figures(ours)}"]
    for peer, theirs in peers.items():
        by_step = theirs["seconds"] / ours["seconds"]
        ratios = f"{by_step:.2f}× as fast by the step"
        if theirs["tokens"] and work.method == "grpo":
            faster = ours["tokens_a_second"] / theirs["tokens_a_second"]
            ratios += f", {faster:.2f}× by the token"
        memory = f"{ours['resident'] / theirs['resident']:.2f}× the resident memory"
        lines += [f"  {peer} {theirs['version']}: {_figures(theirs)}", f"    {ratios}, {memory}"]
    return "\n".join(lines)


def _figures(found: Found) -> str:
    figures = [f"{found['seconds']:.1f} s a step"]
    figures += [f"{found['tokens']:g} tokens, {found['tokens_a_second']:.1f} a second"] if found["tokens"] else []
    figures += [f"{found['memory'] / 1e9:.2f} GB at the peak"]
    phases = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in found["phases"].items() if seconds >= 0.05)
    line = ", ".join([*figures, f"{found['resident'] / 1e9:.2f} GB resident"])
    return f"{line} ({phases})" if phases else line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Default: all of {', '.join([*WORKS, _APP])}.")
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one to warm up.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--record", type=Path, help="A JSON file of measurements. Those in it are not made again.")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSONL, for `system`. Without it, stand-in problems.")
    parser.add_argument("--without", action="append", default=[], metavar="PEER", help="A peer to leave out.")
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
        chosen = [side for side in (NAME, *WORKS[name].peers) if side not in options.without]
        sides = {
            side: measured(f"{name} {side}", partial(run_side, side, name, gsm8k=options.gsm8k)) for side in chosen
        }
        print(report(name, sides.pop(NAME), sides), flush=True)


if __name__ == "__main__":
    main()
