"""The program that runs one file of the user's rewards. It imports nothing of Tiller's, and starts quickly.

Requests and replies are JSON lines on two pipes, so whatever the user's code prints cannot get among them.
"""

import asyncio
import inspect
import json
import math
import os
import random
import runpy
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from numbers import Real
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.rewards import arguments
else:  # By path, so that the name `engine` stays free for the user's own module.
    arguments = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("arguments.py"))))

Request = dict[str, Any]

# Written to the output after each call on one completion, to say which call printed what.
END_OF_CALL = b"\0\x1e\0"
_OWN_PACKAGES = ("engine", "sessions", "presets", "tui")
_LONGEST_ERROR, _LONGEST_LOGGED, _MOST_LOGGED_NAMES = 2000, 500, 100


class Logbook:
    """What one call gives to TRL's `log_metric` and `log_extra`."""

    def __init__(self, completions: int) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: list[dict[str, Any]] = [{} for _ in range(completions)]

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):
            self._metrics.setdefault(str(name)[:_LONGEST_LOGGED], []).append(value)

    def log_extra(self, column: str, values: list[Any]) -> None:
        if len(values := list(values)) != len(self._extras):
            raise arguments.Unusable(
                f"it logged {len(values)} values of '{column}' for {len(self._extras)} completions"
            )
        for extras, value in zip(self._extras, values, strict=True):
            is_number = isinstance(value, Real) and math.isfinite(value)
            extras[str(column)[:_LONGEST_LOGGED]] = float(value) if is_number else str(value)[:_LONGEST_LOGGED]

    def by_completion(self) -> list[dict[str, Any]]:
        if len(self._metrics) + len(self._extras[0]) > _MOST_LOGGED_NAMES:
            raise arguments.Unusable(f"it logged more than the limit of {_MOST_LOGGED_NAMES} names")
        means = {name: fmean(values) for name, values in self._metrics.items()}
        return [extras | means for extras in self._extras]


def load(path: Path) -> ModuleType:
    if taken := [name for name in _OWN_PACKAGES if any((path.parent / each).exists() for each in (name, f"{name}.py"))]:
        # The user's module has the name of one of Tiller's. `tiller` takes what it needs first, and then gives way.
        import_module("tiller")
        for name in [name for name in sys.modules if name.partition(".")[0] in taken]:
            del sys.modules[name]
    sys.path.insert(0, str(path.parent))
    # Its own name lets worker processes import it, unless that would displace a module such as `math`.
    name = "tiller_user_rewards" if path.stem in sys.stdlib_module_names else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    sys.modules[loader.name] = module = module_from_spec(spec)
    loader.exec_module(module)
    return module


def find(module: ModuleType, name: str, takes: str = "completions") -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise arguments.Unusable(f"the file defines no function '{name}' (it has: {', '.join(own) or 'none'})")
    if takes == "transitions" and not (accepts(function, 3) or accepts(function, 4)):
        raise arguments.Unusable("it must take (observation, action, reward), and may take next_observation after them")
    if takes == "completions" and not arguments.takes_batch(function):
        arguments.completion_parameter(function)
    return function


def accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def of_the_run(request: Request, logbook: Logbook) -> dict[str, Any]:
    state = SimpleNamespace(**request["trainer_state"])
    return {"trainer_state": state, "log_metric": logbook.log_metric, "log_extra": logbook.log_extra}


def call_on_all(function: Callable[..., Any], request: Request, logbook: Logbook) -> Any:
    """With what TRL's GRPOTrainer passes, and mlx-lm-lora's `types`."""
    rows, prompts = request["columns"], request["prompts"]
    names = list(dict.fromkeys(name for row in rows for name in row))
    offered = {
        "answer": request["answers"],
        "ground_truth": request["answers"],
        "types": [row.get("type") for row in rows],
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": prompts,
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, request["completions"], strict=True)
        ],
        "completion_ids": request["token_ids"],
    }
    bound = arguments.bind_by_name(function, offered | of_the_run(request, logbook), names)
    return function(*bound.args, **bound.kwargs)


