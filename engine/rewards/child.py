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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from itertools import pairwise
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
_BY_COMPLETION = ("places", "completions", "answers", "prompts", "columns", "sources", "token_ids")
_BY_EPISODE = ("turns", "environments")
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 8.0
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


def find(module: ModuleType, name: str, takes: str = "completions", args: Request | None = None) -> Callable[..., Any]:
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise arguments.Unusable(f"the file defines no function '{name}' (it has: {', '.join(own) or 'none'})")
    if args:
        try:
            inspect.signature(function).bind_partial(**args)
        except TypeError as error:
            raise arguments.Unusable(f"its `args` do not fit it: {error}") from None
        function = partial(function, **args)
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
    return {"trainer_state": state, "log_metric": logbook.log_metric, "log_extra": logbook.log_extra} | (
        request["args"] or {}
    )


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
        "completions": request.get("turns")
        or [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, request["completions"], strict=True)
        ],
        "completion_ids": request["token_ids"],
        **({"environments": request["environments"]} if "environments" in request else {}),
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


def parts_of(request: Request, function: Callable[..., Any]) -> list[Request]:
    """One for each call."""
    count = len(request["completions"])
    calls = min(count, request["concurrency"]) if arguments.takes_batch(function) else count
    stretches = pairwise(count * index // calls for index in range(calls + 1)) if calls else ()
    divided = [key for key in (*_BY_COMPLETION, *_BY_EPISODE) if key in request]
    return [request | {key: request[key][start:end] for key in divided} for start, end in stretches]


def begin_call(function: Callable[..., Any], part: Request, logbook: Logbook) -> Any:
    if arguments.takes_batch(function):
        return call_on_all(function, part, logbook)
    seed(part["seed"] + part["places"][0])  # They may come in any order, and a few at a time.
    row = part["columns"][0]
    others = {"prompt": part["prompts"][0], "data_source": row.get("data_source", part["sources"][0])}
    others |= {key.replace("environments", "environment"): part[key][0] for key in _BY_EPISODE if key in part}
    return arguments.call_on_one(
        function, part["completions"][0], part["answers"][0], row, others | of_the_run(part, logbook)
    )


def as_scores(result: Any, function: Callable[..., Any], completions: list[str]) -> list[float | None]:
    if not arguments.takes_batch(function):
        return [as_score(result, completions[0])]
    if isinstance(result, str | dict) or not hasattr(result, "__iter__"):
        raise arguments.Unusable(f"it returned {result!r:.80}. Return a list with one score per completion")
    if len(values := list(result)) != len(completions):
        raise arguments.Unusable(f"it returned {len(values)} scores for {len(completions)} completions")
    return list(map(as_score, values, completions))


def call(attempt: Callable[[], Any], request: Request, send: Callable[[Request], None]) -> Any:
    """With its retries. Each reply, even an empty one, starts the time limit afresh."""
    for number in range(request["retries"]):
        try:
            return attempt()
        except arguments.Unusable:
            raise
        except Exception:
            send({})
            time.sleep(min(_FIRST_WAIT * 2**number, _LONGEST_WAIT, request["timeout"] / 2))
            send({})
    return attempt()


def answer(
    request: Request, function: Callable[..., Any], loop: asyncio.AbstractEventLoop, send: Callable[..., None]
) -> None:
    """Each call's scores are sent as they come, in order, since the time limit is for one call."""

    async def wait_for(result: Any) -> Any:
        return await result

    def awaited(result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if threading.current_thread() is threading.main_thread():
            return loop.run_until_complete(result)
        return asyncio.run_coroutine_threadsafe(wait_for(result), loop).result()

    def score(part: Request) -> Request:
        logbook = Logbook(len(part["completions"]))
        scores = as_scores(awaited(begin_call(function, part, logbook)), function, part["completions"])
        return {"scores": scores, "logged": logbook.by_completion()}

    async def at_once(parts: list[Request]) -> None:
        """Threads make the calls, and an async function's all wait on the one loop."""
        pool = ThreadPoolExecutor(request["concurrency"])
        for pending in [loop.run_in_executor(pool, call, partial(score, part), request, send) for part in parts]:
            send(await pending)
        pool.shutdown()

    if "transitions" in request:  # There are hundreds, and quick, so they share one time limit.
        wants_next = "next_observation" in inspect.signature(function).parameters or not accepts(function, 3)
        rows = list(zip(*list(request["transitions"].values())[: 3 + wants_next], strict=True))
        send({"scores": call(lambda: [as_score(awaited(function(*row)), row[:3]) for row in rows], request, send)})
    elif request["concurrency"] > 1:
        loop.run_until_complete(at_once(parts_of(request, function)))
    else:
        for part in parts_of(request, function):
            send(call(partial(score, part), request, send), ends_a_call=not arguments.takes_batch(function))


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


def hint_on_text(error: BaseException, request: Request) -> str:
    """A reward written for conversations, as `completion[0]["content"]` is, fails like this on text."""
    is_misread = "string indices" in str(error) or "'str' object has no attribute 'get'" in str(error)
    is_misread |= (
        isinstance(error, IndexError) and "string index" in str(error) and "" in request.get("completions", ())
    )
    if not (is_misread and any(isinstance(prompt, str) for prompt in request.get("prompts", ()))):
        return ""
    return ". The prompts are text, so the completions are too. For lists of messages, set data.conversational = true"


def seed(value: int) -> None:
    """A reward that draws random numbers then repeats itself when a step is repeated."""
    random.seed(value)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(value % 2**32)


def exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


class Server:
    def __init__(self, path: Path, requests: int, replies: int) -> None:
        threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
        for descriptor in (requests, replies):
            os.set_inheritable(descriptor, False)
        self.path, self._reader, self._writer = path, os.fdopen(requests), os.fdopen(replies, "w", buffering=1)
        self._output, self._lock, self._modules = os.dup(sys.stdout.fileno()), threading.Lock(), dict[Path, Any]()
        # One for the life of the process, since a semaphore or a client belongs to the loop that first used it.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    def serve(self) -> None:
        for line in self._reader:
            request = json.loads(line)
            try:
                self.handle(request)
            except BaseException as error:
                folder = Path(request.get("file", self.path)).parent
                self.send({"error": describe(error, folder) + hint_on_text(error, request)})

    def handle(self, request: Request) -> None:
        seed(request["seed"])
        module = self.module(Path(request.get("file", self.path)))
        function = find(module, request["function"], request["takes"], request["args"])
        if request["takes"] in request:
            answer(request, function, self._loop, self.send)
        self.send({"takes_one": not arguments.takes_batch(function) and request["concurrency"] == 1})

    def module(self, path: Path) -> ModuleType:
        """One of several files may have imported another already."""
        if path not in self._modules:
            known = sys.modules.get(path.stem)
            self._modules[path] = known if getattr(known, "__file__", None) == str(path) else load(path)
        module: ModuleType = self._modules[path]
        return module

    def send(self, reply: Request, ends_a_call: bool = False) -> None:
        with self._lock:
            os.write(self._output, END_OF_CALL * ends_a_call)
            self._writer.write(json.dumps(reply) + "\n")


def serve(path: Path, requests: int, replies: int) -> None:
    Server(path, requests, replies).serve()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
