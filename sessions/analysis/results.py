"""Evaluates or exports a stored checkpoint. The session is only read, so it may be training meanwhile."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import Metrics
from engine.trainer import Trainer, build_trainer, export_state, export_state_for_peft, fuse_state
from sessions.analysis import model_card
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
    with new_folder(target, mode=0o777) as folder:
        figures = fuse_state(settings, session.checkpoints.load(step), folder, control, precision)
        _write_card(session, step, folder, "mlx" if "bit" in figures["dtype"] else "transformers")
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
    with new_folder(target, mode=0o777) as folder:
        figures = export_state(settings, state, folder, control)
        if settings.method.needs.model:
            _write_card(session, step, folder, "mlx")
    return {"step": step, "folder": str(target), **({"file": str(target / name)} if name else {}), **figures}


def export_for_peft(session: Session, step: int | None, target: Path, control: Control) -> Metrics:
    step, settings = session.checkpoints.require(step), session.engine_settings(session.revision)
    if not settings.method.needs.model:
        raise InputError(f"--as peft: {settings.method.name} has no adapter. Leave that out.")
    with new_folder(target, mode=0o777) as folder:
        figures = export_state_for_peft(settings, session.checkpoints.load(step), folder, control)
        _write_card(session, step, folder, "peft")
    return {"step": step, "folder": str(target), **figures}


def export_as(
    session: Session, kind: str, step: int | None, target: Path, control: Control, precision: str | None = None
) -> Metrics:
    if kind not in ("adapter", "peft", "fused"):
        raise InputError(f"A model is exported as adapter, peft or fused, and not as '{kind}'.")
    if precision and (kind != "fused" or not re.fullmatch(r"b?float16|float32|[468]-?bit", precision)):
        raise InputError(
            "--dtype chooses the precision of --as fused only: float32, bfloat16, float16, 8-bit, 6-bit or 4-bit."
        )
    if kind == "fused":
        return fuse_checkpoint(session, step, target, control, precision and re.sub("-?bit", "-bit", precision))
    return (export_for_peft if kind == "peft" else export_checkpoint)(session, step, target, control)


def _write_card(session: Session, step: int, folder: Path, library: str) -> None:
    write_file(folder / model_card.FILE, model_card.model_card(session, step, library).encode())
