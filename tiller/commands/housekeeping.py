"""Commands that name, annotate, remove, pause and stop runs."""

import sys
from typing import Annotated

import typer

from engine.core.errors import InputError, TillerError
from sessions.compare.summary import size_of
from sessions.editing.housekeeping import check_not_live, dependants_of, remove_run, rename_run, set_note
from sessions.formatting.wording import describe_size, one_line, printable
from sessions.link.messages import Pause, Stop
from sessions.link.steering import steer
from sessions.store.home import command_on, find_run, live_sessions
from sessions.store.sweep import Run as StoredRun
from tiller.commands.options import Run

LiveRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="Default: the one run that is live.")]


def rename(name: Run, new_name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Give a session or a sweep another name. Its forks still know it as their parent."""
    run = find_run(name, may_be_emptied=True)
    dependants, renamed = dependants_of(run), rename_run(run, new_name)
    print(one_line(f"{run.name} is now {renamed.name}."))
    for session, key in dependants:
        command = command_on(session, "resume", "--set", f"{key}={renamed.folder}")
        print(one_line(f"{session.name} loads {key} from the old folder. To go on with it: {command}"))


def note(
    name: Run, text: Annotated[str | None, typer.Argument(help="'' removes the note. Left out, it is printed.")] = None
) -> None:
    """Write a note on a run, for `tiller list` and the home screen."""
    run = find_run(name, may_be_emptied=True)
    if text is None:
        print(printable(run.note))
    else:
        set_note(run, text)


def remove(
    names: Annotated[list[str], typer.Argument(metavar="RUN...", help="Sessions, or sweeps.")],
    is_confirmed: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete runs, with their checkpoints and rollouts. Their forks are not harmed."""
    found = {run.folder: run for run in (find_run(name, may_be_emptied=True) for name in names)}
    runs = [run for folder, run in found.items() if folder.parent not in found]
    for run in runs:
        check_not_live(run, "remove")
    for run in runs:
        print(one_line(f"{run.name}: {describe_size(size_of(run.folder))} in {run.folder}"))
        for session, key in dependants_of(run):
            print(one_line(f"  {session.name} loads {key} from it, and could not go on."))
    if not (is_confirmed or _asks("Delete for good? [y/N] ")):
        raise TillerError("Nothing was removed. Answer y, or add --yes.")
    for run in runs:
        remove_run(run)
        print(one_line(f"Removed {run.name}."))


def pause(name: LiveRun = None) -> None:
    """Pause a run that is going in another process. It saves, and keeps its model loaded."""
    session = steer(run := _live(name), Pause())
    place = f"{session.status().state} at step {session.steps_done}"
    print(one_line(f"{session.name} is {place}. Go on with: {command_on(run, 'resume')}"))


def stop(name: LiveRun = None) -> None:
    """Save and stop a run that is going in another process, and with it the rest of its sweep or queue."""
    session = steer(run := _live(name), Stop("stopped by `tiller stop`"))
    print(one_line(f"{session.name} is saved at step {session.steps_done}. Go on with: {command_on(run, 'resume')}"))


def _asks(question: str) -> bool:
    print(question, end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _live(name: str | None) -> StoredRun:
    if name is not None:
        return find_run(name)
    if len(live := live_sessions()) != 1:
        names = ", ".join(session.name for session in live)
        raise InputError(f"Several runs are live: {names}. Name one." if live else "No run is live.")
    return live[0]
