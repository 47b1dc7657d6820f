"""Runs an environment's calls, in the child process that holds its instances."""

import asyncio
import ctypes
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, get_args, get_type_hints

from engine.environments import seeding
from engine.sandbox.hosts import SandboxError
from engine.sandbox.tool import run_python
from engine.workers.child import Message, Parent
from engine.workers.user_files import (
    MOST_KEPT,
    Unusable,
    as_score,
    bind_by_name,
    brief,
    describe,
    find,
    load,
    seed,
    shortened,
)

_HOOKS = ("reset", "respond", "get_reward")
_LONGEST_ERROR = 300
# Kept past a limit until secrets are hidden, so that none is cut in half.
_MARGIN = 4096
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
        printed[0] += text[: MOST_KEPT + _MARGIN - len(printed[0])]
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@dataclass
class _Running:
    """A call, which is in a `thread` and then, if it is async, `awaited`."""

    request: Message
    thread: int | None = None
    awaited: Future[Any] | None = None
    is_late: bool = False
    printed: list[str] = field(default_factory=lambda: [""])
    unanswered: threading.Lock = field(default_factory=threading.Lock)


class Environment:
    """It does nothing until a request has given its `environment` settings."""

    def __init__(self, parent: Parent) -> None:
        self._parent, self.path = parent, Path()
        self._settings: Message = {}
        self._instances: dict[int, Any] = {}
        # Under `concurrency`, an instance stays with one thread, as a database connection must.
        self._threads: dict[int, ThreadPoolExecutor] = {}
        self._on_main: _Running | None = None

    def handle(self, request: Message) -> Message | None:
        if "environment" in request:
            self._load(request["environment"])
            return self._describe() if request["describe"] else {}
        if "forget" in request:
            self.forget()
        else:
            self._begin(_Running(request))
        return None

    def instances(self, numbers: list[int]) -> list[Any]:
        return [self._instances.get(number, Unplayed()) for number in numbers]

    def forget(self) -> None:
        self._instances.clear()
        self._threads.clear()

    def _load(self, settings: Message) -> None:
        self._settings, self.path = settings, Path(settings["file"])
        seeding.install()
        sys.stdout, sys.stderr = ByCall(sys.stdout), ByCall(sys.stderr)
        # Async calls and the time limits share it. So a call that blocks it falls silent, which the parent notices.
        self._background = asyncio.new_event_loop()
        threading.Thread(target=self._background.run_forever, daemon=True).start()
        signal.signal(signal.SIGUSR2, self._interrupt)  # SIGALRM is left to the user's code.
        seed(0)
        load(self.path)

    def _describe(self) -> Message:
        instance = self._construct()
        tools = {name: self._tool(name) for name in self._settings["tools"] or ()}
        if run_python in tools.values():
            run_python("")  # A sandbox that cannot start is refused before anything trains.
        methods = {name: getattr(instance, name) for name in _public_methods(instance)}
        hooks = {name: getattr(instance, name) for name in _HOOKS if callable(getattr(instance, name, None))}
        if "respond" in hooks and "respond" in methods:
            role = self._settings.get("respond") or ("tool" if _is_written_as_a_tool(hooks["respond"]) else "hook")
            if role == "tool":
                del hooks["respond"]
        if repeated := next((name for name in tools if name in methods), None):
            raise Unusable(f"'{repeated}' is both in `tools` and a method of the class. Rename one")
        tools |= {name: method for name, method in methods.items() if name not in hooks}
        return {
            "tools": [_schema(name, tool) for name, tool in tools.items()],
            "responds": "respond" in hooks,
            "rewards": "get_reward" in hooks,
            "asynchronous": [name for name, function in (tools | hooks).items() if _is_async(function)],
        }

    def _tool(self, name: str) -> Callable[..., Any]:
        is_built_in = name == "python" and not callable(getattr(load(self.path), name, None))
        return run_python if is_built_in else find(self.path, name)

    def _construct(self) -> Any:
        return find(self.path, self._settings["name"])() if self._settings["name"] else None

    def _begin(self, call: _Running) -> None:
        if (self._settings["concurrency"] or 1) > 1:
            thread = self._threads.setdefault(call.request["instance"], ThreadPoolExecutor(1))
            thread.submit(Context().run, self._run, call)
        else:
            self._on_main = call
            Context().run(self._run, call)

    def _run(self, call: _Running) -> None:
        async def wait_for(result: Any) -> Any:
            try:
                return await result
            except SystemExit as error:  # It would end the loop, and every other call with it.
                raise RuntimeError(f"it called exit({error.code!r})") from error

        _PRINTED.set(call.printed)
        seeding.seed_this_call(call.request["seed"])
        outcome = Future[Any]()
        try:
            call.thread = threading.get_ident()
            loop = self._background
            loop.call_soon_threadsafe(loop.call_later, self._settings["timeout"], self._give_up, call)
            result = self._invoke(call.request)
            call.thread = None
            if inspect.isawaitable(result):
                call.awaited = outcome = asyncio.run_coroutine_threadsafe(wait_for(result), loop)
            else:
                outcome.set_result(result)
        except BaseException as error:
            call.thread = None
            outcome.set_exception(error)
        outcome.add_done_callback(lambda done: self._answer(call, self._reply(call, done)))

    def _give_up(self, call: _Running) -> None:
        call.is_late = True
        if call.awaited:
            call.awaited.cancel()
        elif call.thread == threading.main_thread().ident:
            # It answers once it has stopped, so that the next call's time is not spent waiting for it.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        elif thread := call.thread:  # It stops at its next line of Python.
            self._threads.pop(call.request["instance"], None)
            self._answer(call, {"failure": "timeout"})
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))

    def _interrupt(self, *_: object) -> None:
        if (call := self._on_main) and call.is_late and call.thread:
            raise SystemExit

    def _answer(self, call: _Running, reply: Message) -> None:
        if call.unanswered.acquire(blocking=False):
            printed = shortened(call.printed[0], MOST_KEPT, "")
            self._parent.send({"instance": call.request["instance"], "printed": printed} | reply)

    def _reply(self, call: _Running, outcome: Future[Any]) -> Message:
        if call.is_late:
            return {"failure": "timeout"}
        try:
            return {"value": _checked(outcome.result(), call.request)}
        except (Unusable, SandboxError) as error:
            return {"failure": "unusable", "cause": str(error)}
        except BaseException as error:
            said = f"{type(error).__name__}: {shortened(str(error), _LONGEST_ERROR, '')}"
            return {"failure": "raised", "brief": said, "cause": describe(error, self.path.parent)}

    def _invoke(self, request: Message) -> Any:
        name, given = request["function"], request["arguments"]
        if name == "reset":
            self._instances[request["instance"]] = instance = self._construct()
            if not hasattr(instance, name):
                return None
            bound = bind_by_name(instance.reset, given, list(given))
            return instance.reset(*bound.args, **bound.kwargs)
        if name in (self._settings["tools"] or ()):
            return self._tool(name)(**given)
        method = getattr(self._instances[request["instance"]], name)
        return method(**given) if request["is_tool"] else method(*given.values())


