"""Starts, calls, times and ends a child process."""

import json
import math
import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from engine.core.control import Control
from engine.core.errors import TillerError
from engine.host.secrets import note_secret, without_secrets
from engine.workers import guard
from engine.workers.child import EVENTS, Message

POLL_SECONDS = 0.05
SECONDS_TO_CLOSE = 5.0
# For a child whose work is given up, and which may be in the middle of a call.
SECONDS_TO_ABANDON = 0.5
_MOST_OUTPUT = 1 << 18


class WorkerError(TillerError):
    """A call failed. The message is the cause, as a clause."""


class WorkerLost(WorkerError):
    """The process died, or ran out of time."""


class WorkerTimeout(WorkerLost):
    pass


def call_in_worker(function: str, arguments: Message, control: Control) -> Any:
    """What `module:name` returns in a process of its own. Its arguments and its result are plain data.

    It is also given a `control`, whose notices and progress come to this one. An interruption here ends the process.
    """
    with closing(Worker()) as worker:
        try:
            return worker.call({"function": function, "arguments": arguments}, math.inf, control)["result"]
        except WorkerLost as error:
            raise TillerError(f"{str(error).capitalize()}.") from error


class Worker:
    """The child runs `main()` of `module`. It starts at the first request, and again at the next after it has ended."""

    def __init__(self, module: str = "engine.workers.child") -> None:
        self._module = module
        self._child: subprocess.Popen[bytes] | None = None
        self._requests = self._replies = self._printed = -1
        self._unsent, self._unread, self._output = bytearray(), bytearray(), b""
        self._messages, self._resources = deque[Message](), ExitStack()
        # When a part of a request or a reply last passed.
        self.active_at = time.monotonic()

    @property
    def alive(self) -> bool:
        return self._child is not None

    def call(
        self, request: Message, seconds: float, control: Control, on_part: Callable[[Message], object] = bool
    ) -> Message:
        self.send(request)
        return self.wait(seconds, control, on_part)

    def send(self, request: Message) -> None:
        """Without waiting. `receive` passes it on."""
        if not self.alive:
            self._start()
        self._unsent += json.dumps(request, default=os.fspath).encode() + b"\n"
        self.active_at = time.monotonic()

    def wait(self, seconds: float, control: Control, on_part: Callable[[Message], object] = bool) -> Message:
        """The child's answer. Each part that it sends first goes to `on_part`, and starts the time limit afresh.

        Any failure ends the process, since its state is then unknown.
        """
        try:
            remaining = seconds
            while remaining > 0:
                started = time.monotonic()
                for message in self.receive(POLL_SECONDS):
                    if "answer" in message:
                        answer: Message = message["answer"]
                        return answer
                    if "event" in message:
                        control.emit(EVENTS[message["event"]](**message["fields"]))
                    else:
                        on_part(message["part"])
                    remaining, started = seconds, time.monotonic()
                remaining -= time.monotonic() - started  # Time spent paused in `poll` does not count.
                control.poll()
            raise WorkerTimeout(f"it ran past its time limit of {seconds:g} s")
        except BaseException as error:
            self.close(0 if isinstance(error, WorkerLost) else SECONDS_TO_ABANDON)
            raise

    def receive(self, seconds: float) -> Iterator[Message]:
        """Each part, event and answer that has come. It waits no longer even for a frozen child."""
        assert self._child
        # A process that it forked may keep the pipe open after it has died.
        has_died = self._child.poll() is not None
        self._write()
        if not self._messages:
            select.select([self._replies, self._printed], [self._requests] if self._unsent else [], [], seconds)
        is_open = self._read()
        if not self._messages and (has_died or not is_open):
            raise WorkerLost(f"its process ended with status {self.close(1)}")
        while self._messages:
            if "error" in (message := self._messages.popleft()):
                raise WorkerError(message["error"])
            yield message

    def take_output(self) -> str:
        """The beginning of what the child has printed since this was last asked."""
        if self.alive:
            self._read()
        output, self._output = self._output, b""
        return without_secrets(output.decode(errors="replace"))

    def ask_to_end(self) -> None:
        """After what has been sent. A call that polls its control is interrupted."""
        self._unsent += b"\n"
        if self.alive:
            self._write()

    def close(self, seconds: float = SECONDS_TO_CLOSE) -> int | None:
        """Its exit status. The child has that long to close its files, and then ends with all that it started."""
        if not (child := self._child):
            return None
        self._child, started = None, guard.descendants(child.pid)
        with self._resources:
            try:
                self.ask_to_end()
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline and child.poll() is None:
                    self._write()
                    self._read()
                    time.sleep(0.002)
            finally:
                guard.end(child.pid, started)
                child.wait()
            self._read()
        return child.returncode

    def _start(self) -> None:
        self._unsent, self._unread, self._messages = bytearray(), bytearray(), deque()
        with ExitStack() as resources, ExitStack() as childs_ends:
            requests, self._requests = os.pipe()
            self._replies, replies = os.pipe()
            self._printed, printed = os.pipe()
            for own, childs in ((self._requests, requests), (self._replies, replies), (self._printed, printed)):
                os.set_blocking(own, False)
                resources.callback(os.close, own)
                childs_ends.callback(os.close, childs)
            # A fresh interpreter, as forking after Metal has started is unsafe; and a session of its own,
            # so that Ctrl-C does not reach it and whatever it starts can be stopped with it.
            program = f"from {self._module} import main; main()"
            child = subprocess.Popen(
                [sys.executable, "-P", "-B", "-u", "-c", program, str(requests), str(replies)],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                pass_fds=(requests, replies),
                env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8:backslashreplace"},
                start_new_session=True,
            )
            resources.enter_context(guard.guarding(child.pid, (self._requests, self._replies, self._printed)))
            self._child, self._resources = child, resources.pop_all()

    def _write(self) -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # Reading then says how it died.
            while self._unsent:
                del self._unsent[: os.write(self._requests, self._unsent)]
                self.active_at = time.monotonic()

    def _read(self) -> bool:
        """Whether the child may still reply. Replies are read last, so that any secret in the output is known."""
        with suppress(BlockingIOError):
            chunk = os.read(self._printed, 1 << 20)
            if len(self._output) < _MOST_OUTPUT:  # The rest is dropped, so that it fills neither memory nor the disk.
                self._output += chunk
        try:
            self._unread += (chunk := os.read(self._replies, 1 << 20))
        except BlockingIOError:
            return True
        self.active_at = time.monotonic()
        if b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            messages = [json.loads(line) for line in lines]
            for message in messages:
                if "secret" in message:
                    note_secret(*message["secret"])
            self._messages += without_secrets([message for message in messages if "secret" not in message])
        return bool(chunk)
