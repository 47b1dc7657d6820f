"""Where sessions live, and how one is found by name."""

import contextlib
import hashlib
import os
import re
from itertools import count
from pathlib import Path

from engine.core.commands import command
from engine.core.errors import InputError, nearest
from engine.host.home import home
from engine.host.partials import reclaim
from sessions.store.logs import Row
from sessions.store.session import SWEEP_FILE, Session
from sessions.store.sweep import Run, Sweep


def unused_folder(stem: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", stem)
    folders = (home() / "sessions" / f"{stem}-{number}" for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def remember(session: Run) -> None:
    """Link to a run kept elsewhere, so that it is listed. It runs just as well if that fails."""
    folder = session.folder.parent if isinstance(session, Session) and session.is_in_sweep else session.folder
    if folder.parent != (home() / "sessions").resolve():
        link = home() / "elsewhere" / hashlib.sha256(bytes(folder)).hexdigest()[:16]
        with contextlib.suppress(OSError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder)


def clear_leftovers() -> None:
    """Delete what killed commands left, and the links to runs that are gone. One on an unmounted disk stays."""
    links = [link for link in home().glob("elsewhere/*") if link.is_symlink()]
    beside = {link.readlink().parent for link in links}
    for folder in (*home().glob("*/"), *filter(_is_sweep, _run_folders()), *beside):
        reclaim(folder)
    for link in links:
        with contextlib.suppress(OSError):
            if not link.exists() and link.readlink().parent.exists():
                link.unlink()


def all_sessions() -> list[Session]:
    """The most recently active first."""
    folders = _run_folders()
    folders |= {inner.resolve() for folder in folders if _is_sweep(folder) for inner in folder.glob("[!.]*/")}
    stored = [each for each in map(Session, folders) if os.path.isfile(each.journal.path)]  # noqa: PTH113 (never raises)
    return sorted(stored, key=lambda session: session.journal.path.stat().st_mtime_ns, reverse=True)


def all_runs() -> list[Run]:
    """The sessions, and then the sweeps, even those whose sessions have all been removed."""
    return [*all_sessions(), *map(Sweep, filter(_is_sweep, _run_folders()))]


def live_sessions() -> list[Session]:
    """Those that some process has, training or paused."""
    return [session for session in all_sessions() if session.is_locked()]


def parent_of(session: Session) -> Session | None:
    """None if it is no fork, if either cannot be read, or if another run has taken its parent's folder."""
    with contextlib.suppress(InputError, OSError):
        if (origin := session.fork_point) and origin[0].entries[0] == session.entries[0]:
            return origin[0]
    return None


def reference_to(session: Session) -> Row:
    """What another run keeps, to find this one again."""
    return {"run": str(session.folder), "identity": session.identity}


def session_referred_to(reference: Row) -> Session | None:
    """Where it is now, or None if it is gone."""

    def is_it(session: Session) -> bool:
        with contextlib.suppress(InputError, OSError):
            return bool(session.identity == reference["identity"])
        return False

    in_place = Session(Path(reference["run"]))
    return in_place if is_it(in_place) else next(filter(is_it, all_sessions()), None)


def family_of(session: Session) -> list[Session]:
    """What it is most worth comparing with: its sweep, or else its parent and its forks."""
    if sweep := Sweep.around(session):
        return sweep.sessions
    forks = [each for each in all_sessions() if (parent := parent_of(each)) and parent.folder == session.folder]
    return [*filter(None, [parent_of(session)]), session, *forks]


def find_session(folder_or_name: str | None) -> Session:
    """None finds the latest."""
    run = _find(folder_or_name)
    if isinstance(run, Sweep):
        names, comparing = ", ".join(session.name for session in _unless_emptied(run)), command_on(run, "compare")
        raise InputError(f"{run.name} is a sweep. Use `{comparing}`, or name one of its runs: {names}.")
    run.status()  # Refuses a format that is too new.
    return run


def find_run(folder_or_name: str | None, may_be_emptied: bool = False) -> Run:
    """A session or a sweep. None finds the latest session, or the sweep that it is part of."""
    run = _find(folder_or_name)
    if isinstance(run, Sweep) and not may_be_emptied:
        _unless_emptied(run)
    sweep = Sweep.around(run) if folder_or_name is None and isinstance(run, Session) else None
    return sweep if sweep and any(each.folder == run.folder for each in sweep.sessions) else run


def command_on(run: Run, verb: str, *more: object) -> str:
    """A `tiller` command to paste. It gives the run's folder where the name would not find this run."""
    with contextlib.suppress(InputError):
        if not run.name.startswith("-") and _find(run.name).folder == run.folder:
            return command("tiller", verb, run.name, *more)
    return command("tiller", verb, run.folder, *more)


def _unless_emptied(sweep: Sweep) -> list[Session]:
    if not (sessions := sweep.sessions):
        raise InputError(f"{sweep.name} is a sweep whose runs are all gone. Remove it with: {command_on(sweep, 'rm')}")
    return sessions


def _run_folders() -> set[Path]:
    return {folder.resolve() for folder in (*home().glob("sessions/[!.]*"), *home().glob("elsewhere/*"))}


def _is_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / SWEEP_FILE)  # noqa: PTH113 (never raises)


def _find(folder_or_name: str | None) -> Run:
    if folder_or_name is not None:
        path = Path(folder_or_name).expanduser()
        if _is_sweep(path):
            return Sweep(path)
        session = Session(path.parent if path.name == "session.toml" else path)
        if session.journal.path.is_file():
            return session
    runs = all_runs()
    matches = runs[:1] if folder_or_name is None else [each for each in runs if each.name == folder_or_name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        folders = ", ".join(str(each.folder) for each in matches)
        raise InputError(f"Several sessions are named '{folder_or_name}'. Give one of their folders: {folders}.")
    if folder_or_name is None:
        raise InputError("There are no sessions yet. Start one with `tiller run addition`.")
    hint = f"The nearest is {nearest(folder_or_name, (each.name for each in runs))}; " if runs else ""
    raise InputError(f"'{folder_or_name}' is not a session's folder or name. {hint}`tiller list` shows them.")
