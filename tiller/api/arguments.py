"""From what a script passes to the changes that `--set` would make."""

import hashlib
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from engine.core.errors import InputError
from engine.data.pixels import as_seen
from engine.host.home import private_folder
from engine.settings.environment import PYTHON_TOOL
from engine.settings.keys import TABLES, Changes
from sessions.store.atomic import write_file
from sessions.store.reward_code import write_folder
from tiller.api.storing import stored_functions

# A function, a built-in's name, or a `[[rewards]]` table whose `function` may be one.
Reward = Callable[..., Any] | str | Mapping[str, Any]
# A function, or the name of the built-in one.
Tool = Callable[..., Any] | str


def as_changes(given: Mapping[str, Any] | None, scratch: Path, prefix: str = "") -> Changes:
    """Nested dictionaries and dotted keys mean the same. A function is written to a file in `scratch`."""
    changes: Changes = {}
    for name, value in (given or {}).items():
        if (key := f"{prefix}{name}") in TABLES and isinstance(value, Mapping) and value:
            changes |= as_changes(value, scratch, f"{key}.")
        elif key == "rewards" and isinstance(value, list | tuple):
            changes[key] = reward_tables(value, None, scratch)
        elif key == "data.map" and callable(value):
            changes[key] = ":".join(_write(value, "map", scratch))
        else:
            changes[key] = _plain(value)
    return changes


def reward_tables(
    rewards: Sequence[Reward] | Reward, weights: Sequence[float] | None, scratch: Path
) -> list[dict[str, Any]]:
    listed = list(rewards) if isinstance(rewards, Sequence) and not isinstance(rewards, str) else [rewards]
    if weights is not None and len(weights) != len(listed):
        raise InputError(f"reward_weights: there are {len(weights)} of them, for {len(listed)} rewards.")
    tables: list[dict[str, Any]] = []
    for index, reward in enumerate(listed):
        key = "name" if isinstance(reward, str) else "function"
        table: dict[str, Any] = dict(reward) if isinstance(reward, Mapping) else {key: reward}
        if isinstance(function := table.get("function"), partial):
            # Those that are plain become settings, which can be edited and swept. The file keeps the others.
            args = {key: value for key, value in function.keywords.items() if _fits_toml(value)}
            others = {key: value for key, value in function.keywords.items() if key not in args}
            table["args"] = args | table.get("args", {})
            function = partial(function.func, *function.args, **others)
        if callable(function):
            own_name = getattr(partial(function).func, "__name__", "")
            is_namesake = any(each.get("function") == own_name for each in tables)
            file, name = _write(function, "reward", scratch / str(index) if is_namesake else scratch)
            table = {"name": name} | table | {"file": file, "function": name}
        elif "file" in table:
            table["file"] = Path(table["file"]).expanduser().absolute()
        tables.append(_plain(table | ({} if weights is None else {"weight": weights[index]})))
    return tables


def environment_changes(
    tools: Sequence[Tool] | Tool | None, factory: Callable[[], Any] | None, scratch: Path
) -> Changes:
    """They share one file, as they share their globals in the script."""
    listed = [tools] if isinstance(tools, str) or callable(tools) else list(tools or ())
    if wrong := [each for each in listed if not (callable(each) or each == PYTHON_TOOL)]:
        raise InputError(f"tools: {wrong[0]!r:.60} is neither a function nor '{PYTHON_TOOL}', the built-in tool.")
    if not (factory is None or callable(factory)):
        raise InputError("environment_factory: give the class itself, or a function that returns an instance.")
    if not (functions := [each for each in (factory, *listed) if callable(each)]):
        return {"environment.tools": listed} if listed else {}
    file, names, code = stored_functions(functions, "environment")
    write_folder(scratch, code)
    name = names.pop(0) if factory else None
    tool_names = [names.pop(0) if callable(each) else each for each in listed]
    return {"environment.file": str(scratch / file), "environment.name": name, "environment.tools": tool_names or None}


def rows_as_file(rows: Iterable[Mapping[str, Any]]) -> str:
    """It is kept with the sessions and named by its content, since a run reads it again when it resumes."""
    folder, lines = private_folder("datasets").absolute(), []
    for number, row in enumerate(rows, 1):
        try:
            lines.append(json.dumps(dict(row), default=partial(_as_json, folder)) + "\n")
        except (TypeError, ValueError, OSError) as error:
            raise InputError(
                f"dataset, row {number}: a row must be a dictionary of text, numbers, lists and images ({error})."
            ) from error
    return _kept(folder / "rows.jsonl", "".join(lines).encode())


def _as_json(folder: Path, value: Any) -> Any:
    """An image becomes the path of a file."""
    if isinstance(value, bytes):  # As `datasets` holds an image that it has not decoded.
        return _kept(folder / "images" / f"image.{str(Image.open(io.BytesIO(value)).format).lower()}", value)
    if isinstance(value, TiffImageFile) and value.n_frames > 1:
        value.save(content := io.BytesIO(), "TIFF", save_all=True)
        return _kept(folder / "images" / "image.tiff", content.getvalue())
    if isinstance(value, Image.Image):
        as_seen(value).save(content := io.BytesIO(), "PNG", compress_level=1)
        return _kept(folder / "images" / "image.png", content.getvalue())
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Path):
        return str(value.absolute())
    raise TypeError(f"it has a {type(value).__name__}")


def _kept(like: Path, content: bytes) -> str:
    path = like.with_stem(f"{like.stem}-{hashlib.sha256(content).hexdigest()[:16]}")
    if not (path.is_file() and path.read_bytes() == content):
        write_file(path, content)
    return str(path)


def _fits_toml(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _fits_toml(each) for key, each in value.items())
    if type(value) is list:
        return all(map(_fits_toml, value))
    return type(value) in (str, bool, int) or (type(value) is float and math.isfinite(value))


def _write(function: Callable[..., Any], suffix: str, folder: Path) -> tuple[str, str]:
    file, [name], code = stored_functions([function], suffix)
    write_folder(folder, code)
    return str(folder / file), name


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
