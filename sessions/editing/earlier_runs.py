"""Lets a session stand where a model or an adapter is asked for.

Its last checkpoint is copied out as an adapter, with no model loaded. The copy is named by its content, so it stays
the same when that session trains on, is renamed or is removed.
"""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.host.home import private_folder
from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.settings import Settings
from engine.settings.keys import OTHER_MODELS, Changes
from engine.settings.loading import load_settings, read_document
from engine.settings.tables import dotted
from presets import bundled_path
from sessions.editing.partitions import TRAINED_FILE, trained_keys
from sessions.store.atomic import new_folder
from sessions.store.home import all_sessions
from sessions.store.migrations import adapter_config
from sessions.store.session import Session

_ADAPTER, _TRAINED = "model.adapter", "weights/"


def load_run_settings(path: Path, changes: Changes | None = None) -> Settings:
    """As `load_settings`, for a run whose models may be given as sessions."""
    return load_settings(path, with_sessions_as_adapters(changes or {}, dotted(read_document(path)), path.parent))


def with_sessions_as_adapters(
    changes: Changes, written: dict[str, Any] | None = None, folder: Path | None = None
) -> Changes:
    """`written` holds the settings, by dotted key, of a file in `folder`."""
    changes, values = dict(changes), (written or {}) | changes
    for key in (_ADAPTER, *OTHER_MODELS):
        starts = [Path.cwd() if key in changes else None, folder]
        if not isinstance(name := values.get(key), str) or not (session := _session_named(name, starts)):
            continue
        if key != _ADAPTER and session.has_saved_adapter() and session.adapter_folder.is_dir():
            changes[key] = str(session.folder)  # The engine reads that as it is.
            continue
        changes[key] = str(adapter_of(session, key))
        if key == _ADAPTER and "model.name" not in values:
            changes |= {f"model.{each}": value for each, value in _base_of(session).items()}
    return changes


def adapter_of(session: Session, key: str) -> Path:
    from safetensors.numpy import load_file, save_file

    settings = session.settings
    if not settings.method.needs.model or not session.checkpoints.steps():
        raise InputError(f"{key}: {session.name} has trained no language model yet.")
    step = session.checkpoints.require(None)
    arrays, values = session.checkpoints.files(step)
    with arrays.open("rb") as file:
        key_of_content = hashlib.file_digest(file, "sha256")
    key_of_content.update(settings.model.model_dump_json().encode() + settings.lora.model_dump_json().encode())
    target = private_folder("adapters") / f"{session.folder.name}-step-{step}-{key_of_content.hexdigest()[:8]}"
    if target.is_dir():
        return target.resolve()
    trained = {
        name.removeprefix(_TRAINED): each for name, each in load_file(arrays).items() if name.startswith(_TRAINED)
    }
    state, base = json.loads(values.read_bytes()), _base_of(session)
    config = adapter_config(state, settings, trained)
    if settings.model.adapter and settings.lora.language != settings.lora.vision and state.get("with_images"):
        # The side that it left frozen is not in its checkpoints.
        with contextlib.suppress(FileNotFoundError):
            trained = load_file(Path(settings.model.adapter) / "adapters.safetensors") | trained
    if f"{SCORE_HEAD}.weight" in trained:  # A reward model is loaded with no output layer.
        trained = {name: each for name, each in trained.items() if "lm_head." not in name}
    with new_folder(target) as folder:
        for head in (VALUE_HEAD, SCORE_HEAD):
            if own := {
                name.partition(".")[2]: trained.pop(name) for name in list(trained) if name.startswith(f"{head}.")
            }:
                save_file(own, folder / f"{head}.safetensors")
        save_file(trained, folder / "adapters.safetensors")
        (folder / TRAINED_FILE).write_text(json.dumps(sorted(trained_keys(session, step))))
        named = {"model": bundled_path(base["name"])} | ({"revision": base["revision"]} if "revision" in base else {})
        (folder / "adapter_config.json").write_text(json.dumps(named | config, indent=2) + "\n")
    return target.resolve()


def _session_named(name: str, starts: list[Path | None]) -> Session | None:
    """A folder of that name comes first, whatever it is."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        for folder in (start / Path(name).expanduser() for start in starts if start):
            if folder.exists():
                return Session(folder) if Session(folder).journal.path.is_file() else None
    matches = [session for session in all_sessions() if session.name == name]
    if len(matches) > 1:
        raise InputError(
            f"Several sessions are named '{name}'. Give its folder: {', '.join(str(each.folder) for each in matches)}."
        )
    return matches[0] if matches else None


def _base_of(session: Session) -> dict[str, Any]:
    model = session.settings.model
    base = model.model_dump(exclude={"adapter", "trust_remote_code"}, exclude_none=True)
    return base | {"revision": commit} if (commit := session.commits.get(model.hub_key)) else base
