"""The tasks that are offered, and what a process that does not import reasoning-gym can ask of them."""

import hashlib
import json
import tomllib
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError, nearest
from engine.core.events import Progress
from engine.host.home import private_folder
from engine.host.partials import partial_of
from engine.workers.child import Message
from engine.workers.worker import Worker, WorkerError, WorkerTimeout

FOLDER = "tasks"
_HERE = Path(__file__).parent
_SECONDS_FOR_A_PROBLEM = 30.0


@dataclass(frozen=True)
class Offer:
    """An entry of `tasks.toml`, which says what each field means."""

    description: str
    levels: list[int]
    problems: list[int] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    is_reworded: bool = False
    is_reduced: bool = False


@dataclass(frozen=True)
class TaskInfo:
    name: str
    category: str
    description: str
    # Each with its default.
    options: dict[str, Any]
    # The options that each sets.
    levels: dict[int, dict[str, Any]]
    # An example of the first level.
    question: str
    answer: str


@cache
def offers() -> dict[str, Offer]:
    return {name: Offer(**each) for name, each in tomllib.loads((_HERE / "tasks.toml").read_text("utf-8")).items()}


def why_not_offered(name: str) -> str | None:
    if name in offers():
        return None
    return f"there is no task '{name}' (nearest: '{nearest(name, offers())}'). `tiller tasks` lists them"


def list_tasks(control: Control) -> list[TaskInfo]:
    return find_tasks(list(offers()), control)


def find_tasks(names: list[str], control: Control) -> list[TaskInfo]:
    for cause in filter(None, map(why_not_offered, names)):
        raise InputError(f"{cause[0].upper()}{cause[1:]}.")
    found = generated("describe", [{"name": name} for name in names], "listing the tasks", control)
    return [TaskInfo(**each | {"levels": dict(each["levels"])}) for each in found]


def check_installed() -> None:
    if find_spec("reasoning_gym") is None:
        raise InputError("reasoning-gym is not installed. In Tiller's clone, run: uv tool install '.[tasks]'")


def generated(function: str, requests: list[Message], activity: str, control: Control) -> list[Any]:
    """What that function of `problems.py` gives for each request. One worker makes all that are not stored yet."""
    check_installed()
    results = []
    with closing(Worker()) as worker:
        for done, request in enumerate(requests):
            key = hashlib.sha256(json.dumps([_version(), function, request], sort_keys=True).encode())
            stored = private_folder(FOLDER) / f"{key.hexdigest()[:32]}.json"
            with suppress(OSError, ValueError):
                results.append(json.loads(stored.read_bytes()))
                continue
            control.emit(Progress(activity, done, len(requests)) if len(requests) > 1 else Progress(activity))
            results.append(_call(worker, function, request, control))
            with partial_of(stored) as partial:
                partial.write_text(json.dumps(results[-1]))
                partial.replace(stored)
    return results


def _call(worker: Worker, function: str, request: Message, control: Control) -> Any:
    call = {"function": f"engine.library.problems:{function}", "arguments": request}
    try:
        return worker.call(call, _SECONDS_FOR_A_PROBLEM, control)["result"]
    except WorkerTimeout as error:
        raise InputError(
            f"data.options: {request['name']} made no problem in {_SECONDS_FOR_A_PROBLEM:g} s. Choose easier options."
        ) from error
    except WorkerError as error:
        raise InputError(str(error)) from error


@cache
def _version() -> str:
    """reasoning-gym's own is pinned, so this package's text decides what is generated."""
    files = sorted([*_HERE.glob("*.py"), *_HERE.glob("*.toml")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
