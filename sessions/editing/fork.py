"""A new session that begins at another's checkpoint, and needs nothing of it afterwards."""

import shutil
from itertools import chain
from pathlib import Path

from engine.core.control import Control
from engine.core.declaration import Change
from engine.core.errors import InputError
from engine.core.records import Group
from engine.settings.keys import Changes
from sessions.editing.edits import check_edit, check_not_varied
from sessions.editing.inputs import inputs_kept
from sessions.editing.partitions import partition_after, with_partition
from sessions.store import map_code, migrations
from sessions.store.atomic import new_folder
from sessions.store.home import remember
from sessions.store.revisions import Edit, Revision
from sessions.store.reward_code import Code, write_folder
from sessions.store.scores import Step, chosen_step
from sessions.store.session import Session
from sessions.store.sweep import Sweep
from sessions.store.writer import Writer


def fork_session(
    parent: Session, step: int | None, folder: Path, changes: Changes, control: Control, code: Code | None = None
) -> Session:
    """`code` holds reward files that take the place of those in force at that step."""
    last = parent.checkpoints.require(step)
    with new_folder(folder) as partial:
        child = Session(partial)
        _fill(child, parent, _copy_checkpoints(parent, child, step, last), Edit(changes, code or {}), control)
    session = Session(folder)
    remember(session)
    return session


def fork_sweep(parent: Sweep, step: Step, folder: Path, changes: Changes, control: Control) -> Sweep:
    """A fork of each of its sessions. One that has not come as far as `step` is forked where it stands."""
    check_not_varied(parent, changes)
    sessions = parent.sessions
    if isinstance(step, int) and step > (furthest := max((session.steps_done for session in sessions), default=0)):
        raise InputError(f"--step {step}: no run of {parent.name} is past step {furthest}.")
    with new_folder(folder) as partial:
        for session in sessions:
            stored = session.checkpoints
            own = chosen_step(session, step) if stored.steps() else None
            own = own if own is not None and own <= session.steps_done else None
            (child := Session(partial / session.folder.name)).folder.mkdir(0o700)
            own = _copy_checkpoints(session, child, own, stored.require(own)) if stored.steps() else 0
            _fill(child, session, own, Edit(changes), control)
        Sweep(partial).describe(parent.varied, [session.folder.name for session in sessions])
    remember(sweep := Sweep(folder))
    return sweep


def revision_for_fork(parent: Session, step: int) -> Revision:
    """That of the step. A parent that is itself a fork hands on the changes that it was made with, such as a repair."""
    origin = parent.fork_point
    return parent.revision_at(max(step, origin[1] + 1) if origin else step)


def _copy_checkpoints(parent: Session, child: Session, step: int | None, last: int) -> int:
    """The step that the fork begins at. These come first, since a live parent may prune them at any time.

    `last` is what `require` gave for `step`. That reads a whole checkpoint, so it is asked again only after a prune.
    """
    while True:
        parent.checkpoints.copy_through(last, child.checkpoints)
        if last in child.checkpoints.steps():
            return last
        shutil.rmtree(child.checkpoints.folder, ignore_errors=True)
        last = parent.checkpoints.require(step)


def _fill(child: Session, parent: Session, step: int, edit: Edit, control: Control) -> None:
    revision = revision_for_fork(parent, step)
    if revision.settings.train.steps <= step:
        # The parent was extended right here. Without the same extension the fork would have nothing to do.
        edit = Edit({"train.steps": parent.settings.train.steps}) | edit
    with Writer(child) as writer:
        inherited = [entry for entry in parent.entries if "settings" in entry and entry["step"] <= revision.first_step]
        child.journal.append(entry | {"step": min(entry["step"], step + 1)} for entry in inherited)
        if parent.migration.is_needed:
            writer.record(migrations.EVENT, **parent.migration.record(is_complete=not parent.migration.is_pending))
        for version in range(1, revision.reward_version + 1):
            if parent.reward_folder(version).exists():
                shutil.copytree(parent.reward_folder(version), child.reward_folder(version))
        if (parent.folder / map_code.FOLDER).is_dir():
            shutil.copytree(parent.folder / map_code.FOLDER, child.folder / map_code.FOLDER)
        write_folder(child.working_copy, child.reward_code())
        for log, copy in zip(parent.step_logs, child.step_logs, strict=True):
            log.copy_through(step, copy.path)
        _copy_images(parent, child)
        for file in (parent.pins_path, parent.verdicts_path):
            if file.exists():
                shutil.copyfile(file, child.folder / file.name)
        writer.write_toml(revision.settings)
        writer.record("forked", step=step, parent=str(parent.folder))
        _record_inputs(writer, parent, step, {}, commits=parent.commits, rows=parent.training_rows)
        if checked := check_edit(child, edit, control, allowed=Change.FORK):
            writer.commit(checked.proposal)
            _record_inputs(writer, parent, step, checked.proposal.changes)
        if (child.settings.data, child.settings.method.name) != (revision.settings.data, revision.settings.method.name):
            _check_data(child, control)


def _record_inputs(writer: Writer, parent: Session, step: int, changes: Changes, **details: object) -> None:
    partition = partition_after(parent, changes).model_dump(exclude_defaults=True)
    writer.record("inputs", step=step, digests=inputs_kept(parent, changes), partition=partition, **details)


def _copy_images(parent: Session, child: Session) -> None:
    if parent.images_folder.is_dir():
        child.images_folder.mkdir()
        rows = chain(child.rollouts.rows(), child.held_out.rows())
        for path in {path for row in rows for path in parent.image_paths(Group.from_json(row))}:
            if path.is_file():
                shutil.copyfile(path, child.images_folder / path.name)


def _check_data(session: Session, control: Control) -> None:
    """Data cannot change on resume, so a mistake in it has to show now."""
    from engine.data.curriculum.feed import Feed
    from engine.data.dataset import load_dataset

    settings = with_partition(session, session.engine_settings(session.revision))
    dataset = load_dataset(settings.pinned_data, control, settings.method, settings.partition)
    Feed(dataset, settings.seed, settings.curriculum)
