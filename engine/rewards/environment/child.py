"""The program that runs an environment's calls, many at once, and the rewards that may look at its instances.

It extends the rewards' own program, and likewise imports nothing of Tiller's.
"""

import asyncio
import ctypes
import inspect
import os
import runpy
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from engine.rewards import arguments
    from engine.rewards import child as rewards
    from engine.rewards.environment import chance
else:  # By path, so that the name `engine` stays free for the user's own module.
    chance = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("chance.py"))))
    rewards = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "child.py")))
    arguments = rewards.arguments

Request = dict[str, Any]

_NO_TOOLS = ("reset", "respond", "get_reward")
_MOST_PRINTED, _LONGEST_ERROR = 2000, 300
_PRINTED: ContextVar[list[str] | None] = ContextVar("printed", default=None)


class InstancesNeeded(BaseException):
    """No `except Exception` in a reward can swallow it."""


class Unplayed:
    """Stands for the instance of a stored episode, which is worth replaying only if a reward looks at it."""

    def __getattribute__(self, name: str) -> Any:
        raise InstancesNeeded


class ByCall:
    """An output stream that keeps the beginning of what each call prints with that call."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if (printed := _PRINTED.get()) is None:
            return self._stream.write(text)
        printed[0] += text[: _MOST_PRINTED - len(printed[0])]
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class EnvironmentServer(rewards.Server):
    def __init__(self, path: Path, requests: int, replies: int) -> None:
        super().__init__(path, requests, replies)
        chance.install()
        sys.stdout, sys.stderr = ByCall(sys.stdout), ByCall(sys.stderr)
        # Async calls and the time limits share it. So a call that blocks it falls silent, which the parent notices.
        self._background = asyncio.new_event_loop()
        threading.Thread(target=self._background.run_forever, daemon=True).start()
        self._instances: dict[int, Any] = {}
        # An instance stays with one thread, as a database connection must.
        self._threads: dict[int, ThreadPoolExecutor] = {}
        self._settings: Request = {}

    def handle(self, request: Request) -> None:
        if "environment" in request:
            self._settings = request["environment"]
            rewards.seed(0)
            self.module(self.path)
            self.send({"takes_one": False} | (self._describe() if request["describe"] else {}))
        elif "forget" in request:
            self._instances.clear()
            self._threads.clear()
        elif "instance" in request:
            self._begin(request)
        else:
            self._score(request)

    def _score(self, request: Request) -> None:
        if "instances" in request:
            request["environments"] = [self._instances.get(number, Unplayed()) for number in request["instances"]]
        try:
            super().handle(request)
        except InstancesNeeded:
            self.send({"takes_one": False, "needs_instances": True})

    def _describe(self) -> Request:
        instance = self._construct()
        tools = [self._named(name) for name in self._settings["tools"] or ()]
        tools += [getattr(instance, name) for name in _tool_names(instance)]
        names = [*(self._settings["tools"] or ()), *_tool_names(instance)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise arguments.Unusable(f"'{repeated}' is both in `tools` and a method of the class. Rename one")
        has = {name: callable(getattr(instance, name, None)) for name in _NO_TOOLS}
        return {"tools": list(map(_schema, names, tools)), "responds": has["respond"], "rewards": has["get_reward"]}

    def _named(self, name: str) -> Callable[..., Any]:
        found: Callable[..., Any] = rewards.find(self.module(self.path), name, takes="anything")
        return found

    def _construct(self) -> Any:
        return self._named(self._settings["name"])() if self._settings["name"] else None

    def _begin(self, request: Request) -> None:
        number, unanswered, running = request["instance"], threading.Lock(), list[Any]()

        def run() -> None:
            running.append(threading.get_ident())
            reply = self._outcome(request, running)
            if unanswered.acquire(blocking=False):
                self.send({"instance": number} | reply)

        def give_up() -> None:
            if unanswered.acquire(blocking=False):
                self._threads.pop(number, None)
                for thread in running[:1]:  # It stops at its next line of Python.
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
                for awaited in running[1:]:
                    awaited.cancel()
                self.send({"instance": number, "failure": "timeout"})

        if self._settings["concurrency"] == 1:
            Context().run(run)
        else:
            self._threads.setdefault(number, ThreadPoolExecutor(1)).submit(Context().run, run)
            self._background.call_soon_threadsafe(self._background.call_later, self._settings["timeout"], give_up)

    def _outcome(self, request: Request, running: list[Any]) -> Request:
        async def wait_for(result: Any) -> Any:
            try:
                return await result
            except SystemExit as error:  # It would end the loop, and every other call with it.
                raise RuntimeError(f"it called exit({error.code!r})") from error

        _PRINTED.set(printed := [""])
        chance.seed_this_call(request["seed"])
        try:
            result = self._invoke(request)
            if inspect.isawaitable(result):
                running.append(asyncio.run_coroutine_threadsafe(wait_for(result), self._background))
                result = running[-1].result()
            reply = {"value": _checked(result, request)}
        except arguments.Unusable as error:
            reply = {"failure": "unusable", "cause": str(error)}
        except BaseException as error:
            brief = f"{type(error).__name__}: {error!s:.{_LONGEST_ERROR}}"
            reply = {"failure": "raised", "brief": brief, "cause": rewards.describe(error, self.path.parent)}
        return reply | {"printed": printed[0]}

    def _invoke(self, request: Request) -> Any:
        name, given = request["function"], request["arguments"]
        if name == "reset":
            self._instances[request["instance"]] = instance = self._construct()
            if not hasattr(instance, name):
                return None
            bound = arguments.bind_by_name(instance.reset, given, list(given))
            return instance.reset(*bound.args, **bound.kwargs)
        if name in (self._settings["tools"] or ()):
            return self._named(name)(**given)
        method = getattr(self._instances[request["instance"]], name)
        return method(*given.values()) if name in _NO_TOOLS else method(**given)


def _tool_names(instance: Any) -> list[str]:
    """Read from the class, since a property may work only after `reset`."""
    members = inspect.getmembers_static(type(instance)) if instance is not None else []
    methods = [name for name, each in members if inspect.isfunction(each) or isinstance(each, classmethod)]
    return [name for name in methods if not name.startswith("_") and name not in _NO_TOOLS]


def _schema(name: str, tool: Callable[..., Any]) -> Request:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is missing.
    from transformers.utils.chat_template_utils import get_json_schema

    if name in _NO_TOOLS:
        raise arguments.Unusable(f"a tool cannot be named '{name}'. Rename it")
    try:
        schema: Request = get_json_schema(tool)
    except Exception as error:
        raise arguments.Unusable(
            f"the tool '{name}' has no schema: {str(error).rstrip('.!')}. A tool needs type hints, and a docstring "
            "with a line for each argument under `Args:`. Begin a method's name with `_` if it is no tool"
        ) from None
    return schema | {"function": schema["function"] | {"name": name}}


def _checked(result: Any, request: Request) -> Any:
    if request["function"] == "get_reward":
        return rewards.as_score(result, "an episode")
    if _holds_an_image(result):
        raise arguments.Unusable("it returned an image, and only text can follow the prompt. Return text")
    if request["function"] in _NO_TOOLS and not isinstance(result, str):
        if result is not None:
            raise arguments.Unusable(f"it returned {result!r:.80}. Return text or None")
        return None
    return str(result)[: request["most_characters"]]


def _holds_an_image(result: Any) -> bool:
    if isinstance(result, dict):
        is_part = str(result.get("type")) in ("image", "image_url") and result.keys() & {"image", "image_url", "url"}
        return bool(is_part) or any(map(_holds_an_image, result.values()))
    if isinstance(result, list | tuple):
        return any(map(_holds_an_image, result))
    return type(result).__module__.startswith("PIL.")


if __name__ == "__main__":
    EnvironmentServer(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])).serve()
