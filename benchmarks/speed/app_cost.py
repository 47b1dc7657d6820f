"""What the app costs a real model's run, and how soon it answers. It is driven through a pseudo-terminal."""

import os
import random
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.measuring import Trial
from benchmarks.speed.ours import settings_of
from benchmarks.speed.works import WORKS, write_rows
from benchmarks.terminal import TILLER, Terminal
from sessions.store.session import Session
from sessions.store.writer import create_session

_TURNS, _TRIES = 3, 8
# Each with something that it alone makes the app draw.
_KEYS = {"a": "entropy", "[": "held", "l": "following", "?": "Repairing", "q": "Curves"}


def measure_app(steps: int, dtype: str) -> dict[str, float]:
    """The two take turns, because a machine's speed drifts by more than the app costs."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, TILLER_HOME=name):
        folder, work = Path(name), WORKS["text"]
        rows = write_rows(work, 100, folder)
        short, long = (settings_of(Trial(work, rows, length, dtype)) for length in (steps + 1, 100))
        headless, in_app, answers = list[float](), list[float](), {}
        for turn in range(_TURNS):
            alone = create_session(short, folder / f"alone-{turn}")
            subprocess.run([*TILLER, "resume", alone.folder, "--headless"], check=True, stdout=subprocess.DEVNULL)
            headless += _seconds(alone, steps)
            watched = create_session(long, folder / f"watched-{turn}")
            with closing(Terminal([*TILLER, "resume", watched.folder])) as terminal:
                while watched.steps_done <= steps and terminal.process.poll() is None:
                    time.sleep(0.5)
                in_app += _seconds(watched, steps)
                if turn == _TURNS - 1:
                    answers = _answers(terminal)
        found = {
            f"{side}, {name}": figure
            for side, seconds in {"headless": headless, "in the app": in_app}.items()
            for name, figure in {"median": median(seconds), "quickest": min(seconds), "slowest": max(seconds)}.items()
        }
        return found | answers | {"first screen": median(_first_screen() for _ in range(5))}


def _seconds(session: Session, steps: int) -> list[float]:
    """The two runs draw the same samples, so their steps are the same work."""
    return [row["seconds"] for row in session.metrics.rows() if 1 < row["step"] <= steps + 1]


def _answers(terminal: Terminal) -> dict[str, float]:
    chance, keys, acknowledged, held = random.Random(0), [], [], []
    for _ in range(_TRIES):
        for key, drawn in _KEYS.items():
            time.sleep(0.3)
            terminal.press(key)
            keys.append(terminal.sees(drawn))
        time.sleep(chance.random())
        terminal.press(" ")
        acknowledged.append(terminal.sees("Pausing|‖ paused"))
        held.append(acknowledged[-1] + terminal.sees("‖ paused"))
        terminal.press(" ")
        terminal.sees("● training")
    return {
        "a key, slowest": max(keys),
        **{f"the key {key}, median": median(keys[place :: len(_KEYS)]) for place, key in enumerate(_KEYS)},
        "pause acknowledged, slowest": max(acknowledged),
        "pause holds, median": median(held),
        "pause holds, slowest": max(held),
    }


def _first_screen() -> float:
    started = time.monotonic()
    with closing(Terminal(TILLER)) as terminal:
        terminal.sees("Presets")
        return time.monotonic() - started