def as_score(value: Any, completion: object) -> float | None:
    if value is None:
        return None
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise arguments.Unusable(f"it returned {value!r:.80} for {completion!r:.80}. Return a finite number or None")
    return score


def replies_to(request: Request, function: Callable[..., Any], loop: asyncio.AbstractEventLoop) -> Iterator[Request]:
    """One for each call. Each is sent as it comes, since the time limit is for one call."""

    def awaited(result: Any) -> Any:
        return loop.run_until_complete(result) if inspect.isawaitable(result) else result

    if "transitions" in request:  # There are hundreds, and quick, so they share one time limit.
        wants_next = "next_observation" in inspect.signature(function).parameters or not accepts(function, 3)
        columns = list(request["transitions"].values())[: 3 + wants_next]
        yield {"scores": [as_score(awaited(function(*row)), row[:3]) for row in zip(*columns, strict=True)]}
        return
    completions = request["completions"]
    if not arguments.takes_batch(function):
        given = zip(*(request[key] for key in ("places", "completions", "answers", "prompts", "columns")), strict=True)
        for place, completion, answer, prompt, row in given:
            seed(request["seed"] + place)  # They may come in any order, and a few at a time.
            logbook = Logbook(1)
            others = {"prompt": prompt, "data_source": row.get("data_source", request["source"])}
            result = arguments.call_on_one(function, completion, answer, row, others | of_the_run(request, logbook))
            yield {"scores": [as_score(awaited(result), completion)], "logged": logbook.by_completion()}
        return
    logbook = Logbook(len(completions))
    result = awaited(call_on_all(function, request, logbook))
    if isinstance(result, str | dict) or not hasattr(result, "__iter__"):
        raise arguments.Unusable(f"it returned {result!r:.80}. Return a list with one score per completion")
    values = list(result)
    if len(values) != len(completions):
        raise arguments.Unusable(f"it returned {len(values)} scores for {len(completions)} completions")
    yield {"scores": list(map(as_score, values, completions)), "logged": logbook.by_completion()}


def describe(error: BaseException, folder: Path) -> str:
    if isinstance(error, arguments.Unusable):
        return str(error)[:_LONGEST_ERROR]
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({Path(error.filename).name}, line {error.lineno})"
    text = f"it called exit({error.code!r})" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    text = text[:_LONGEST_ERROR] + "…" * (len(text) > _LONGEST_ERROR)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if folder in Path(frame.filename).parents]
    if frames:
        text += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    if isinstance(error, ModuleNotFoundError):
        text += f". Add its package to Tiller's environment: uv pip install --python {sys.executable} PACKAGE"
    if isinstance(error, FileNotFoundError):
        text += ". A data file beside the reward file goes in the reward's `include`, and is found from __file__"
    return text


def seed(value: int) -> None:
    """A reward that draws random numbers then repeats itself when a step is repeated."""
    random.seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value % 2**32)


def exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def serve(path: Path, requests: int, replies: int) -> None:
    threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    module, output = None, os.dup(sys.stdout.fileno())
    # One for the life of the process, since a semaphore or a client belongs to the loop that first used it.
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    with os.fdopen(requests) as reader, os.fdopen(replies, "w", buffering=1) as writer:
        for line in reader:
            request = json.loads(line)
            try:
                seed(request["seed"])
                module = module or load(path)
                function = find(module, request["function"], request["takes"])
                takes_one = not arguments.takes_batch(function)
                for reply in replies_to(request, function, loop) if request["takes"] in request else [{"scores": []}]:
                    os.write(output, END_OF_CALL * takes_one)
                    print(json.dumps(reply | {"takes_one": takes_one}), file=writer)
            except BaseException as error:
                print(json.dumps({"error": describe(error, path.parent)}), file=writer)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
