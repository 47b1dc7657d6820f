"""From a TOML file to checked settings, with errors that name the key and the remedy."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engine.data import addition
from engine.errors import InputError, nearest
from engine.settings.keys import FIELDS, OTHER_MODELS, Changes, Document, nearest_key, with_changes
from engine.settings.methods import ALL_METHODS
from engine.settings.tables import FORMAT, Settings
from engine.text_files import read_text

BUNDLED_PREFIX = "bundled:"
_PATH_KEY = re.compile(r"model\.adapter|rewards\.[^.]+\.file")
_PATH_OR_ID_KEYS = ("model.name", "data.source", *OTHER_MODELS)
_LOOKS_LIKE_PATH = re.compile(r"^[./~]|\.(jsonl?|ndjson|[ct]sv|txt|parquet)$|/.*/|/$", re.IGNORECASE)


def load_settings(path: Path, changes: Changes | None = None) -> Settings:
    """The file's settings with `changes` on top, and every path made absolute."""
    document = with_changes(read_document(path), anchor_changes(changes or {}, path.parent))
    _adopt_adapter_shape(document, path.parent)
    return anchor(validate(document, str(path)), path.parent)


def read_document(path: Path) -> Document:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: this is not valid TOML: {error}.") from error
    stated = document.get("format")
    if isinstance(stated, int) and stated > FORMAT:
        raise InputError(f"{path}: format {stated} is newer than this Tiller reads ({FORMAT}). Upgrade Tiller.")
    return document


def validate(document: Document, source: str | None = None) -> Settings:
    try:
        return Settings.model_validate(document)
    except ValidationError as error:
        prefix = f"{source}: " if source else ""
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError("\n".join(prefix + _describe(problem, document) for problem in problems)) from None


def changed(settings: Settings, changes: Changes) -> Settings:
    return validate(with_changes(settings.to_document(), changes))


def anchor(settings: Settings, folder: Path) -> Settings:
    """Make paths that are relative to `folder` absolute. The engine takes whatever is left for a hub id."""
    paths = {
        "model.name": settings.model.name,
        "model.adapter": settings.model.adapter,
        "data.source": settings.data.source,
        **other_models(settings),
        **{f"rewards.{reward.name}.file": reward.file for reward in settings.rewards},
    }
    return changed(settings, {key: _anchored(key, value, folder) for key, value in paths.items() if value})


def other_models(settings: Settings) -> dict[str, str]:
    named = {key: getattr(settings.method, key.removeprefix("method."), None) for key in OTHER_MODELS}
    return {key: name for key, name in named.items() if name}


def anchor_changes(changes: Changes, fallback: Path) -> Changes:
    """A path typed on the command line starts at the working directory, unless only `fallback` has it."""

    def anchored(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        only_in_fallback = _exists(fallback / value) and not _exists(Path(value))
        return _anchored(key, value, fallback if only_in_fallback else Path.cwd())

    return {key: anchored(key, value) for key, value in changes.items()}


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # Such as a long prompt, which is too long for a file name.
        return False


def _anchored(key: str, value: str, folder: Path) -> str:
    if value.startswith((BUNDLED_PREFIX, "/")) or (key, value) == ("data.source", addition.NAME):
        return value
    is_path = _PATH_KEY.fullmatch(key) or (
        key in _PATH_OR_ID_KEYS and (_LOOKS_LIKE_PATH.search(value) or _exists(folder / value))
    )
    if not is_path:
        return value
    path = folder.resolve() / Path(value).expanduser()
    # A linked file keeps its own name: the hub's cache links to files that have no suffix.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / "adapter_config.json").read_text())
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.adapter: {folder} has no readable adapter_config.json. "
            "Give a folder written by `tiller export` or by mlx-lm."
        ) from error
    return config


def adapter_shape(config: dict[str, Any]) -> dict[str, float]:
    """The `[lora]` settings that an adapter was made with."""
    if config.get("fine_tune_type") == "full":
        return {"rank": 0}
    try:
        lora = config["lora_parameters"]
        return {"rank": lora["rank"], "alpha": lora["scale"] * lora["rank"]}
    except (KeyError, TypeError) as error:
        raise InputError("model.adapter: its adapter_config.json is not in mlx-lm's layout.") from error


def _adopt_adapter_shape(document: Document, folder: Path) -> None:
    model, lora = document.get("model"), document.get("lora", {})
    if isinstance(model, dict) and isinstance(model.get("adapter"), str) and isinstance(lora, dict):
        config = read_adapter_config(folder / Path(model["adapter"]).expanduser())
        document["lora"] = adapter_shape(config) | lora


def _describe(problem: ErrorDetails, document: Document) -> str:
    key, kind = _key_of(problem["loc"], document), problem["type"]
    if kind == "extra_forbidden" and key in FIELDS and key.startswith("method."):
        owners = [name for name, each in ALL_METHODS.items() if key.removeprefix("method.") in each.model_fields]
        return f"{key}: {document['method']['name']} has no such setting. It belongs to {', '.join(owners)}."
    if kind == "extra_forbidden":
        return f"{key}: unknown setting. The nearest is {nearest_key(key)}."
    if kind in ("missing", "union_tag_not_found"):
        required = {"model": "model.name", "data": "data.source", "method": "method.name"}.get(key, key)
        return f"{required}: this setting is required. Add it."
    if kind == "union_tag_invalid":
        name = str(problem["input"]["name"])
        closest = nearest(name, ALL_METHODS)
        return f"method.name: unknown method '{name}'. The nearest is {closest}, of {', '.join(ALL_METHODS)}."
    if kind == "value_error":
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key}: {message}." if key else f"{message}."
    if kind in ("model_type", "model_attributes_type") or (key, kind) == ("rewards", "list_type"):
        header = "[[rewards]]" if key.startswith("rewards") else f"[{key}]"
        return f"{key}: write this as a {header} table."
    return f"{key}: {problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."


def _key_of(location: tuple[int | str, ...], document: Document) -> str:
    parts = list(location)
    if parts[:1] == ["method"] and len(parts) > 1:
        del parts[1]  # Pydantic names the method's class here.
    if parts[:1] == ["rewards"] and len(parts) > 1:
        reward = document["rewards"][parts[1]]
        parts[1] = reward.get("name", parts[1]) if isinstance(reward, dict) else parts[1]
    return ".".join(map(str, parts))
