"""Plays the scenarios with whichever Tiller is on PYTHONPATH: `python playing.py SCENARIOS OUT`.

It uses only what every release has had: the command line, `load_settings` and `build_trainer`.
"""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from engine.settings.loading import load_settings
from engine.trainer import Control, build_trainer  # type: ignore[attr-defined, unused-ignore]
from tiller.cli import app

_ON_TWO_RANKS = ("divided", "ppo", "kto", "gkd")


class Recorder(Control):
    def __init__(self) -> None:
        self.events: list[str] = []

    def emit(self, event: object) -> None:
        """How often an event is repeated depends on the clock, and so does an unfinished group."""
        kind = type(event).__name__
        groups = vars(event)["groups"] if kind in ("GroupsUpdated", "HeldOutUpdated") else []
        if all(each.finish for group in groups for each in group.rollouts):
            text = vars(event)["activity"] if kind == "Progress" else repr(event)
            self.events += [text] if self.events[-1:] != [text] else []


def tiller(*arguments: object) -> None:
    if app([*map(str, arguments)], standalone_mode=False):
        raise SystemExit(f"tiller {arguments} failed.")


def play(scenarios: Path, out: Path, with_events: bool) -> None:
    for toml in sorted(scenarios.glob("*.toml"), key=lambda path: (path.stem != "reward", path.stem)):
        tiller("run", toml, "--dir", out / toml.stem, "--headless")
        if toml.stem == "reward" and not (scenarios / "reward-run").exists():
            tiller("export", out / "reward", "--to", scenarios / "reward-run")
        if with_events and toml.stem != "sweep":
            with closing(build_trainer(load_settings(toml), Control())) as trainer:
                recorder = Recorder()
                for work in (trainer.step, trainer.step, trainer.evaluate):
                    work(recorder)
            (out / toml.stem / "events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in recorder.events))
    tiller("fork", out / "grpo", "--step", 2, "--dir", out / "fork", "--set", "rewards.vowels.weight=2")
    tiller("resume", out / "fork", "--headless")


def play_on_two_ranks(scenarios: Path, out: Path) -> None:
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", 2, "--hosts", "127.0.0.1"]
    for number, name in enumerate(_ON_TWO_RANKS):
        options = ["--starting-port", 20000 + os.getpid() % 5000 * 8 + 2 * number]
        command = [sys.executable, "-m", "tiller", "run", scenarios / f"{name}.toml", "--dir", out / f"two-{name}"]
        with subprocess.Popen([*map(str, launcher + options + command)], stdin=subprocess.PIPE) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(300)
            process.kill()


if __name__ == "__main__":
    given, written = map(Path, sys.argv[1:3])
    play(given, written, with_events=True)
    play_on_two_ranks(given, written)
