"""What an agent reaches, by seed: `python benchmarks/control.py [PRESET_OR_TOML] [--seeds N] [--set KEY=VALUE]`.

It is an ordinary headless sweep over seeds, printed as a Markdown table.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from sessions.store.session import Session
from sessions.store.sweep import Sweep

# Before this many have ended, `episode_return` is the mean of fewer.
_EPISODES_AVERAGED = 10


def measure(session: Session) -> dict[str, float]:
    rows = [row for row in session.metrics.rows() if row["episodes"] >= _EPISODES_AVERAGED]
    best = max(rows, key=lambda row: row["episode_return"])
    evaluated = [row["episode_return"] for row in session.evaluations.rows()]
    return {
        "best episode_return": best["episode_return"],
        "at update": best["step"],
        "last": rows[-1]["episode_return"],
        **({"best evaluation": max(evaluated), "last evaluation": evaluated[-1]} if evaluated else {}),
        "ms an update": 1000 * median(row["seconds"] for row in rows),
    }


def run(source: str, assignments: list[str], home: Path) -> Path:
    """Gives the folder of the session or sweep."""
    folder, options = home / "sessions" / "run", [part for each in assignments for part in ("--set", each)]
    command = [sys.executable, "-P", "-m", "tiller", "run", source, "--dir", str(folder), *options]
    environment = os.environ | {"TILLER_HOME": str(home)}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="disco-cartpole")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    arguments = parser.parse_args()
    seeds = list(range(arguments.first_seed, arguments.first_seed + arguments.seeds))
    with tempfile.TemporaryDirectory() as home:
        folder = run(arguments.source, [f"sweep.seed={seeds}", *arguments.assignments], Path(home))
        rows = {session.folder.name: measure(session) for session in Sweep(folder).sessions}
    columns = list(next(iter(rows.values())))
    rows["median"] = {column: median(row[column] for row in rows.values()) for column in columns}
    print(f"| run | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name, row in rows.items():
        print(
            f"| {name} | {' | '.join(format(value, '.0f' if abs(value) >= 10 else '.2g') for value in row.values())} |"
        )


if __name__ == "__main__":
    main()
