"""Commands that start, continue, watch and fork sessions."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from engine.core.commands import command
from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from engine.trainer import Build, build_trainer
from sessions.editing.chains import in_their_chains, waiting_for
from sessions.editing.earlier_runs import find_source, load_run_settings
from sessions.editing.housekeeping import chosen_folder
from sessions.editing.starting import create_runs, create_sft_first, discarded_on_error
from sessions.formatting.wording import one_line, printable
from sessions.link.attaching import live_session, steer
from sessions.link.messages import Resume
from sessions.running.background import LOG_NAME, relaunch
from sessions.running.continuing import fork_run, prepare_resume
from sessions.store.home import command_on, find_run, find_session, unused_folder
from sessions.store.session import Session
from sessions.store.sweep import Sweep, sessions_of
from tiller.commands.options import Assignments, CheckpointStep, Headless, Language, RestoredRewards, Run
from tiller.headless import train_headless
from tiller.output.printing import Printer

Folder = Annotated[Path | None, Option("--dir", help="The new session's folder. Default: in TILLER_HOME.")]
Name = Annotated[str | None, Option("--name", help="The new session's name. Default: its source's, and a number.")]
Detach = Annotated[bool, Option("--detach", help="Train in the background, and return at once.")]


def run(
    source: Annotated[str, Argument(metavar="PRESET_TOML_OR_RUN")],
    folder: Folder = None,
    assignments: Assignments = None,
    headless: Headless = False,
    language: Language = None,
    name: Name = None,
    detach: Detach = False,
    sft_first: Annotated[
        bool, Option("--sft-first", help="Teach the rows' own answers by SFT, and start the run from that.")
    ] = False,
    queued: Annotated[list[str] | None, Argument(metavar="[MORE]...", help="To run after it, in turn.")] = None,
) -> None:
    """Start a session, or a sweep of them, from a preset, a TOML file or a run to repeat. Several make a queue."""
    if queued and (folder or name):
        raise InputError("--dir and --name are for one run. Those of a queue are named after their files.")
    if queued and sft_first:
        raise InputError("--sft-first is for one file. In a queue, give the SFT's file as model.adapter.")
    with _on_first_rank() as build:
        tomls, changes = list(map(find_source, [source, *(queued or [])])), parse_assignments(assignments or [])
        with discarded_on_error(folder := chosen_folder(folder, name)) as made:
            if sft_first:
                settings = load_run_settings(tomls[0], changes)
                made += create_sft_first(settings, folder or unused_folder(tomls[0].stem), tomls[0])
            else:
                made += create_runs(tomls, changes, folder, Printer(sys.stdout))
            _train(made, headless, detach, language, build, is_new=True)


def resume(
    name: Annotated[str | None, Argument(metavar="[RUN]", help="Default: the latest session.")] = None,
    assignments: Assignments = None,
    headless: Headless = False,
    reload_rewards: Annotated[
        bool, Option("--reload-rewards", help="Take up changes to the original reward files.")
    ] = False,
    language: Language = None,
    version: RestoredRewards = None,
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Go on though the data or the model has changed.")
    ] = False,
    detach: Detach = False,
    queued: Annotated[list[str] | None, Argument(metavar="[MORE]...", help="To continue after it, in turn.")] = None,
) -> None:
    """Continue a session or a sweep exactly where it stopped, or attach to it if it is still going."""
    with _on_first_rank() as build:
        runs = {each.folder: each for each in map(find_run, [name, *(queued or [])])}.values()
        changes, printer = parse_assignments(assignments or []), Printer(sys.stdout)
        waiting = list[Session | Sweep]()
        for each in runs:
            has_more = prepare_resume(each, changes, printer, version, reload_rewards, accept_changes)
            waiting += [each] if has_more else waiting_for(each)
        if waiting:
            _train(waiting, headless, detach, language, build)


def open_session(name: Run, language: Language = None) -> None:
    """Look at a session or a sweep, live or finished, without loading a model."""
    show_app(find_run(name), train=False, language=language)


def fork(
    name: Run,
    step: CheckpointStep = None,
    folder: Folder = None,
    assignments: Assignments = None,
    version: RestoredRewards = None,
    new_name: Name = None,
) -> None:
    """Make a new session from an earlier checkpoint, ready to resume. A sweep gives a new sweep."""
    parent = find_run(name) if version is None else find_session(name)
    child = fork_run(parent, step, parse_assignments(assignments or []), Printer(), folder, new_name, version)
    sessions = sessions_of(child)
    is_finished = all(each.steps_done >= each.settings.train.steps for each in sessions)
    going_on = command("tiller", "resume", child.folder, *(["--set", "train.steps=N"] if is_finished else []))
    at = max((each.steps_done for each in sessions), default=0)
    print(one_line(f"Forked {parent.name} at step {at}. Go on with: {going_on}"))


def show_app(session: Session | Sweep | None, train: bool, is_new: bool = False, language: str | None = None) -> None:
    if session:  # One that cannot be read is an error here, not inside the app.
        (session.current if isinstance(session, Sweep) else session).status()
    if not has_terminal():
        raise InputError(
            "The workbench needs a terminal; over SSH, use `ssh -t`. "
            "Without one, use `tiller run`, `tiller metrics` or `tiller rollouts`."
        )
    from tui.launch import launch  # Textual is slow to import, and most commands do without it.

    if farewell := launch(session, train, is_new, language):
        print(printable(farewell))


def _train(
    runs: list[Session | Sweep], headless: bool, detach: bool, language: str | None, build: Build, is_new: bool = False
) -> None:
    """The app goes on along a chain by itself, but it takes no queue of other runs."""
    is_one_chain = len(in_their_chains(runs[:1])) == len(chained := in_their_chains(runs))
    if detach:
        _train_in_background(chained, build)
    elif is_one_chain and not headless and build is build_trainer and has_terminal():
        show_app(chained[0], train=True, is_new=is_new and len(runs) == 1, language=language)
    else:
        train_headless(chained, build)


def _train_in_background(runs: list[Session | Sweep], build: Build) -> None:
    if build is not build_trainer:
        raise InputError("--detach cannot take several ranks along. Run mlx.launch under nohup or tmux.")
    if live_session(runs[0]) and len(in_their_chains(runs[:1])) == len(runs):
        steer(runs[0], Resume())
    else:
        relaunch(*runs)
    names, first = ", ".join(each.name for each in runs), runs[0]
    print(one_line(f"Training in the background: {names}. The log is {first.folder / LOG_NAME}."))
    print(one_line(f"Watch with `{command_on(first, 'resume')}`, or stop with `{command_on(first, 'stop')}`."))


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


@contextmanager
def _on_first_rank() -> Iterator[Build]:
    """How to build a trainer. On the other ranks of `mlx.launch`, this does their whole part and ends the command."""
    if not _is_launched():
        yield build_trainer
        return
    from engine.ranks.network import Network  # Loads MLX.
    from engine.ranks.roles import follow, leading

    if (network := Network()).rank:
        follow(network)
        raise Exit
    with leading(network) as build:
        yield build


def _is_launched() -> bool:
    """With one host, the ring's list of them is left empty."""
    hosts = os.environ.get("MLX_HOSTFILE")
    return "MLX_RANK" in os.environ and (hosts is None or Path(hosts).stat().st_size > 1)
