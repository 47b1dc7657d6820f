"""Shows that a change alters no result: `python -m benchmarks.same_results COMMIT`.

That commit and the working tree each play every scenario. Logs, events and checkpoints must be identical but for times.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scenarios import write_scenarios

_CHECKOUT = Path(__file__).resolve().parents[1]
_COMPARED = (
    "metrics.jsonl",
    "evaluations.jsonl",
    "rollouts.jsonl",
    "events.jsonl",
    "values.json",
    "arrays.safetensors",
)


def check_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=_CHECKOUT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def play(source: Path, scenarios: Path, out: Path) -> None:
    command = [sys.executable, "-P", str(_CHECKOUT / "benchmarks" / "playing.py"), str(scenarios), str(out)]
    environment = os.environ | {"PYTHONPATH": str(source), "TILLER_HOME": str(out.with_suffix(".home"))}
    subprocess.run(command, cwd=source, env=environment, check=True, stdout=subprocess.DEVNULL)


def differences(first: Path, second: Path) -> list[Path]:
    files = {path.relative_to(side) for side in (first, second) for name in _COMPARED for path in side.rglob(name)}
    print(f"Comparing {len(files)} files of {len({file.parts[0] for file in files})} runs.")
    return [file for file in sorted(files) if _content(first / file) != _content(second / file)]


def _content(path: Path) -> object:
    if not path.exists():
        return None
    if path.suffix == ".safetensors":
        from safetensors import deserialize

        return sorted(deserialize(path.read_bytes()))  # type: ignore[no-untyped-call]
    rows = map(json.loads, path.read_text().splitlines())
    return [row | {"seconds": 0, "seconds_by_phase": 0} if isinstance(row, dict) else row for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_scenarios(folder / "scenarios")
        for source, name in (
            (check_out(parser.parse_args().commit, folder / "source"), "before"),
            (_CHECKOUT, "after"),
        ):
            play(source, folder / "scenarios", folder / name)
        if differing := differences(folder / "before", folder / "after"):
            raise SystemExit("These differ:\n" + "\n".join(map(str, differing)))
    print("They are identical.")


if __name__ == "__main__":
    main()
