"""Goes on with a stored run: edits it for a resume, forks it, and follows it to its end."""

import time
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Printed
from engine.settings.keys import Changes
from engine.settings.loading import anchor_changes
from sessions.editing.earlier_runs import with_sessions_as_adapters
from sessions.editing.edits import check_edit, check_not_varied, reopen
from sessions.editing.fork import fork_session, fork_sweep
from sessions.editing.housekeeping import chosen_folder
from sessions.editing.inputs import accept_changed_inputs
from sessions.editing.outside_edits import changed_originals
from sessions.formatting.wording import remark_on_step
from sessions.link.attaching import SECONDS_TO_START_LISTENING, Attachment, attach
from sessions.link.messages import StatusChanged, StepFinished
from sessions.rollouts.reward_versions import edit_to_version
from sessions.running.runner import Runner
from sessions.store.home import remember, unused_folder
from sessions.store.revisions import Edit
from sessions.store.scores import Step, chosen_step
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import Writer

_SECONDS_BETWEEN_EVENTS, _SECONDS_BETWEEN_FILE_CHECKS = 0.1, 2.0


def prepare_resume(
    run: Run,
    changes: Changes,
    control: Control,
    version: int | None = None,
    reload_rewards: bool = False,
    accept_changes: bool = False,
) -> bool:
    """Applies the edits to every session of the run, live or stored, or to none. True if there is more to train."""
    changes, edits = _anchored(changes, run), dict[Session, Edit]()
    for session in sessions_of(run):
        reloaded = changed_originals(session).edit if reload_rewards else Edit()
        edits[session] = edit_to_version(session, version) | reloaded | Edit(changes)
    if isinstance(run, Sweep):
        check_not_varied(run, changes)
        for session, edit in edits.items():
            if edit:
                check_edit(session, edit, control)
    for session, edit in edits.items():
        if summary := _apply(session, edit, accept_changes, control):
            control.emit(Notice(summary if session is run else f"{session.name}: {summary}"))
    if all(session.status().state is RunState.FINISHED for session in edits):
        step = max((session.steps_done for session in edits), default=0)
        control.emit(Notice(f"{run.name} is finished at step {step}. To go on, raise train.steps with --set."))
        return False
    remember(run)
    return True


def fork_run(
    parent: Run,
    step: Step,
    changes: Changes,
    control: Control,
    folder: Path | None = None,
    name: str | None = None,
    version: int | None = None,
) -> Run:
    """`version` is one of a session's rewards, to go on with."""
    changes, folder = _anchored(changes, parent), chosen_folder(folder, name) or unused_folder(f"{parent.name}-fork")
    if isinstance(parent, Sweep):
        return fork_sweep(parent, step, folder, changes, control)
    edit = edit_to_version(parent, version) | Edit(changes)
    return fork_session(parent, chosen_step(parent, step), folder, edit.changes, control, edit.code)


def follow(driver: Runner | Attachment, session: Session, control: Control) -> None:
    """Passes its events on until it ends, with a notice of whatever else a person who is waiting should know."""
    next_check, has_ended, has_trained = 0.0, False, False
    while not has_ended:
        has_ended = driver.wait(_SECONDS_BETWEEN_EVENTS)
        for event in driver.events.collect():
            control.emit(event)
            match event:
                case StepFinished(metrics) if remark := remark_on_step(metrics):
                    control.emit(Notice(remark))
                case Printed():
                    control.emit(Notice(f"What rewards print goes to {session.reward_log_path}."))
                case StatusChanged(status) if isinstance(driver, Attachment) and status.state is not RunState.STOPPED:
                    has_trained |= status.state is RunState.TRAINING
                    # The app that has it would wait for a person.
                    has_ended |= status.state is RunState.FINISHED or (has_trained and bool(status.reason))
        if time.monotonic() >= next_check:
            next_check = time.monotonic() + _SECONDS_BETWEEN_FILE_CHECKS
            for path in changed_originals(session).paths:
                remedy = "To take the change, resume with --reload-rewards."
                control.emit(Notice(f"{path} has changed, and the run still uses its own copy. {remedy}"))


def _anchored(changes: Changes, run: Run) -> Changes:
    return anchor_changes(with_sessions_as_adapters(changes), run.folder)


def _apply(session: Session, edit: Edit, accept_changes: bool, control: Control) -> str:
    """The edit's summary."""
    if attachment := attach(session, SECONDS_TO_START_LISTENING):
        try:
            if accept_changes:
                raise InputError(
                    "--accept-changes: the run is still going, with what it read at its start. Stop it first."
                )
            return attachment.apply(edit) if edit else ""
        finally:
            attachment.let_go()
    with Writer(session) as writer:
        checked = reopen(writer, edit, control)
        if accept_changes:
            accept_changed_inputs(writer)
    return checked.summary if checked else ""
