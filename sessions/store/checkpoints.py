"""Whole trainer states on disk, and which of them to keep."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from engine.core.commands import command
from engine.core.errors import InputError
from engine.core.state import ARRAYS_FILE, VALUES_FILE, State
from engine.host.partials import link_or_copy
from sessions.store.atomic import new_folder

_CHECKSUMS = "checksums.json"
_LOGGED = "logged.json"
_RECENT_KEPT = 5


def steps_to_keep(steps: list[int], pinned: Iterable[int]) -> set[int]:
    """Step 0, the pinned, the last five, and the oldest in each doubling of age."""
    oldest_by_age = {(steps[-1] - step).bit_length(): step for step in reversed(steps)}
    return {0, *pinned, *steps[-_RECENT_KEPT:], *oldest_by_age.values()} & set(steps)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def require(self, step: int | None) -> int:
        """`step`, or the newest if it is None, once its checkpoint is known to be whole."""
        steps, name = self.steps(), self.folder.parent
        if not steps:
            raise InputError(f"{name} has no checkpoint yet. Start it with `{command('tiller', 'resume', name)}`.")
        step = steps[-1] if step is None else step
        if step in steps and self.is_whole(step):
            return step
        problem = "a damaged" if step in steps else "no"
        others = ", ".join(str(other) for other in steps if other != step)
        raise InputError(f"{name} has {problem} checkpoint at step {step}. It has these: {others}.")

    def is_whole(self, step: int) -> bool:
        try:
            return bool(json.loads((self.path(step) / _CHECKSUMS).read_text()) == checksums(self.path(step)))
        except (FileNotFoundError, ValueError):
            return False

    def identity(self, step: int) -> str:
        """Equal only for checkpoints with the same contents."""
        return (self.path(step) / _CHECKSUMS).read_text()

    def load(self, step: int) -> State:
        return State.load(self.path(step))

    def files(self, step: int) -> tuple[Path, Path]:
        """Its arrays and its values, to be read without MLX."""
        return self.path(step) / ARRAYS_FILE, self.path(step) / VALUES_FILE

    def logged(self, step: int) -> dict[str, int]:
        """What was noted of the logs when it was saved, if anything."""
        path = self.path(step) / _LOGGED
        return dict(json.loads(path.read_text())) if path.exists() else {}

    def save(self, step: int, state: State, logged: dict[str, int]) -> None:
        with new_folder(self.path(step), mode=0o777) as folder:
            state.save(folder)
            (folder / _LOGGED).write_text(json.dumps(logged))
            (folder / _CHECKSUMS).write_text(json.dumps(checksums(folder)))

    def prune(self, pinned: Iterable[int], most: int | None = None) -> None:
        """Past `most`, the latest stays, then the pinned in their order, then the newest."""
        steps, pinned = self.steps(), list(pinned)
        kept = steps_to_keep(steps, pinned)
        by_worth = [step for step in dict.fromkeys([steps[-1], *pinned, *reversed(steps)]) if step in kept]
        self.drop(set(steps).difference(by_worth[:most]))

    def drop(self, steps: Iterable[int]) -> None:
        for step in steps:
            # Renamed first, so that a crash cannot leave half a checkpoint under a whole one's name.
            self.path(step).rename(self.path(step).with_suffix(".partial"))
        for partial in self.folder.glob("*.partial"):
            shutil.rmtree(partial)

    def set_aside(self, step: int) -> None:
        suffixes = (f".damaged-{number}" if number > 1 else ".damaged" for number in count(1))
        names = map(self.path(step).with_suffix, suffixes)
        self.path(step).rename(next(name for name in names if not name.exists()))

    def copy_through(self, last_step: int, target: "Checkpoints") -> None:
        """Linked where the disk allows: a checkpoint never changes, and a link outlives the original."""
        for step in reversed(self.steps()):
            if step <= last_step:
                try:
                    shutil.copytree(self.path(step), target.path(step), copy_function=link_or_copy)
                except OSError:
                    if self.path(step).exists():
                        raise
                if not self.path(step).exists():  # A live run pruned it meanwhile.
                    shutil.rmtree(target.path(step), ignore_errors=True)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"


def checksums(folder: Path) -> dict[str, str]:
    digests = {}
    for path in sorted(folder.iterdir()):
        if path.name != _CHECKSUMS and not path.name.startswith(".") and path.is_file():
            with path.open("rb") as file:
                digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
