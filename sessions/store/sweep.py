"""A sweep's folder: ordinary sessions, and a file that lists them in the order they run."""

import json
from pathlib import Path

from engine.core.errors import InputError
from engine.settings import FORMAT
from sessions.store.session import NOTE_FILE, SWEEP_FILE, RunState, Session, read_note


class Sweep:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.name = self.folder.name
        self.path = self.folder / SWEEP_FILE
        self.note_path = self.folder / NOTE_FILE

    @classmethod
    def around(cls, session: Session) -> "Sweep | None":
        return cls(session.folder.parent) if session.is_in_sweep else None

    @property
    def note(self) -> str:
        return read_note(self.note_path)

    @property
    def varied(self) -> list[str]:
        return self._read()[0]

    @property
    def sessions(self) -> list[Session]:
        """Less any that were removed."""
        listed = (Session(self.folder / Path(name).name) for name in self._read()[1])
        return [session for session in listed if session.journal.path.is_file()]

    @property
    def unfinished(self) -> list[Session]:
        return [session for session in self.sessions if session.status().state is not RunState.FINISHED]

    @property
    def current(self) -> Session:
        """The one that is training or trains next, or else the last."""
        waiting = sorted(self.unfinished, key=lambda session: not session.is_locked())
        if not (sessions := waiting[:1] or self.sessions[-1:]):
            raise InputError(f"{self.folder} is a sweep whose sessions are all gone.")
        return sessions[0]

    def describe(self, varied: list[str], names: list[str]) -> None:
        self.path.write_text(json.dumps({"format": FORMAT, "varied": varied, "runs": names}, indent=2) + "\n")

    def _read(self) -> tuple[list[str], list[str]]:
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"{self.folder} has a newer format than this Tiller reads. Upgrade Tiller.")
            return list(map(str, stored["varied"])), list(map(str, stored["runs"]))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} is damaged. Each session beside it can still be resumed alone.") from error


Run = Session | Sweep


def listed_note(session: Session) -> str:
    """Its own, or else its sweep's, since a list has no row for a sweep."""
    sweep = Sweep.around(session)
    return session.note or (sweep.note if sweep else "")


def sessions_of(run: Run) -> list[Session]:
    return run.sessions if isinstance(run, Sweep) else [run]
