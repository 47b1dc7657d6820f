"""Runs the calls of many episodes at once, and carries on when the process that they share is lost.

A finished episode keeps its instance. A stored one gets a new instance, on which its turns are replayed.
"""

import json
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.events import Notice
from engine.core.records import Group, Rollout
from engine.environments.calls import RESET, RESPOND, Call, Check, Result, Script, reward_call, stored_calls
from engine.settings.environment import OWN_REWARD, EnvironmentSettings
from engine.workers.user_files import LEAST_SECONDS_TO_LOAD, report_printed
from engine.workers.worker import POLL_SECONDS, SECONDS_TO_ABANDON, SECONDS_TO_CLOSE, Worker, WorkerError, WorkerLost

Episodes = Sequence[tuple[Group, Rollout]]
_MOST_ASYNC_CALLS = 128
# The child keeps the time limits itself. One that is silent for this much longer is frozen.
_GRACE_SECONDS = 2.0
_NUMBERS = count()


class Interface(NamedTuple):
    """What the user's file defines."""

    tools: list[dict[str, Any]]
    responds: bool
    rewards: bool
    asynchronous: Sequence[str] = ()

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    def is_tool(self, function: str) -> bool:
        return not self.responds if function == RESPOND else function not in (RESET, OWN_REWARD)


@dataclass(eq=False)
class Instance:
    """One episode's. `process` has run the first `done` calls of its `log`, and any other process none.

    A stored episode has `checks`, by each call's seed, and `divergence` names the function that first failed one.
    """

    log: list[Call] = field(default_factory=list)
    checks: dict[int, Check] = field(default_factory=dict)
    divergence: str = ""
    number: int = field(default_factory=_NUMBERS.__next__)
    process: Worker | None = None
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


class EnvironmentPool:
    def __init__(self, settings: EnvironmentSettings, program: str, most_characters: int = 0) -> None:
        """The worker runs `program`, which serves an `Environment`, and whatever else must be near its instances.

        A result is cut at `most_characters`, which is more than an episode has room for.
        """
        self.settings, self._program, self.most_characters = settings, program, most_characters
        # The instances of finished episodes, by what was played.
        self.kept: dict[str, Instance] = {}
        # Whether `get_reward` has scored two replays of one episode differently.
        self.is_erratic = False
        self._process: Worker | None = None
        self._interface: Interface | None = None
        self._waiting, self._running = deque[_Job](), dict[int, _Job]()
        self._has_stray_threads = False

    def process(self, control: Control) -> Worker:
        if not (self._process and self._process.alive):
            self._process = process = Worker(self._program)
            self._has_stray_threads = False
            # Describing the tools imports transformers, which takes a while.
            request = {"environment": self.settings.model_dump(), "describe": self._interface is None}
            try:
                answer = process.call(request, max(self.settings.timeout, LEAST_SECONDS_TO_LOAD), control)
            except WorkerError as error:
                raise self.fault(None, str(error)) from error
            finally:
                self._report_output(control)
            self._interface = self._interface or Interface(**answer)
        return self._process

    def interface(self, control: Control) -> Interface:
        if self._interface is None:
            self.process(control)
        assert self._interface
        return self._interface

    @contextmanager
    def calling(self, control: Control) -> Iterator[None]:
        """Work that is given up takes the process with it, since calls may still be under way."""
        try:
            yield
        except BaseException:
            self.close(SECONDS_TO_ABANDON)
            raise
        self._report_output(control)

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
            replies = list(process.receive(seconds))
        except WorkerLost as error:
            return self._lose(Result(failure="crash", brief=str(error), cause=str(error)), control)
        except WorkerError as error:
            raise self.fault(None, str(error)) from error
        if not replies and time.monotonic() - process.active_at > self.settings.timeout + _GRACE_SECONDS:
            return self._lose(Result(failure="timeout"), control)
        for reply in replies:
            job = self._running.pop(reply["part"].pop("instance"))
            self._take(job, Result(**reply["part"]), control)
        return None

    def finish(self, control: Control) -> None:
        while self.is_busy:
            control.poll()
            self.advance(control, POLL_SECONDS)

    def call_each(self, calls: Mapping[Instance, Call | None], control: Control) -> dict[Instance, Result]:
        """An instance that has no call only catches up with its log."""
        results = {}

        def script(instance: Instance) -> Script:
            if call := calls[instance]:
                results[instance] = yield call

        for instance in calls:
            self.run(instance, script(instance))
        self.finish(control)
        return results

    def name_of(self, function: str) -> str:
        is_method = self.settings.name and function not in (self.settings.tools or ())
        return f"{self.settings.name}.{function}" if is_method else function

    def fault(self, function: str | None, cause: str) -> RewardError:
        """It pauses the run, as a reward's does."""
        subject = f"'{self.name_of(function)}'" if function else "The environment"
        return RewardError(f"{subject} in {Path(self.settings.file).name} failed: {cause.rstrip('.')}.")

    def close(self, seconds: float = SECONDS_TO_CLOSE) -> None:
        self._waiting.clear()
        self._running.clear()
        if self._process:
            self._process.close(seconds)

    def _report_output(self, control: Control) -> None:
        """What went past the calls' own streams, as a subprocess's output does."""
        if self._process:
            report_printed("environment", self._process.take_output(), control)

    def _send(self, control: Control) -> None:
        while job := self._next_job(control):
            self._waiting.remove(job)
            if call := job.next_call:
                self._running[job.instance.number] = job
                about = {"instance": job.instance.number, "is_tool": self.interface(control).is_tool(call.function)}
                self.process(control).send(call._asdict() | about | {"most_characters": self.most_characters})

    def _next_job(self, control: Control) -> _Job | None:
        """Those that run alone go first when nothing runs, so that the async calls which follow them overlap."""
        running = self._running.values()
        if not self._waiting or len(running) >= (self.settings.concurrency or _MOST_ASYNC_CALLS):
            return None
        if any(map(self._runs_alone, running)):
            return None
        process = self.process(control)
        for job in self._waiting:
            if job.instance.process is not process:
                job.instance.process, job.instance.done = process, 0
            if self._runs_alone(job) != bool(running):
                return job
        return None if running else self._waiting[0]

    def _runs_alone(self, job: _Job) -> bool:
        """A plain function may change what the whole process shares, as `redirect_stdout` and `chdir` do."""
        assert self._interface
        call = job.next_call
        is_async = call is not None and call.function in self._interface.asynchronous
        return job.is_suspect or not (self.settings.concurrency or is_async)

    def _lose(self, result: Result, control: Control) -> None:
        jobs, self._running = list(self._running.values()), {}
        if self._process:
            self._process.close(0)
        self._report_output(control)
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
        is_fault = result.failure == "unusable" or (
            result.failure and not self.interface(control).is_tool(call.function)
        )
        # Once a replay has taken another course, the stored turns may be ones that the code never expected.
        if is_fault and not instance.divergence:
            raise self.fault(call.function, result.cause)
        if not instance.divergence and (check := instance.checks.get(call.seed)) and not check(result):
            instance.divergence = self.name_of(call.function)
        if result.failure in ("timeout", "crash"):
            control.emit(Notice(f"{self.fault(call.function, result.cause)} The model is given an error."))
            del instance.log[instance.done : instance.done + 1]  # It has no part in a replay.
        else:
            instance.log[instance.done : instance.done + 1] = [call]
            instance.done += 1
        if not was_replaying:
            try:
                job.call, job.is_suspect = job.script.send(result), False
            except StopIteration:
                return
        self._waiting.appendleft(job)


