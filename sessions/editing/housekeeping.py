"""Names, notes and removal. Nothing here changes what a run has learned."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from engine.core.errors import InputError, TillerError
from engine.host.home import home
from engine.host.partials import partial_of
from engine.settings.keys import OTHER_MODELS, flatten
from sessions.store.atomic import write_file
from sessions.store.caches import release_copies
from sessions.store.home import all_runs, all_sessions, clear_leftovers, command_on, parent_of, remember
from sessions.store.session import Session
from sessions.store.sweep import Run, Sweep, sessions_of

LONGEST_NOTE = 2000
_LONGEST_NAME_BYTES = 100
_SECONDS_TO_OUTLAST_A_READER = 0.5


def named_folder(name: str, parent: Path | None = None, renamed: Run | None = None) -> Path:
    """Where a run of that name would go. It refuses a name that is taken, or that could not be typed back."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode(errors="replace")) > _LONGEST_NAME_BYTES:
        raise InputError(
            f"name: '{name:.120}' cannot name a run. Begin with a letter or a digit, "
            f"go on with those, `_`, `-` and `.`, and keep it to {_LONGEST_NAME_BYTES} bytes."
        )
    folder = (parent or home() / "sessions") / name
    is_in_sweep = isinstance(renamed, Session) and renamed.is_in_sweep
    is_listed = not is_in_sweep and any(each.name == name for each in all_runs())
    # A Mac's disk takes `A` and `a` for the same.
    is_own = renamed is not None and folder.exists() and folder.samefile(renamed.folder)
    if is_listed:
        raise InputError(f"name: '{name}' is taken. Choose another, or remove that run with `tiller rm`.")
    if os.path.lexists(folder) and not is_own:
        raise InputError(f"name: '{name}' is taken by {folder}. Choose another, or move that away.")
    return folder


def rename_run(run: Run, name: str) -> Run:
    """Its folder stays where it is, under the new name. Its forks still know it as their parent."""
    if name == run.folder.name:
        return run
    old, new = run.folder, named_folder(name, run.folder.parent, run)
    parents = ((each, parent_of(each)) for each in all_sessions())
    forks = [(each.folder, parent.folder) for each, parent in parents if parent and parent.folder.is_relative_to(old)]

    def moved(folder: Path) -> Path:
        return new / folder.relative_to(old) if folder.is_relative_to(old) else folder

    sweep = Sweep.around(run) if isinstance(run, Session) else None
    listed = [moved(each.folder).name for each in sweep.sessions] if sweep else []
    with _kept_from_training(run, "rename"):
        old.rename(new)
    if sweep:
        sweep.describe(sweep.varied, listed)
    for fork, parent in forks:
        with contextlib.suppress(OSError):  # Someone else's fork needs nothing of its parent.
            write_file(Session(moved(fork)).parent_path, os.fsencode(moved(parent)))
    remember(renamed := type(run)(new))
    clear_leftovers()
    return renamed


def set_note(run: Run, text: str) -> None:
    """An empty one removes it."""
    if len(text) > LONGEST_NOTE:
        raise InputError(f"A note has at most {LONGEST_NOTE:,} characters, and this one has {len(text):,}.")
    if text.strip():
        write_file(run.note_path, f"{text.strip()}\n".encode(errors="replace"))
    else:
        run.note_path.unlink(missing_ok=True)


def remove_run(run: Run) -> None:
    """It is out of sight before the first file goes, so a crash cannot leave half a session."""
    with partial_of(run.folder) as hidden, _kept_from_training(run, "remove"):
        for session in sessions_of(run):
            release_copies(session)
        run.folder.rename(hidden)
    if hidden.exists():
        raise TillerError(f"Some of {run.name}'s files could not be deleted. They are in {hidden}.")
    clear_leftovers()


def check_not_live(run: Run, verb: str) -> None:
    with _kept_from_training(run, verb):
        pass


def dependants_of(run: Run) -> list[tuple[Session, str]]:
    """The other sessions that load a model from inside its folder, each with the setting that says so."""
    found = []
    for session in all_sessions():
        with contextlib.suppress(InputError, OSError):
            named = flatten(session.settings.to_document())
            paths = {key: Path(named[key]) for key in ("model.name", "model.adapter", *OTHER_MODELS) if key in named}
            if not session.folder.is_relative_to(run.folder):
                found += [(session, key) for key, path in paths.items() if path.is_relative_to(run.folder)]
    return found


@contextlib.contextmanager
def _kept_from_training(run: Run, verb: str) -> Iterator[None]:
    if Path.cwd().is_relative_to(run.folder):
        raise InputError(f"{run.folder} holds the working directory. Leave it first, to {verb} it.")
    with contextlib.ExitStack() as locks:
        for session in sessions_of(run):
            try:
                locks.enter_context(FileLock(session.lock_path, timeout=_SECONDS_TO_OUTLAST_A_READER))
            except Timeout:
                raise InputError(
                    f"{session.name} is live. To {verb} it, stop it first: {command_on(run, 'stop')}"
                ) from None
        yield


def chosen_folder(folder: Path | None, name: str | None) -> Path | None:
    if folder and name is not None:
        raise InputError("A session's name is its folder's, so give --dir or --name, not both.")
    return folder if name is None else named_folder(name)
