"""Exports a checkpoint, and says where the export differs from it. The run may be training meanwhile."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import LEAST_UPDATE_KEPT, Metrics
from engine.trainer import export_state, export_state_for_peft, fuse_state
from sessions.editing.inputs import check_models
from sessions.results import model_card
from sessions.results.export_rows import export_table
from sessions.rollouts.query_words import parse_steps
from sessions.store.atomic import new_folder, write_file
from sessions.store.session import Session
from sessions.store.trust import as_trusted

Kind = Literal["adapter", "peft", "fused", "pairs", "sft", "csv"]
MODEL_KINDS = ("adapter", "peft", "fused")


def export(
    session: Session,
    target: Path,
    kind: str,
    control: Control,
    step: int | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    steps: str | None = None,
    min_reward: float | None = None,
) -> Metrics:
    """What it wrote, with `warnings`, each of which is a notice too. `steps` and `min_reward` choose stored rows."""
    _check_request(session, kind, dtype, chooses_rows=bool(steps) or min_reward is not None)
    if kind not in MODEL_KINDS:
        rows = export_table(session, kind, target, parse_steps(steps) if steps else (step, step), min_reward)
        return {"file": str(target), "rows": rows, "warnings": []}
    report = _export_model(session, target, kind, control, step, dtype, trust_remote_code)
    warnings = list(_warnings(session, report, is_rounded_on_request=bool(dtype)))
    for warning in warnings:
        control.emit(Notice(f"warning: {warning}"))
    return report | {"warnings": warnings}


def _export_model(
    session: Session, target: Path, kind: str, control: Control, step: int | None, dtype: str | None, is_trusted: bool
) -> Metrics:
    """An export that is one file goes in the folder `target`, or is `target` if that has the file's suffix."""
    check_models(session)
    step, settings = session.checkpoints.require(step), session.engine_settings(session.revision)
    settings, name = as_trusted(settings, is_trusted), settings.method.export_file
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
            figures = fuse_state(settings, state, folder, control, dtype and re.sub("-?bit", "-bit", dtype))
            library = "mlx" if "bit" in figures["dtype"] else "transformers"
        elif kind == "peft":
            figures, library = export_state_for_peft(settings, state, folder, control), "peft"
        else:
            figures, library = export_state(settings, state, folder, control), "mlx"
        if settings.method.needs.model:
            write_file(folder / model_card.FILE, model_card.model_card(session, step, library).encode())
    return {"step": step, "folder": str(target), **({"file": str(target / name)} if name else {}), **figures}


def _check_request(session: Session, kind: str, dtype: str | None, chooses_rows: bool) -> None:
    if kind not in get_args(Kind):
        raise InputError(f"A run is exported as one of {', '.join(get_args(Kind))}, and not as '{kind}'.")
    if chooses_rows and kind not in ("pairs", "sft"):
        raise InputError("--steps and --min-reward choose the rows of --as pairs and --as sft only.")
    if dtype and (kind != "fused" or not re.fullmatch(r"b?float16|float32|[468]-?bit", dtype)):
        raise InputError(
            "--dtype chooses the precision of --as fused only: float32, bfloat16, float16, 8-bit, 6-bit or 4-bit."
        )
    if kind in ("peft", "fused") and not (method := session.settings.method).needs.model:
        raise InputError(f"--as {kind}: {method.name} has no adapter. Leave that out.")


def _warnings(session: Session, report: Metrics, is_rounded_on_request: bool) -> Iterator[str]:
    settings = session.settings
    if report.get("base_is_for_mlx"):
        yield "its base was converted for MLX. In transformers, load the model that it was converted from."
    if settings.model.quantize and not report["whole_model"]:
        yield "it was trained on a base quantised as it loaded, so on the unquantised one it differs a little."
    if (kept := report.get("update_kept")) is not None and kept < LEAST_UPDATE_KEPT:
        yield (
            f"rounding to {report['dtype']} lost {1 - kept:.1%} of the update, so this is not the model that "
            "was trained. Leave out --dtype to keep it."
        )
    elif is_rounded_on_request and report["reload_difference"] > report["change_from_start"] > 0:
        yield (
            f"rounding to {report['dtype']} moved the logits by {report['reload_difference']:.2g}, and "
            f"training only by {report['change_from_start']:.2g}. Evaluate this model before you rely on it."
        )
    if report.get("library") == "mlx-vlm" and not report["whole_model"] and model_card.describe_images(settings.data):
        yield (
            "with an adapter, mlx-vlm prepares images as the base does, and not as the run did. "
            "--as fused keeps the run's settings."
        )
