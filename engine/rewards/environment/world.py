"""Runs the calls of many episodes at once, and carries on when the process that they share is lost."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.events import Notice
from engine.host.secrets import without_secrets
from engine.rewards.environment.calls import RESPOND, Call, Result, Script
from engine.rewards.environment.process import EnvironmentProcess
from engine.rewards.process import ProcessLost
from engine.settings.environment import EnvironmentSettings

POLL_SECONDS = 0.05
# The child keeps the time limits itself. One that is silent for this much longer is frozen.
_GRACE_SECONDS = 2.0
_NUMBERS = count()


class Offer(NamedTuple):
    """What the file has."""

    tools: list[dict[str, Any]]
    responds: bool
    rewards: bool

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def functions(self) -> set[str]:
        """Those that answer a turn."""
        return {*self.tool_names, *[RESPOND] * self.responds}


@dataclass(eq=False)
class Instance:
    """One episode's. `process` has run the first `done` calls of its `log`, and any other process none."""

    log: list[Call] = field(default_factory=list)
    number: int = field(default_factory=_NUMBERS.__next__)
    process: EnvironmentProcess | None = None
    done: int = 0


@dataclass(eq=False)
class _Job:
    instance: Instance
    script: Script
    call: Call | None = None
    # It was among those under way when the process was lost, and runs alone to show whether it was the cause.
    is_suspect: bool = False

    @property
    def is_replaying(self) -> bool:
        return self.instance.done < len(self.instance.log)

    @property
    def next_call(self) -> Call | None:
        return self.instance.log[self.instance.done] if self.is_replaying else self.call


class World:
    def __init__(self, settings: EnvironmentSettings, most_characters: int) -> None:
        """A result is cut at `most_characters`, which is more than an episode has room for."""
        self.settings, self.most_characters = settings, most_characters
        # The instances of finished episodes, by what was played.
        self.kept: dict[str, Instance] = {}
        self._process: EnvironmentProcess | None = None
        self._offer: Offer | None = None
        self._waiting, self._running = deque[_Job](), dict[int, _Job]()
        self._has_stray_threads = False

    def process(self, control: Control) -> EnvironmentProcess:
        if not (self._process and self._process.alive):
            self._process, self._has_stray_threads = EnvironmentProcess(self.settings), False
            try:
                reply = self._process.start(self._offer is None, control)
            except RewardError as error:
                raise self.fault(None, str(error)) from error
            self._offer = self._offer or Offer(reply["tools"], reply["responds"], reply["rewards"])
        return self._process

    def offer(self, control: Control) -> Offer:
        if self._offer is None:
            self.process(control)
        assert self._offer
        return self._offer

    @contextmanager
    def calling(self, control: Control) -> Iterator[None]:
        """Work that is given up takes the process with it, since calls may still be under way."""
        try:
            yield
        except BaseException:
            self.close()
            raise
        if self._process and self._process.alive:
            self._process.report_output(control)

    def forget(self) -> None:
        """Lets go of every instance."""
        self.kept.clear()
        if self._has_stray_threads:
            self.close()
        elif self._process and self._process.alive:
            self._process.send({"forget": True})

    def run(self, instance: Instance, script: Script) -> None:
        """After any calls in the instance's log that its process has not run. `advance` does the work."""
        self._waiting.append(_Job(instance, script, next(script, None)))

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def advance(self, control: Control, seconds: float = 0.0) -> None:
        """Waits up to `seconds` for a result."""
        self._send(control)
        if not (self._running and (process := self._process)):
            return None
        try:
            replies = process.receive(seconds)
        except ProcessLost as error:
            return self._lose(Result(failure="crash", brief=str(error), cause=str(error)), control)
        grace = _GRACE_SECONDS * (self.settings.concurrency > 1)
        if not replies and time.monotonic() - process.active_at > self.settings.timeout + grace:
            return self._lose(Result(failure="timeout"), control)
        for reply in replies:
            if "error" in reply:
                raise self.fault(None, reply["error"])
            job = self._running.pop(reply.pop("instance"))
            self._take(job, Result(**{key: _as_text(value) for key, value in reply.items()}), control)
        return None

    def finish(self, control: Control) -> None:
        while self.is_busy:
            control.poll()
            self.advance(control, POLL_SECONDS)

    def name_of(self, function: str) -> str:
        is_method = self.settings.name and function not in (self.settings.tools or ())
        return f"{self.settings.name}.{function}" if is_method else function

    def fault(self, function: str | None, cause: str) -> RewardError:
        """It pauses the run, as a reward's does."""
        subject = f"'{self.name_of(function)}'" if function else "The environment"
        return RewardError(f"{subject} in {Path(self.settings.file).name} failed: {cause.rstrip('.')}.")

    def close(self) -> None:
        self._waiting.clear()
        self._running.clear()
        if self._process:
            self._process.close()

    def _send(self, control: Control) -> None:
        while self._waiting and len(self._running) < self.settings.concurrency:
            if self._running and any(job.is_suspect for job in (self._waiting[0], *self._running.values())):
                return
            process, job = self.process(control), self._waiting.popleft()
            if job.instance.process is not process:
                job.instance.process, job.instance.done = process, 0
            if call := job.next_call:
                self._running[job.instance.number] = job
                sizes = {"instance": job.instance.number, "most_characters": self.most_characters}
                process.send(call._asdict() | sizes)

    def _lose(self, result: Result, control: Control) -> None:
        jobs, self._running = list(self._running.values()), {}
        if self._process:
            self._process.report_output(control)
            self._process.close()
        if len(jobs) == 1:
            return self._take(jobs[0], result, control)
        for job in reversed(jobs):
            job.is_suspect = True
            self._waiting.appendleft(job)
        return None

    def _take(self, job: _Job, result: Result, control: Control) -> None:
        call, instance, was_replaying = job.next_call, job.instance, job.is_replaying
        assert call
        if result.failure == "timeout":
            self._has_stray_threads, limit = True, f"it ran past its time limit of {self.settings.timeout:g} s"
            result = result._replace(brief=limit, cause=f"{limit}. Mend it, or raise environment.timeout")
        if result.failure == "unusable" or (result.failure and not call.is_tool):
            raise self.fault(call.function, result.cause)
        if is_lost := result.failure in ("timeout", "crash"):
            control.emit(Notice(f"{self.fault(call.function, result.cause)} The model is given an error."))
        # A call that was lost has no part in a replay.
        instance.log[instance.done : instance.done + 1] = [] if is_lost else [call]
        instance.done += not is_lost
        if not was_replaying:
            try:
                job.call, job.is_suspect = job.script.send(result), False
            except StopIteration:
                return
        self._waiting.appendleft(job)


def _as_text(value: Any) -> Any:
    """Half of a surrogate pair can be neither tokenised nor stored."""
    return without_secrets(value.encode(errors="replace").decode()) if isinstance(value, str) else value
