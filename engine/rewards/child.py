"""The program that runs one file of the user's rewards. It imports nothing of Tiller's, and starts quickly.

Requests and replies are JSON lines on two pipes, so whatever the user's code prints cannot get among them.
"""

import asyncio
import inspect
import json
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

Request = dict[str, Any]


class Unusable(Exception):
    """The user's code ran, but broke the contract."""


def load(path: Path) -> ModuleType:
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
        raise Unusable(f"the file defines no function '{name}' (it has: {', '.join(own) or 'none'})")
    if takes == "transitions" and not (accepts(function, 3) or accepts(function, 4)):
        raise Unusable("it must take (observation, action, reward), and may take next_observation after them")
    if takes == "completions" and not (takes_batch(function) or accepts(function, 2)):
        raise Unusable("it must take (response, ground_truth) or (prompts, completions, **columns)")
    return function


def accepts(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def takes_batch(function: Callable[..., Any]) -> bool:
    return not {"prompts", "completions"}.isdisjoint(inspect.signature(function).parameters)


def batch_arguments(function: Callable[..., Any], request: Request) -> dict[str, Any]:
    """What TRL's GRPOTrainer passes, less what the function has no parameter for."""
    rows, prompts = request["columns"], request["prompts"]
    names = dict.fromkeys(name for row in rows for name in row)
    offered = {
        "answer": request["answers"],
        "ground_truth": request["answers"],
        **{name: [row.get(name) for row in rows] for name in names},
        "prompts": prompts,
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, request["completions"], strict=True)
        ],
        "completion_ids": request["token_ids"],
        "trainer_state": SimpleNamespace(global_step=max(request["step"] - 1, 0), max_steps=request["steps"]),
    }
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise Unusable(f"it asks for '{parameter.name}', but the data's columns are: {', '.join(names)}")
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return offered
    return {each.name: offered[each.name] for each in named if each.name in offered}


def awaited(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def as_score(value: Any, completion: object) -> float | None:
    if value is None:
        return None
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise Unusable(f"it returned {value!r:.80} for {completion!r:.80}. Return a finite number or None")
    return score


def scores(function: Callable[..., Any], request: Request) -> Iterator[list[float | None]]:
    """The scores of each call. Each is sent as it comes, since the time limit is for one call."""
    if "transitions" in request:  # There are hundreds, and quick, so they share one time limit.
        wants_next = "next_observation" in inspect.signature(function).parameters or not accepts(function, 3)
        columns = list(request["transitions"].values())[: 3 + wants_next]
        yield [as_score(awaited(function(*row)), row[:3]) for row in zip(*columns, strict=True)]
        return
    completions = request["completions"]
    if not takes_batch(function):
        places = request.get("places", range(len(completions)))
        for place, completion, answer in zip(places, completions, request["answers"], strict=True):
            seed(request["seed"] + place)  # They may come in any order, and a few at a time.
            yield [as_score(awaited(function(completion, answer)), completion)]
        return
    result = awaited(function(**batch_arguments(function, request)))
    if isinstance(result, str | dict) or not hasattr(result, "__iter__"):
        raise Unusable(f"it returned {result!r:.80}. Return a list with one score per completion")
    values = list(result)
    if len(values) != len(completions):
        raise Unusable(f"it returned {len(values)} scores for {len(completions)} completions")
    yield [as_score(value, completion) for value, completion in zip(values, completions, strict=True)]


def describe(error: BaseException, folder: Path) -> str:
    if isinstance(error, Unusable):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} ({Path(error.filename).name}, line {error.lineno})"
    text = f"it called exit({error.code!r})" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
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
    with os.fdopen(requests) as reader, os.fdopen(replies, "w", buffering=1) as writer:
        for line in reader:
            request = json.loads(line)
            try:
                seed(request["seed"])
                module = module or load(path)
                function = find(module, request["function"], request["takes"])
                for batch in scores(function, request) if request["takes"] in request else [[]]:
                    # The output is a file, so its position says which call printed what.
                    position = None if takes_batch(function) else os.lseek(output, 0, os.SEEK_CUR)
                    print(json.dumps({"scores": batch, "printed_to": position}), file=writer)
            except BaseException as error:
                print(json.dumps({"error": describe(error, path.parent)}), file=writer)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
