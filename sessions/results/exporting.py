"""Exports a checkpoint, and says where the export differs from it. The run may be training meanwhile."""

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import LEAST_UPDATE_KEPT, Metrics
from engine.host.home import private_folder
from engine.host.partials import scratch_in
from engine.trainer import export_state, export_state_for_ollama, export_state_for_peft, fuse_state
from sessions.editing.inputs import check_models
from sessions.results import model_card
from sessions.results.export_rows import export_table
from sessions.results.uploading import Upload, repository_in
from sessions.rollouts.query_words import parse_steps
from sessions.store.atomic import new_folder, write_file
from sessions.store.scores import Step, chosen_step
from sessions.store.session import Session
from sessions.store.trust import as_trusted

Kind = Literal["adapter", "peft", "fused", "ollama", "pairs", "sft", "csv"]
MODEL_KINDS = ("adapter", "peft", "fused", "ollama")


@dataclass(frozen=True)
class Request:
    """`steps` and `min_reward` choose stored rows, and `is_public` is for a repository of the hub."""

    kind: str = "adapter"
    step: Step = None
    dtype: str | None = None
    trust_remote_code: bool = False
    steps: str | None = None
    min_reward: float | None = None
    is_public: bool = False


def export(
    session: Session, target: str, request: Request, control: Control, confirm: Callable[[], bool] = lambda: True
) -> Metrics:
    """What it wrote, with `warnings`, each of which is a notice too. An upload to the hub waits for `confirm`."""
    repository, step = repository_in(target), chosen_step(session, request.step)
    _check_request(session, request, is_for_hub=bool(repository))
    if repository:
        upload = Upload(repository, request.is_public)
        with scratch_in(private_folder("uploads")) as scratch:
            report = _export_model(session, scratch / "export", request, step, control)
            sent = upload.send(session, scratch / "export", control, confirm)
        return {key: value for key, value in report.items() if key not in ("folder", "file")} | sent
    path = Path(target).expanduser()
    if request.kind in MODEL_KINDS:
        return _export_model(session, path, request, step, control)
    steps = parse_steps(request.steps) if request.steps else (step, step)
    rows = export_table(session, request.kind, path, steps, request.min_reward)
    return {"file": str(path), "rows": rows, "warnings": []}


def _export_model(session: Session, target: Path, request: Request, step: int | None, control: Control) -> Metrics:
    check_models(session)
    report = _write_model(session, target, request, session.checkpoints.require(step), control)
    warnings = list(_warnings(session, report, is_rounded_on_request=bool(request.dtype)))
    for warning in warnings:
        control.emit(Notice(f"warning: {warning}"))
    return report | {"warnings": warnings}


def _write_model(session: Session, target: Path, request: Request, step: int, control: Control) -> Metrics:
    """An export that is one file goes in the folder `target`, or is `target` if that has the file's suffix."""
    settings = as_trusted(session.engine_settings(session.revision), request.trust_remote_code)
    state, name, dtype = session.checkpoints.load(step), settings.method.export_file, request.dtype
    if name and target.suffix == Path(name).suffix and not target.is_dir():
        if target.exists():
            raise InputError(f"{target} already exists. Choose another.")
        with tempfile.TemporaryDirectory() as scratch:
            figures = export_state(settings, state, Path(scratch), control)
            write_file(target, (Path(scratch) / name).read_bytes())
        return {"step": step, "folder": str(target.parent), "file": str(target), **figures}
    with new_folder(target, mode=0o777) as folder:
        if request.kind == "fused":
            figures = fuse_state(settings, state, folder, control, dtype and re.sub("-?bit", "-bit", dtype))
            library = "mlx" if "bit" in figures["dtype"] else "transformers"
        elif request.kind == "ollama":
            data = settings.data.model_copy(update={"system": model_card.system_prompt_of(session, step)})
            prompted = settings.model_copy(update={"data": data})
            figures, library = export_state_for_ollama(prompted, state, folder, control, dtype), "gguf"
        elif request.kind == "peft":
            figures, library = export_state_for_peft(settings, state, folder, control), "peft"
        else:
            figures, library = export_state(settings, state, folder, control), "mlx"
        if settings.method.needs.model:
            write_file(folder / model_card.FILE, model_card.model_card(session, step, library).encode())
    return {"step": step, "folder": str(target), **({"file": str(target / name)} if name else {}), **figures}


def _check_request(session: Session, request: Request, is_for_hub: bool) -> None:
    kind, dtype, method = request.kind, request.dtype, session.settings.method
    if kind not in get_args(Kind):
        raise InputError(f"A run is exported as one of {', '.join(get_args(Kind))}, and not as '{kind}'.")
    if (request.steps or request.min_reward is not None) and kind not in ("pairs", "sft"):
        raise InputError("--steps and --min-reward choose the rows of --as pairs and --as sft only.")
    if dtype and kind == "ollama" and not re.fullmatch(r"b?float16|float32", dtype):
        raise InputError("--dtype of --as ollama is float32, bfloat16 or float16. `ollama create -q` can quantise it.")
    if dtype and (kind not in ("fused", "ollama") or not re.fullmatch(r"b?float16|float32|[468]-?bit", dtype)):
        raise InputError(
            "--dtype chooses the precision of --as fused and --as ollama only: "
            "float32, bfloat16, float16, 8-bit, 6-bit or 4-bit."
        )
    if kind in ("peft", "fused", "ollama") and not method.needs.model:
        raise InputError(f"--as {kind}: {method.name} has no adapter. Leave that out.")
    if kind == "ollama" and not method.writes:
        raise InputError(f"--as ollama: what {method.name} trains does not answer prompts. Use --as fused.")
    if kind == "ollama" and any(
        group.environment.get("tools") or group.columns.get(session.settings.data.columns.tools or "tools")
        for group in session.groups(session.steps_done)
    ):
        raise InputError("--as ollama: this run's prompts list tools, which its Modelfile would not. Use --as fused.")
    if is_for_hub and kind not in MODEL_KINDS:
        raise InputError(f"Only a model is sent to the hub. Write --as {kind} to a file.")
    if request.is_public and not is_for_hub:
        raise InputError("--public is for --to hf://USER/NAME.")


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
