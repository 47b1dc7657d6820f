"""Commands that start, continue, watch and fork sessions."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from engine.errors import InputError
from engine.settings.keys import parse_assignments
from engine.settings.loading import anchor_changes, load_settings
from presets import find_toml
from sessions.editing import reopen
from sessions.fork import fork_session
from sessions.home import find_session, remember, unused_folder
from sessions.outside_edits import changed_originals
from sessions.revisions import Edit
from sessions.session import RunState, Session
from sessions.wording import printable
from sessions.writer import Writer, create_session, discard_if_unstarted
from tiller.commands.options import Assignments, CheckpointStep, Headless, Language, Run
from tiller.headless import Printer, train_headless

Folder = Annotated[Path | None, typer.Option("--dir", help="The new session's folder. Default: in TILLER_HOME.")]


def run(
    source: Annotated[str, typer.Argument(metavar="PRESET_OR_TOML")],
    folder: Folder = None,
    assignments: Assignments = None,
    headless: Headless = False,
    language: Language = None,
) -> None:
    """Start a session from a preset or a TOML file."""
    toml = find_toml(source)
    settings = load_settings(toml, parse_assignments(assignments or []))
    session = create_session(settings, folder or unused_folder(toml.stem))
    try:
        _train(session, headless, language, is_new=True)
    except InputError:
        discard_if_unstarted(session)
        raise


def resume(
    name: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Default: the latest session.")] = None,
    assignments: Assignments = None,
    headless: Headless = False,
    reload_rewards: Annotated[
        bool, typer.Option("--reload-rewards", help="Take up changes to the original reward files.")
    ] = False,
    language: Language = None,
) -> None:
    """Continue a session exactly where it stopped."""
    session, printer = find_session(name), Printer(sys.stdout)
    edit = Edit(anchor_changes(parse_assignments(assignments or []), session.folder))
    if reload_rewards:
        edit = changed_originals(session).edit | edit
    with Writer(session) as writer:
        if checked := reopen(writer, edit, printer):
            printer.say(checked.summary)
    if session.status().state is RunState.FINISHED:
        printer.say(f"{session.name} is finished at step {session.steps_done}. To go on, raise train.steps with --set.")
        return
    remember(session)
    _train(session, headless, language)


def open_session(name: Run, language: Language = None) -> None:
    """Look at a session, live or finished, without loading a model."""
    show_app(find_session(name), train=False, language=language)


def fork(name: Run, step: CheckpointStep = None, folder: Folder = None, assignments: Assignments = None) -> None:
    """Make a new session from an earlier checkpoint, ready to resume."""
    parent = find_session(name)
    changes = anchor_changes(parse_assignments(assignments or []), parent.folder)
    folder = folder or unused_folder(f"{parent.name}-fork")
    child = fork_session(parent, step, folder, changes, Printer(sys.stderr))
    more = " --set train.steps=N" if child.steps_done >= child.settings.train.steps else ""
    print(printable(f"Forked {parent.name} at step {child.steps_done}. Go on with: tiller resume {child.folder}{more}"))


def show_app(session: Session | None, train: bool, is_new: bool = False, language: str | None = None) -> None:
    if session:
        session.status()  # A session that cannot be read is an error here, not inside the app.
    if not _has_terminal():
        raise InputError(
            "The workbench needs a terminal; over SSH, use `ssh -t`. "
            "Without one, use `tiller run`, `tiller metrics` or `tiller rollouts`."
        )
    from tui.launch import launch  # Textual is slow to import, and most commands do without it.

    if farewell := launch(session, train, is_new, language):
        print(printable(farewell))


def _train(session: Session, headless: bool, language: str | None, is_new: bool = False) -> None:
    if headless or not _has_terminal():
        train_headless(session)
    else:
        show_app(session, train=True, is_new=is_new, language=language)


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()
