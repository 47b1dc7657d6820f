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
from engine.trainer import Fingerprinted, Trainer, build_trainer, export_state, export_state_for_peft, fuse_state
from sessions.editing.inputs import changed_inputs, check_models
from sessions.editing.partitions import with_partition
from sessions.results import model_card
from sessions.store.atomic import new_folder, write_file
from sessions.store.session import Session
from sessions.store.trust import as_trusted


@contextmanager
def restored(session: Session, step: int, control: Control) -> Iterator[Trainer]:
    """Under the session's latest rewards and settings, so that any two steps can be compared."""
    check_models(session)
    with closing(build_trainer(with_partition(session, session.engine_settings(session.revision)), control)) as trainer:
        if isinstance(trainer, Fingerprinted) and (changes := changed_inputs(session, trainer.fingerprints)):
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


def export_as(
    session: Session,
    kind: str,
    step: int | None,
    target: Path,
    control: Control,
    precision: str | None = None,
    trust_remote_code: bool = False,
) -> Metrics:
    """An export that is one file goes in the folder `target`, or is `target` if that has the file's suffix."""
    _check_kind(session, kind, precision)
    check_models(session)
    step, settings = session.checkpoints.require(step), session.engine_settings(session.revision)
    settings, name = as_trusted(settings, trust_remote_code), settings.method.export_file
    state = session.checkpoints.load(step)
    if name and target.suffix == Path(name).suffix and not target.is_dir():
        if target.exists():
            raise InputError(f"{target} already exists. Choose another.")
        with tempfile.TemporaryDirectory() as scratch:
            figures = export_state(settings, state, Path(scratch), control)
            write_file(target, (Path(scratch) / name).read_bytes())
        return {"step": step, "folder": str(target.parent), "file": str(target), **figures}
    with new_folder(target, mode=0o777) as folder:
        if kind == "fused":
            figures = fuse_state(settings, state, folder, control, precision and re.sub("-?bit", "-bit", precision))
            library = "mlx" if "bit" in figures["dtype"] else "transformers"
        elif kind == "peft":
            figures, library = export_state_for_peft(settings, state, folder, control), "peft"
        else:
            figures, library = export_state(settings, state, folder, control), "mlx"
        if settings.method.needs.model:
            write_file(folder / model_card.FILE, model_card.model_card(session, step, library).encode())
    return {"step": step, "folder": str(target), **({"file": str(target / name)} if name else {}), **figures}


def _check_kind(session: Session, kind: str, precision: str | None) -> None:
    if kind not in ("adapter", "peft", "fused"):
        raise InputError(f"A model is exported as adapter, peft or fused, and not as '{kind}'.")
    if precision and (kind != "fused" or not re.fullmatch(r"b?float16|float32|[468]-?bit", precision)):
        raise InputError(
            "--dtype chooses the precision of --as fused only: float32, bfloat16, float16, 8-bit, 6-bit or 4-bit."
        )
    if kind != "adapter" and not (method := session.settings.method).needs.model:
        raise InputError(f"--as {kind}: {method.name} has no adapter. Leave that out.")
