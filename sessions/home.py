"""Where sessions live, and how one is found by name."""

import contextlib
import hashlib
import os
import re
from itertools import count
from pathlib import Path

from engine.errors import InputError, nearest
from presets.catalogue import home
from sessions.session import Session


def unused_folder(stem: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", stem)
    folders = (home() / "sessions" / f"{stem}-{number}" for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def remember(session: Session) -> None:
    """Link to a session kept elsewhere, so that it is listed. It runs just as well if that fails."""
    if session.folder.parent != (home() / "sessions").resolve():
        link = home() / "elsewhere" / hashlib.sha256(bytes(session.folder)).hexdigest()[:16]
        with contextlib.suppress(OSError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(session.folder)


def all_sessions() -> list[Session]:
    """The most recently active first."""
    folders = [*home().glob("sessions/[!.]*"), *home().glob("elsewhere/*")]
    sessions = [Session(folder) for folder in {folder.resolve() for folder in folders}]
    found = [session for session in sessions if os.path.isfile(session.journal.path)]  # noqa: PTH113 (never raises)
    return sorted(found, key=lambda session: session.journal.path.stat().st_mtime_ns, reverse=True)


def find_session(folder_or_name: str | None) -> Session:
    """None finds the latest."""
    if folder_or_name is not None:
        path = Path(folder_or_name).expanduser()
        session = Session(path.parent if path.name == "session.toml" else path)
        if session.journal.path.is_file():
            return session
    sessions = all_sessions()
    matches = sessions[:1] if folder_or_name is None else [each for each in sessions if each.name == folder_or_name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        folders = ", ".join(str(each.folder) for each in matches)
        raise InputError(f"Several sessions are named '{folder_or_name}'. Give one of their folders: {folders}.")
    if folder_or_name is None:
        raise InputError("There are no sessions yet. Start one with `tiller run addition`.")
    hint = f"The nearest is {nearest(folder_or_name, (each.name for each in sessions))}; " if sessions else ""
    raise InputError(f"'{folder_or_name}' is not a session's folder or name. {hint}`tiller list` shows them.")