def _public_methods(instance: Any) -> list[str]:
    """Read from the class, since a property may work only after `reset`."""
    members = inspect.getmembers_static(type(instance)) if instance is not None else []
    methods = [name for name, each in members if inspect.isfunction(each) or isinstance(each, classmethod)]
    return [name for name in methods if not name.startswith("_")]


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))


def _is_written_as_a_tool(respond: Callable[..., Any]) -> bool:
    """The hook takes one message and may return None. One that has a schema must show that to be told from a tool."""
    if not inspect.getdoc(respond):  # Then it has none, and the slow import of transformers is spared.
        return False
    try:
        taken = list(_schema("respond", respond)["function"]["parameters"]["properties"])
    except Unusable:
        return False
    hints = get_type_hints(respond)
    may_end = type(None) in get_args(hints["return"]) if "return" in hints else taken == ["message"]
    return len(taken) != 1 or not may_end


def _schema(name: str, tool: Callable[..., Any]) -> Message:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is missing.
    from transformers.utils.chat_template_utils import get_json_schema

    if name in ("reset", "get_reward"):
        raise Unusable(f"a tool cannot be named '{name}'. Rename it")
    try:
        schema: Message = get_json_schema(tool)
    except Exception as error:
        raise Unusable(
            f"the tool '{name}' has no schema: {str(error).rstrip('.!')}. A tool needs type hints, and a docstring "
            "with a line for each argument under `Args:`. Begin a method's name with `_` if it is no tool"
        ) from None
    return schema | {"function": schema["function"] | {"name": name}}


def _checked(result: Any, request: Message) -> Any:
    if request["function"] == "get_reward":
        return as_score(result, "an episode")
    if _holds_an_image(result):
        raise Unusable("it returned an image, and only text can follow the prompt. Return text")
    result = _text_of_blocks(result)
    if not (request["is_tool"] or isinstance(result, str)):
        if result is not None:
            raise Unusable(f"it returned {brief(result)}. Return text or None")
        return None
    most = request["most_characters"]
    return shortened(str(result)[: most + _MARGIN], most, "")


def _text_of_blocks(result: Any) -> Any:
    """Blocks are TRL's dictionaries or MCP's objects, and are joined as a chat template joins them."""
    blocks = result if isinstance(result, list | tuple) else [result]
    blocks = [each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in blocks]
    if blocks and all(each.get("type") == "text" and isinstance(each.get("text"), str) for each in blocks):
        return "".join(each["text"] for each in blocks)
    return result


def _holds_an_image(result: Any) -> bool:
    if isinstance(result, dict):
        is_part = str(result.get("type")) in ("image", "image_url") and result.keys() & {"image", "image_url", "url"}
        return bool(is_part) or any(map(_holds_an_image, result.values()))
    if isinstance(result, list | tuple):
        return any(map(_holds_an_image, result))
    return type(result).__module__.startswith("PIL.")
