"""Asks a judge that runs in MLX. It has a process of its own, so a preview in the app can ask it too."""

import json
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.core.events import Progress
from engine.data.fingerprints import folder_fingerprints
from engine.host.secrets import without_secrets
from engine.rewards.judge.questions import Question, Verdict, shortened
from engine.rewards.judge.verdicts import Verdicts
from engine.settings import ModelSettings

_PROGRAM = "engine.policies.judge"


class ModelProcess:
    """It starts at the first request, and again after it has died."""

    def __init__(self, model: ModelSettings, verdicts: Verdicts) -> None:
        self.users = 0
        self._model, self._verdicts = model, verdicts
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def request(self, question: Question | None, control: Control) -> dict[str, Any]:
        """With no question, it only loads the model."""
        with self._lock:
            try:
                if self._child is None:
                    self._start(control)
                return self._exchange(question, control) if question else {}
            except BaseException:
                self._end()
                raise

    def stop(self) -> None:
        """From any thread, once it has no users."""
        if child := self._child:
            child.kill()
        with self._lock:
            self._end()

    def _start(self, control: Control) -> None:
        name = self._model.name
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        # A session of its own, so that Ctrl-C does not reach it. It ends when its input does.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        if not self.users:  # It was stopped before there was a child to kill.
            raise Interrupted
        is_from_hub = not Path(name).is_absolute()
        revision = self._verdicts.commit_of(name) if is_from_hub else None
        loaded = self._exchange(self._model.model_dump() | {"revision": revision}, control)
        if is_from_hub:
            self._verdicts.pin(name, Path(loaded["folder"]).name)

    def _exchange(self, request: object, control: Control) -> dict[str, Any]:
        child = self._child
        assert child
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):  # Waiting for the reply then says how it died.
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        while (line := child.stdout.readline()).endswith(b"\n"):
            reply: dict[str, Any] = json.loads(line)
            if "error" in reply:
                raise RewardError(without_secrets(reply["error"]))
            if "progress" not in reply:
                return reply
            control.emit(Progress(*reply["progress"]))
        if not self.users:
            raise Interrupted
        status = child.wait()
        self._errors.seek(0)
        last = without_secrets(self._errors.read().decode(errors="replace")).strip().rpartition("\n")[2]
        cause = "It may have run out of memory" if status < 0 else shortened(last)
        raise RewardError(f"the judge's process ended with status {status}. {cause}")

    def _end(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            with suppress(BrokenPipeError), self._errors, child:  # Closes the pipes, and waits for it.
                pass


# Several rubrics, the trial of an edit and a preview share one copy of a model.
_PROCESSES: dict[object, ModelProcess] = {}
_GUARD = threading.Lock()


class LocalJudge:
    at_once = 1

    def __init__(self, model: ModelSettings, verdicts: Verdicts) -> None:
        self._model, self._key = model, (model.model_dump_json(), verdicts.path)
        with _GUARD:
            self._process = _PROCESSES.setdefault(self._key, ModelProcess(model, verdicts))
            self._process.users += 1

    @cached_property
    def identity(self) -> object:
        """A folder may move or be written over, so it is known by its files. A hub's model keeps to one commit."""
        name = self._model.name
        return [folder_fingerprints(Path(name)) if Path(name).is_absolute() else name, self._model.dtype]

    def prepare(self, control: Control) -> None:
        self._process.request(None, control)

    def ask(self, question: Question, control: Control) -> Verdict:
        return Verdict(**self._process.request(question, control))

    def close(self) -> None:
        with _GUARD:
            self._process.users -= 1
            if self._process.users:
                return
            del _PROCESSES[self._key]
        self._process.stop()
