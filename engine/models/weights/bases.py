"""How an exported adapter names its base. One on this machine is named by its weights, and never by its path."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.data.fingerprints import folder_fingerprints
from engine.host.home import home

_DIGEST = "model_digest"


def base_entries(name: str, folder: Path) -> dict[str, str]:
    """For `adapter_config.json`. The hub's cache names a model's folder by its commit."""
    if not Path(name).is_absolute():
        return {"model": name, "revision": folder.name}
    link = _link_to(digest := _digest(folder))
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
    return {"model": folder.name, _DIGEST: digest}


def base_of(adapter: Path, config: dict[str, Any], policy_name: str) -> str:
    """A hub id or a folder: where the base was when it was exported, the policy's own, or one beside the adapter."""
    name = config.get("model") or config.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise InputError(f"model.adapter: the adapter in {adapter} does not name its base as `model` in its config.")
    if _DIGEST not in config or Path(name).is_absolute():
        return name
    for folder in (_link_to(str(config[_DIGEST])).resolve(), Path(policy_name), adapter.parent / name):
        if folder.is_absolute() and _digest(folder) == config[_DIGEST]:
            return str(folder)
    raise InputError(
        f"model.adapter: the adapter in {adapter} was trained on the folder '{name}', which has moved or changed. "
        "Put that folder beside the adapter's, or give its path as `model` in adapter_config.json."
    )


def _link_to(digest: str) -> Path:
    return home() / "bases" / digest


def _digest(folder: Path) -> str:
    weights = [digest for name, digest in folder_fingerprints(folder).items() if name.endswith(".safetensors")]
    return hashlib.sha256(json.dumps(weights).encode()).hexdigest()[:16]
