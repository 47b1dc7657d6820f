"""What the app costs a real model's run, and how soon it answers. It is driven through a pseudo-terminal."""

import os
import random
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

from benchmarks.speed.measuring import Trial
from benchmarks.speed.ours import settings_of
from benchmarks.speed.works import WORKS, write_rows
from benchmarks.terminal import TILLER, Terminal
from sessions.session import Session
from sessions.writer import create_session

_TRIES = 8
# Each with something that it alone makes the app draw.
_KEYS = {"c": r"c next \(", "l": "following", "[": "held", "?": "Repairing", "q": "Curves"}


def measure_app(steps: int, dtype: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder, work = Path(name), WORKS["text"]
        os.environ["TILLER_HOME"], trial = name, Trial(work, write_rows(work, 100, folder), steps + 1, dtype)
        alone = create_session(settings_of(trial), folder / "alone")
        subprocess.run([*TILLER, "resume", alone.folder, "--headless"], check=True, stdout=subprocess.DEVNULL)
        trial.steps = 100
        watched = create_session(settings_of(trial), folder / "watched")
        with closing(Terminal([*TILLER, "resume", watched.folder])) as terminal:
            while watched.steps_done <= steps and terminal.process.poll() is None:
                time.sleep(0.5)
            found = {"headless": _seconds(alone, steps), "in the app": _seconds(watched, steps)}
            found |= _answers(terminal)
        return found | {"first screen": median(_first_screen() for _ in range(5))}


def _seconds(session: Session, steps: int) -> float:
    """The two runs draw the same samples, so their steps are the same work."""
    return fmean(row["seconds"] for row in session.metrics.rows() if 1 < row["step"] <= steps + 1)


def _answers(terminal: Terminal) -> dict[str, float]:
    chance, keys, acknowledged, held = random.Random(0), [], [], []
    for _ in range(_TRIES):
        for key in ("c", "[", "l", "?", "q"):
            time.sleep(0.3)
            terminal.press(key)
            keys.append(terminal.sees(_KEYS[key]))
        time.sleep(chance.random())
        terminal.press(" ")
        acknowledged.append(terminal.sees("Pausing|‖ paused"))
        held.append(acknowledged[-1] + terminal.sees("‖ paused"))
        terminal.press(" ")
        terminal.sees("● training")
    return {
        "a key, median": median(keys),
        "a key, slowest": max(keys),
        "pause acknowledged, slowest": max(acknowledged),
        "pause holds, median": median(held),
        "pause holds, slowest": max(held),
    }


def _first_screen() -> float:
    started = time.monotonic()
    with closing(Terminal(TILLER)) as terminal:
        terminal.sees("Presets")
        return time.monotonic() - started
