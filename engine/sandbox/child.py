"""The program that hosts the sandboxes. It is a process of its own, as deep recursion in one aborts its host."""

import json
import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from queue import SimpleQueue
from threading import Lock
from typing import Any

from filelock import FileLock

from engine.core.errors import explain
from engine.host.home import private_folder
from engine.sandbox.guest.remote import ENDED, MAILBOX
from engine.sandbox.limits import CPU_MARGIN, INSTRUCTIONS_PER_SECOND, MOST_CALLS, MOST_MEMORY, too_slow
from engine.workers.child import Message, Parent

# The modules that each guest needs, in the order of their imports.
_GUESTS = {
    "script": ("values", "interpreter", "script"),
    "solution": ("values", "interpreter", "solution"),
    "tester": ("values", "interpreter", "remote", "tester"),
}
_LOADER = """
import json, marshal, sys
for name, code in {modules}:
    sys.modules[name] = guest = type(sys)(name)
    exec(marshal.loads(bytes.fromhex(code)), vars(guest))
result = json.dumps({call}**json.loads({arguments!a})))
"""
_compiled: dict[str, str] = {}


class Stopped(Exception):
    """A sandbox ended before its guest did."""


def main() -> None:
    handlers: dict[str, Any] = {"start": start, "run_script": run_script, "run_tests": run_tests}
    Parent().serve(lambda request: handlers[request.pop("do")](**request), lambda error, _: explain(error))


def start() -> Message:
    """Compiles the guests once, which also shows that a sandbox runs."""
    # eryx unpacks native code into the temporary folder, where other users could replace it.
    (folder := private_folder("sandbox").absolute() / version("pyeryx")).mkdir(exist_ok=True)
    os.environ.update(TMPDIR=str(folder), RUST_BACKTRACE="0")
    import eryx

    guests = Path(__file__).parent / "guest"
    sources = {file.stem: file.read_text(encoding="utf-8") for file in guests.glob("*.py")}
    compiling = "{name: marshal.dumps(compile(text, name, 'exec')).hex() for name, text in sources.items()}"
    with FileLock(folder / "lock"):
        sandbox = eryx.Sandbox(resource_limits=eryx.ResourceLimits.unlimited())
        _compiled.update(sandbox.execute(f"import marshal\nsources = {sources!a}\nresult = {compiling}").result)
    with Path(os.devnull).open("wb") as nowhere:  # The code can write to these descriptors, without end.
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    return {}


def run_script(code: str, seconds: float, most: int) -> Message:
    try:
        with _within_cpu_time(seconds):
            return {"output": str(_execute("script", "guest.main(", {"code": code, "most": most}, seconds))}
    except Stopped as stop:
        return {"stopped": str(stop)}


def run_tests(program: Message, tests: Message, seconds: float, mailbox: str) -> Message:
    """As the tester reports, and why the code `stopped` if it did not last until the tests were done."""
    relay = _Relay(Path(mailbox))

    def test() -> Any:
        try:
            options = {"volumes": [(mailbox, MAILBOX, True)], "on_stdout": relay.take_output}
            return _execute("tester", "guest.main(", {"tests": tests}, seconds, **options)
        except Stopped as stop:
            return {"passed": 0, "stopped": str(stop)}
        finally:
            relay.requests.put(None)

    with _within_cpu_time(seconds), ThreadPoolExecutor(1) as thread:
        testing, callbacks = thread.submit(test), [{"name": "exchange", "fn": relay.exchange}]
        try:
            cause = _execute(
                "solution", "await guest.main(exchange, ", {"program": program}, seconds, callbacks=callbacks
            )
        except Stopped as stop:
            cause = str(stop)
        finally:
            relay.post(ENDED, "")
        verdict: Message = testing.result()
    return verdict if relay.is_over else verdict | {"passed": 0, "stopped": str(cause or "it ended early")[:400]}


class _Relay:
    """Passes the tester's requests to the solution, and its answers back."""

    def __init__(self, mailbox: Path) -> None:
        self.requests, self.is_over = SimpleQueue[str | None](), False
        self._mailbox, self._answers, self._unread, self._lock = mailbox, 0, b"", Lock()
        for file in mailbox.iterdir():
            file.unlink()

    def take_output(self, output: bytes) -> None:
        *lines, self._unread = (self._unread + output).split(b"\n")
        for line in lines:
            self.requests.put(line.decode())

    def exchange(self, answer: str) -> Message:
        with self._lock:
            if self.is_over:
                return {"request": None}
            self.post(str(self._answers), answer)
            request = self.requests.get()
            (self._mailbox / str(self._answers)).unlink()
            self._answers, self.is_over = self._answers + 1, request is None
            return {"request": request}

    def post(self, name: str, text: str) -> None:
        (partial := self._mailbox / f"{name}.partial").write_text(text, encoding="utf-8")
        partial.rename(self._mailbox / name)


def _execute(guest: str, call: str, arguments: Message, seconds: float, **options: Any) -> Any:
    """In a new interpreter. Its limit counts instructions, so that a busy machine gives the same result."""
    import eryx

    limits = eryx.ResourceLimits.unlimited()
    limits.max_fuel, limits.max_memory_bytes = int(seconds * INSTRUCTIONS_PER_SECOND), MOST_MEMORY
    limits.max_callback_invocations = MOST_CALLS
    modules = [(f"engine.sandbox.guest.{name}", _compiled[name]) for name in _GUESTS[guest]]
    code = _LOADER.format(modules=modules, call=call, arguments=json.dumps(arguments | {"seconds": seconds}))
    try:
        return json.loads(eryx.Sandbox(resource_limits=limits, **options).execute(code).result)
    except eryx.ResourceLimitError:
        raise Stopped(too_slow(seconds)) from None
    except (eryx.ExecutionError, TypeError, ValueError, RecursionError):  # The code may have set any result.
        raise Stopped("it crashed its interpreter") from None


@contextmanager
def _within_cpu_time(seconds: float) -> Iterator[None]:
    """Copying memory counts as one instruction, however long it takes. The signal ends this process."""
    signal.setitimer(signal.ITIMER_PROF, CPU_MARGIN * max(seconds, 1))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
