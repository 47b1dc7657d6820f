"""The program that runs one file of the user's rewards, or an environment and every file beside it."""

import asyncio
import inspect
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from numbers import Real
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from engine.environments.child import Environment, InstancesNeeded
from engine.rewards import arguments
from engine.workers.child import Message, Parent
from engine.workers.user_files import Unusable, as_score, bind_by_name, brief, describe, find, seed, shortened

# Written to the output after each call on one completion, to say which call printed what.
END_OF_CALL = "\0\x1e\0"
_BY_COMPLETION = ("places", "completions", "answers", "prompts", "columns", "sources", "token_ids")
_BY_EPISODE = ("turns", "environments")
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 8.0
_LONGEST_LOGGED, _MOST_LOGGED_NAMES = 500, 100


class Logbook:
    """What one call gives to TRL's `log_metric` and `log_extra`."""

    def __init__(self, completions: int) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: list[dict[str, Any]] = [{} for _ in range(completions)]

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value := float(value)):
            self._metrics.setdefault(_as_logged_text(name), []).append(value)

    def log_extra(self, column: str, values: list[Any]) -> None:
        if len(values := list(values)) != len(self._extras):
            raise Unusable(f"it logged {len(values)} values of '{column}' for {len(self._extras)} completions")
        for place, value in enumerate(values):
            self.log_for(place, column, value)

    def log_for(self, place: int, name: object, value: Any) -> None:
        value = value.item() if getattr(value, "shape", None) == () else value  # NumPy's booleans are no `Real`.
        is_number = isinstance(value, Real) and math.isfinite(value)
        self._extras[place][_as_logged_text(name)] = float(value) if is_number else _as_logged_text(value)

    def by_completion(self) -> list[dict[str, Any]]:
        if len(self._metrics) + len(set().union(*self._extras)) > _MOST_LOGGED_NAMES:
            raise Unusable(f"it logged more than the limit of {_MOST_LOGGED_NAMES} names")
        means = {name: fmean(values) for name, values in self._metrics.items()}
        return [extras | means for extras in self._extras]


def _as_logged_text(value: object) -> str:
    return shortened(str(value), _LONGEST_LOGGED)


def find_reward(path: Path, name: str, takes: str, args: Message | None) -> Callable[..., Any]:
    function = find(path, name)
    if args:
        try:
            inspect.signature(function).bind_partial(**args)
        except TypeError as error:
            raise Unusable(f"its `args` do not fit it: {error}") from None
        function = partial(function, **args)
    if takes == "transitions" and not (accepts(function, 3) or accepts(function, 4)):
        raise Unusable("it must take (observation, action, reward), and may take next_observation after them")
    if takes == "completions" and not arguments.takes_batch(function):
        arguments.completion_parameter(function)
    return function


def accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def call_on_all(function: Callable[..., Any], request: Message, of_the_run: dict[str, Any]) -> Any:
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
    bound = bind_by_name(function, offered | of_the_run, names)
    return function(*bound.args, **bound.kwargs)


