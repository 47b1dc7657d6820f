"""Starts, times and stops the child process that runs a reward file."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.events import Printed
from engine.core.records import Metrics
from engine.host.secrets import without_secrets
from engine.rewards.child import END_OF_CALL
from engine.settings import RewardSettings

# Importing a large package takes longer than any sensible limit on one call.
LEAST_SECONDS_TO_LOAD = 60.0
_MOST_PRINTED_BYTES = 1 << 16
_MOST_KEPT_WITH_A_ROLLOUT = 2000
_POLL_SECONDS = 0.05


class ProcessLost(RewardError):
    """It died, or ran out of time."""


class RewardProcess:
    """Any failure ends the process, since its state is then unknown. Check `alive` before reusing one."""

    program = Path(__file__).with_name("child.py")

    def __init__(self, file: Path, takes: str = "completions") -> None:
        self._takes = takes
        self._resources = contextlib.ExitStack()
        self._output, child_output = os.pipe()
        os.set_blocking(self._output, False)
        self._resources.callback(os.close, self._output)
        child_requests, requests = os.pipe()
        self._replies, child_replies = os.pipe()
        self._requests = self._resources.enter_context(os.fdopen(requests, "wb", buffering=0))
        self._resources.callback(os.close, self._replies)
        self._unread = b""
        # Of the last request: all that it printed, and that of each call if there was one for each completion.
        self.printed, self.printed_by_call = "", list[str]()
        self.logged: list[Metrics] = []
        self._written, self._has_more, self._is_by_call, self._is_last = b"", False, False, False
        self._takes_one: dict[str, bool] = {}
        self.last_reply: dict[str, Any] = {}
        try:
            # A fresh interpreter, as forking after Metal has started is unsafe; and a session of its own,
            # so that Ctrl-C does not reach it and whatever it starts can be stopped with it.
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-B", "-u", self.program, file, str(child_requests), str(child_replies)],
                stdin=subprocess.DEVNULL,
                stdout=child_output,
                stderr=child_output,
                pass_fds=(child_requests, child_replies),
                env=os.environ | {"PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8:backslashreplace"},
                start_new_session=True,
            )
        finally:
            os.close(child_requests)
            os.close(child_replies)
            os.close(child_output)
        self.alive = True

    def load(self, reward: RewardSettings, control: Control) -> None:
        """Import the file, and check that the function is there with a known signature."""
        self._call(reward, {"seed": 0}, max(reward.timeout, LEAST_SECONDS_TO_LOAD), control)
        self._takes_one[reward.name] = self._is_by_call

    def takes_one(self, reward: RewardSettings, control: Control) -> bool:
        """Whether the function takes one completion at a time, and one call follows another."""
        if reward.name not in self._takes_one:
            self.load(reward, control)
        return self._takes_one[reward.name]

    def score(self, reward: RewardSettings, request: dict[str, Any], control: Control) -> list[float | None]:
        return self._call(reward, request, reward.timeout, control)

    def close(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._resources.close()

    def _call(
        self, reward: RewardSettings, request: dict[str, Any], seconds: float, control: Control
    ) -> list[float | None]:
        options = reward.model_dump(include={"args", "retries", "concurrency", "timeout", "file"}, exclude_none=True)
        request = request | {"args": None, "function": reward.callee, "takes": self._takes} | options
        return self._exchange(reward.name, request, seconds, control)

    def _exchange(self, name: str, request: dict[str, Any], seconds: float, control: Control) -> list[float | None]:
        self.logged, self._is_by_call = [], False
        try:
            unsent = memoryview(json.dumps(request).encode() + b"\n")
            with contextlib.suppress(BrokenPipeError):  # Waiting for the reply then says how it died.
                while unsent:
                    unsent = unsent[self._requests.write(unsent) :]
            scores, self._is_last = list[float | None](), False
            while not self._is_last:
                scores += self._reply(seconds, control)
        except BaseException:
            self._report_output(name, 0, control)
            self.close()
            raise
        self._report_output(name, len(scores) * self._is_by_call, control)
        return scores

    def _reply(self, seconds: float, control: Control) -> list[float | None]:
        remaining = seconds
        while b"\n" not in self._unread:
            started = time.monotonic()
            ready = select.select([self._replies, self._output], [], [], _POLL_SECONDS)[0]
            self._read_output()
            if self._replies in ready:
                if not (chunk := os.read(self._replies, 1 << 20)):
                    raise ProcessLost(f"its process ended with status {self._exit_status()}")
                self._unread += chunk
                continue
            remaining -= time.monotonic() - started
            if remaining <= 0:
                raise ProcessLost(f"it ran past its time limit of {seconds:g} s. Mend it, or raise its `timeout`")
            control.poll()
        line, _, self._unread = self._unread.partition(b"\n")
        self.last_reply = reply = json.loads(line)
        if "error" in reply:
            raise RewardError(without_secrets(reply["error"]))
        self._is_by_call, self._is_last = reply.get("takes_one", False), "takes_one" in reply
        self.logged += reply.get("logged", [])
        return list(reply.get("scores", []))

    def _exit_status(self) -> int | str:
        try:
            return self._child.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "unknown"

    def _read_output(self) -> None:
        """What is past the limit is dropped as it comes, so that it fills neither memory nor the disk."""
        with contextlib.suppress(BlockingIOError):
            chunk = os.read(self._output, 1 << 20)
            if len(self._written) < 2 * _MOST_PRINTED_BYTES:
                self._written += chunk
            else:
                self._has_more |= bool(chunk.replace(END_OF_CALL, b""))

    def _report_output(self, name: str, calls: int, control: Control) -> None:
        self._read_output()
        by_call, has_more = self._written.split(END_OF_CALL), self._has_more
        self._written, self._has_more, printed = b"", False, b"".join(by_call)
        self.printed, self.printed_by_call = _kept(printed), [*map(_kept, by_call), *[""] * calls][:calls]
        if printed:
            more = "\n[more was printed]" * (has_more or len(printed) > _MOST_PRINTED_BYTES)
            control.emit(Printed(name, _as_text(printed[:_MOST_PRINTED_BYTES]) + more))


def _as_text(printed: bytes) -> str:
    return without_secrets(printed.decode(errors="replace"))


def _kept(printed: bytes) -> str:
    text = _as_text(printed)
    return text[:_MOST_KEPT_WITH_A_ROLLOUT] + "…" * (len(text) > _MOST_KEPT_WITH_A_ROLLOUT)
