"""Evaluates or exports a stored checkpoint. The session is only read, so it may be training meanwhile."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import Metrics
from engine.trainer import Trainer, build_trainer, export_state, fuse_state
from sessions.editing.inputs import changed_inputs
from sessions.store.atomic import new_folder, write_file
from sessions.store.session import Session


@contextmanager
def restored(session: Session, step: int, control: Control) -> Iterator[Trainer]:
    """Under the session's latest rewards and settings, so that any two steps can be compared."""
    with closing(build_trainer(session.engine_settings(session.revision), control)) as trainer:
        if changes := changed_inputs(session, trainer):
            control.emit(Notice(changes))
        trainer.restore(session.checkpoints.load(step))
        yield trainer


def evaluate_checkpoint(session: Session, step: int | None, control: Control) -> Metrics:
    step, revision = session.checkpoints.require(step), session.revision
    with restored(session, step, control) as trainer:
        figures = trainer.evaluate(control)
    if figures is None:
        raise InputError(
            f"{session.name} has no held-out rows to evaluate on. Set data.holdout or data.eval_split in a new run."
        )
    return {"step": step, **figures, "reward_version": revision.reward_version}


def fuse_checkpoint(
    session: Session, step: int | None, target: Path, control: Control, precision: str | None = None
) -> Metrics:
    step, settings = session.checkpoints.require(step), session.engine_settings(session.revision)
    if not settings.method.needs.model:
        raise InputError(f"--as fused: {settings.method.name} has no adapter to fuse. Leave that out.")
    with new_folder(target) as folder:
        figures = fuse_state(settings, session.checkpoints.load(step), folder, control, precision)
    return {"step": step, "folder": str(target), **figures}


def export_checkpoint(session: Session, step: int | None, target: Path, control: Control) -> Metrics:
    """An export that is one file goes in the folder `target`, or is `target` if that has the file's suffix."""
    step, settings = session.checkpoints.require(step), session.engine_settings(session.revision)
    state, name = session.checkpoints.load(step), settings.method.export_file
    if name and target.suffix == Path(name).suffix and not target.is_dir():
        if target.exists():
            raise InputError(f"{target} already exists. Choose another.")
        with tempfile.TemporaryDirectory() as scratch:
            figures = export_state(settings, state, Path(scratch), control)
            write_file(target, (Path(scratch) / name).read_bytes())
        return {"step": step, "folder": str(target.parent), "file": str(target), **figures}
    with new_folder(target) as folder:
        figures = export_state(settings, state, folder, control)
    return {"step": step, "folder": str(target), **({"file": str(target / name)} if name else {}), **figures}
