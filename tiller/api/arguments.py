"""From what a script passes to the changes that `--set` would make."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from engine.core.errors import InputError
from engine.host.home import home
from engine.settings.keys import TABLES, Changes
from sessions.store.atomic import write_file
from sessions.store.reward_code import write_folder
from tiller.api.storing import stored_function

# A function, a built-in's name, or a `[[rewards]]` table whose `function` may be one.
Reward = Callable[..., Any] | str | Mapping[str, Any]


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
            if function.args:
                raise InputError(
                    "A reward made with functools.partial can be stored only if its arguments are given by name."
                )
            table["args"], function = function.keywords | table.get("args", {}), function.func
        if callable(function):
            is_namesake = any(each.get("function") == getattr(function, "__name__", "") for each in tables)
            file, name = _write(function, "reward", scratch / str(index) if is_namesake else scratch)
            table = {"name": name} | table | {"file": file, "function": name}
        elif "file" in table:
            table["file"] = Path(table["file"]).expanduser().absolute()
        tables.append(_plain(table | ({} if weights is None else {"weight": weights[index]})))
    return tables


def rows_as_file(rows: Iterable[Mapping[str, Any]]) -> str:
    """It is kept with the sessions and named by its content, since a run reads it again when it resumes."""
    try:
        content = "".join(json.dumps(dict(row)) + "\n" for row in rows).encode()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"dataset: its rows must be plain dictionaries ({error}). Save it as Parquet, and name that as data.source."
        ) from error
    write_file(
        path := home().absolute() / "datasets" / f"rows-{hashlib.sha256(content).hexdigest()[:16]}.jsonl", content
    )
    return str(path)


def _write(function: Callable[..., Any], suffix: str, folder: Path) -> tuple[str, str]:
    file, name, code = stored_function(function, suffix)
    write_folder(folder, code)
    return str(folder / file), name


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
