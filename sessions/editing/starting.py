"""Makes the folder of a new run, be it one session or a sweep, and takes it back if it never trains."""

from pathlib import Path

from engine.core.commands import command
from engine.core.errors import InputError
from engine.host.partials import partial_of
from engine.settings import Settings
from engine.settings.sweeps import arms_of
from sessions.store.atomic import new_folder
from sessions.store.home import remember
from sessions.store.revisions import first_revision
from sessions.store.session import Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import Writer, create_session, is_unstarted


def create_run(settings: Settings, folder: Path) -> Run:
    """All of a sweep's sessions are made at once, so they share one version of the reward files."""
    if not settings.sweep:
        return create_session(settings, folder)
    if Sweep(folder).path.exists():
        raise InputError(
            f"{folder} is already a sweep. Use `{command('tiller', 'resume', folder)}`, or another folder."
        )
    arms = arms_of(settings)
    with new_folder(folder) as partial:
        for arm in arms:
            (partial / arm.name).mkdir(0o700)
            with Writer(Session(partial / arm.name)) as writer:
                writer.commit(first_revision(arm.settings), "created")
        Sweep(partial).describe(list(settings.sweep), [arm.name for arm in arms])
    remember(sweep := Sweep(folder))
    return sweep


def discard_unstarted_run(run: Run, keep_folder: bool = False) -> bool:
    """`keep_folder` leaves it empty, as the user gave it."""
    if unstarted := run.folder.is_dir() and all(map(is_unstarted, sessions_of(run))):
        with partial_of(run.folder) as hidden:
            run.folder.rename(hidden)
        if keep_folder:
            run.folder.mkdir()
    return unstarted