def record_of(group: Group, rollout: Rollout) -> str:
    """Equal for episodes that leave their instances in the same state."""
    return json.dumps([group.environment.get("seed"), group.columns, rollout.episode.get("sample"), rollout.messages])


def instances_of(pool: EnvironmentPool, episodes: Episodes, control: Control) -> list[Instance]:
    """Nothing is replayed yet."""
    interface, records = pool.interface(control), [record_of(*each) for each in episodes]
    if pool.kept.keys().isdisjoint(records):
        pool.forget()
    for record, episode in zip(records, episodes, strict=True):
        if record not in pool.kept:
            stored = list(stored_calls(*episode, interface.tool_names, interface.responds))
            pool.kept[record] = Instance([call for call, _ in stored], {call.seed: check for call, check in stored})
    return [pool.kept[record] for record in records]


def divergence_of(pool: EnvironmentPool, group: Group, rollout: Rollout) -> str:
    """The function that answered otherwise in the episode's replay than in its stored turns, if any did."""
    instance = pool.kept.get(record_of(group, rollout))
    return instance.divergence if instance else ""


def own_rewards(pool: EnvironmentPool, episodes: Episodes, control: Control) -> list[float | None]:
    """What `get_reward` says of each."""
    instances = instances_of(pool, episodes, control)
    calls = [reward_call(group.environment.get("seed", 0), each.episode.get("sample", 0)) for group, each in episodes]
    with pool.calling(control):
        results = pool.call_each(dict(zip(instances, calls, strict=True)), control)
    return [results[instance].value for instance in instances]


def rewards_repeat(pool: EnvironmentPool, rescored: Episodes, name: str, control: Control) -> bool:
    """A hidden state may show in no reply. A second replay tells it from an edit, where `get_reward` has changed."""
    changed = [
        (group, rollout)
        for group, rollout in rescored
        if "reward" in rollout.episode and rollout.episode["reward"] != rollout.rewards[name]
    ]
    if not changed:
        return True
    pool.forget()
    return own_rewards(pool, changed, control) == [rollout.rewards[name] for _, rollout in changed]
