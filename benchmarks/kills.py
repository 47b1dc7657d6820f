"""Kills one run again and again, and compares it with one that never stopped: `python -m benchmarks.kills`."""

import argparse
import contextlib
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.terminal import TILLER
from engine.core.control import Control
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.editing.edits import reopen
from sessions.editing.starting import create_run
from sessions.link.attaching import attach
from sessions.running.runner import Runner
from sessions.store.revisions import Edit
from sessions.store.session import Session
from sessions.store.writer import Writer

_ENDLESS = 10**6
_SMALL = {"train.batch_size": 4, "train.checkpoint_every": 3, "train.eval_every": 0, "train.steps": _ENDLESS}
MOMENTS = ("in a checkpoint", "after an edit", "at any time", "from the start")


def kill_and_resume(session: Session, moment: str, chance: random.Random) -> str:
    """What the kill hit."""
    command, furthest = [*TILLER, "resume", str(session.folder), "--headless"], session.steps_done
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            if moment != "from the start":
                next(line for line in process.stdout if line.startswith(f"step {furthest + 1}/"))
            if moment == "after an edit" and (attachment := attach(session)):
                reward = session.settings.rewards[0].name
                attachment.apply(Edit({f"rewards.{reward}.weight": chance.uniform(0.5, 2)}))
            while moment == "in a checkpoint" and process.poll() is None and not _is_saving(session):
                pass
            time.sleep({"in a checkpoint": 0, "from the start": 4}.get(moment, 0.5) * chance.random())
            assert process.poll() is None, "the run ended by itself"
        finally:
            process.kill()
    return "in a checkpoint" if _is_saving(session) else "at any time" if moment == "in a checkpoint" else moment


def finish(session: Session, steps: int) -> None:
    _edit(session, {"train.steps": steps})
    runner = Runner(session, attended=False)
    runner.start()
    runner.wait()
    if runner.error:
        raise runner.error


def uninterrupted(killed: Session, settings: Settings, folder: Path) -> Session:
    """With the same edits at the same steps."""
    session = create_run(settings, folder)
    assert isinstance(session, Session)
    for entry in (entry for entry in killed.entries if entry["event"] == "edit"):
        if "train.steps" not in entry["changes"]:
            finish(session, entry["step"] - 1)
            _edit(session, entry["changes"])
    finish(session, killed.steps_done)
    return session


def results(session: Session) -> list[Any]:
    metrics = [{key: row[key] for key in row if not key.startswith("seconds")} for row in session.metrics.rows()]
    weights = session.checkpoints.folder / f"step-{session.steps_done:06}" / "arrays.safetensors"
    return [metrics, list(session.rollouts.rows()), weights.read_bytes()]


def _is_saving(session: Session) -> bool:
    with contextlib.suppress(OSError):
        return any(session.checkpoints.folder.glob(".*.partial"))
    return False


def _edit(session: Session, changes: Changes) -> None:
    with Writer(session) as writer:
        reopen(writer, Edit(changes), Control())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings, chance = load_settings(find_toml("addition"), _SMALL), random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILLER_HOME"] = folder
        session = create_run(settings, Path(folder) / "killed")
        assert isinstance(session, Session)
        hit = Counter(kill_and_resume(session, MOMENTS[kill % len(MOMENTS)], chance) for kill in range(options.kills))
        finish(session, session.steps_done + 3)
        is_same = results(session) == results(uninterrupted(session, settings, Path(folder) / "straight"))
        print(f"{options.kills} kills in {session.steps_done} steps: {dict(hit)}")
    print(f"Metrics, rollouts and weights {'equal' if is_same else 'DIFFER FROM'} those of an uninterrupted run.")
    raise SystemExit(not is_same)


if __name__ == "__main__":
    main()
