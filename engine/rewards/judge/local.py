"""Asks a judge that runs in MLX. It has a process of its own, so a preview in the app can ask it too."""

import math
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.core.events import Event, Progress
from engine.data.fingerprints import folder_fingerprints
from engine.rewards.judge.questions import Images, Question, Verdict, shortened
from engine.rewards.judge.verdicts import Verdicts
from engine.settings import ModelSettings
from engine.workers.worker import Worker, WorkerError, WorkerLost

READS_NO_IMAGES = (
    "the data has images, and a judge that runs in MLX reads only text. Serve a vision model at a `url`, "
    "or set `show_images` to false to judge the text alone"
)


class ModelProcess(Control):
    """It starts at the first request, and again after it has died."""

    def __init__(self, model: ModelSettings, verdicts: Verdicts) -> None:
        self.users = 0
        self._model, self._verdicts = model, verdicts
        self._worker, self._lock = Worker(), threading.Lock()
        self._control = Control()

    def request(self, question: Question | None, control: Control) -> Any:
        """With no question, it only loads the model."""
        with self._lock:
            self.poll()
            self._control = control
            if not self._worker.alive:
                self._load()
            return self._call("verdict", parts=question) if question else None

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._control.emit(event)

    def poll(self) -> None:
        if not self.users:
            raise Interrupted

    def stop(self) -> None:
        """From any thread, once it has no users."""
        with self._lock:
            self._worker.close(0)

    def _load(self) -> None:
        name = self._model.name
        is_from_hub = not Path(name).is_absolute()
        revision = self._verdicts.commit_of(name) if is_from_hub else None
        folder = self._call("load", model=self._model.model_dump() | {"revision": revision})
        if is_from_hub:
            self._verdicts.pin(name, Path(folder).name)

    def _call(self, function: str, **arguments: object) -> Any:
        request = {"function": f"engine.models.judge:{function}", "arguments": arguments}
        self._worker.take_output()
        try:
            return self._worker.call(request, math.inf, self)["result"]
        except WorkerLost as error:
            last = shortened(self._worker.take_output().strip().rpartition("\n")[2])
            raise RewardError(f"{error}. {last or 'It may have run out of memory'}") from None
        except WorkerError as error:
            raise RewardError(str(error).replace("model.name:", "`model`:")) from None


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

    def ask(self, question: Question, images: Images, control: Control) -> Verdict:
        if images:
            raise RewardError(READS_NO_IMAGES)
        return Verdict(**self._process.request(question, control))

    def close(self) -> None:
        with _GUARD:
            self._process.users -= 1
            if self._process.users:
                return
            del _PROCESSES[self._key]
        self._process.stop()