def parts_of(request: Message, function: Callable[..., Any]) -> list[Message]:
    """One for each call."""
    calls = count = len(request["completions"])
    if arguments.takes_batch(function):
        calls = min(count, request["concurrency"])
        request = request | {"prompts": of_one_kind(request["prompts"], request["system"])}
    stretches = pairwise(count * index // calls for index in range(calls + 1)) if calls else ()
    divided = [key for key in (*_BY_COMPLETION, *_BY_EPISODE) if key in request]
    return [request | {key: request[key][start:end] for key in divided} for start, end in stretches]


def of_one_kind(prompts: list[Any], system: str | None) -> list[Any]:
    """Where some are conversations, a text becomes one too. The completions follow the prompts."""
    if all(isinstance(prompt, str) for prompt in prompts):
        return prompts
    opening = [{"role": "system", "content": system}] if system else []
    return [[*opening, {"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]


def begin_call(function: Callable[..., Any], part: Message, logbook: Logbook) -> Any:
    state, args = SimpleNamespace(**part["trainer_state"]), part["args"] or {}
    of_the_run = {"trainer_state": state, "log_metric": logbook.log_metric, "log_extra": logbook.log_extra} | args
    if arguments.takes_batch(function):
        return call_on_all(function, part, of_the_run)
    seed(part["seed"] + part["places"][0])  # They may come in any order, and a few at a time.
    row = part["columns"][0]
    others = {"prompt": part["prompts"][0], "data_source": row.get("data_source", part["sources"][0])}
    others |= {key.replace("environments", "environment"): part[key][0] for key in _BY_EPISODE if key in part}
    return arguments.call_on_one(function, part["completions"][0], part["answers"][0], row, others | of_the_run)


def as_scores(values: Any, completions: list[str], logbook: Logbook) -> list[float | None]:
    """What a dictionary has beside its score is logged."""
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise Unusable(f"it returned {brief(values)}. Return a list with one score per completion")
    if len(values := list(values)) != len(completions):
        raise Unusable(f"it returned {len(values)} scores for {len(completions)} completions")
    for place, value in enumerate(values):
        for name, extra in value.items() if isinstance(value, Mapping) else ():
            if name != "score":
                logbook.log_for(place, name, extra)
    return list(map(as_score, values, completions))


def call(attempt: Callable[[], Any], request: Message, send: Callable[[Message], None]) -> Any:
    """With its retries. Each reply, even an empty one, starts the time limit afresh."""
    for number in range(request["retries"]):
        try:
            return attempt()
        except Unusable:
            raise
        except Exception:
            send({})
            time.sleep(min(_FIRST_WAIT * 2**number, _LONGEST_WAIT, request["timeout"] / 2))
            send({})
    return attempt()


def answer(
    request: Message, function: Callable[..., Any], loop: asyncio.AbstractEventLoop, send: Callable[..., None]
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

    def score(part: Message) -> Message:
        logbook = Logbook(len(part["completions"]))
        result = awaited(begin_call(function, part, logbook))
        scores = as_scores(result if arguments.takes_batch(function) else [result], part["completions"], logbook)
        return {"scores": scores, "logged": logbook.by_completion()}

    async def at_once(parts: list[Message]) -> None:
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


def hint_on_text(error: BaseException, request: Message) -> str:
    """A reward written for conversations, as `completion[0]["content"]` is, fails like this on text."""
    is_misread = "string indices" in str(error) or "'str' object has no attribute 'get'" in str(error)
    is_misread |= (
        isinstance(error, IndexError) and "string index" in str(error) and "" in request.get("completions", ())
    )
    if not (is_misread and any(isinstance(prompt, str) for prompt in request.get("prompts", ()))):
        return ""
    return ". The prompts are text, so the completions are too. For lists of messages, set data.conversational = true"


class Server:
    def __init__(self) -> None:
        self.parent, self._output = Parent(), os.dup(sys.stdout.fileno())
        # One for the life of the process, since a semaphore or a client belongs to the loop that first used it.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self.environment = Environment(self.parent)

    def handle(self, request: Message) -> Message | None:
        if "file" not in request:
            return self.environment.handle(request)
        if "instances" in request:
            request["environments"] = self.environment.instances(request["instances"])
        seed(request["seed"])
        function = find_reward(Path(request["file"]), request["function"], request["takes"], request["args"])
        try:
            if request["takes"] in request:
                answer(request, function, self._loop, self._send)
        except InstancesNeeded:
            return {"needs_instances": True}
        return {"takes_one": not arguments.takes_batch(function) and request["concurrency"] == 1}

    def explain(self, error: BaseException, request: Message) -> str:
        return describe(error, Path(request.get("file", self.environment.path)).parent) + hint_on_text(error, request)

    def _send(self, part: Message, ends_a_call: bool = False) -> None:
        if ends_a_call:
            os.write(self._output, END_OF_CALL.encode())
        self.parent.send(part)


def main() -> None:
    server = Server()
    server.parent.serve(server.handle, server.explain)
    server.environment.forget()
