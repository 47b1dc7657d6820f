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
_JUDGES: dict[object, "LocalJudge"] = {}
_GUARD = threading.Lock()


class LocalJudge(Control):
    """Its process starts at the first request, and again after it has died. It is the control of its own calls."""

    at_once = 1

    def __init__(self, model: ModelSettings, verdicts: Verdicts) -> None:
        self._model, self._verdicts, self._key = model, verdicts, (model.model_dump_json(), verdicts.path)
        self._worker, self._lock = Worker(), threading.Lock()
        self._users, self._control = 0, Control()

    @classmethod
    def shared(cls, model: ModelSettings, verdicts: Verdicts) -> "LocalJudge":
        """Several rubrics, the trial of an edit and a preview share one copy of a model. Each closes it once."""
        new = cls(model, verdicts)
        with _GUARD:
            judge = _JUDGES.setdefault(new._key, new)
            judge._users += 1
        return judge

    @cached_property
    def identity(self) -> object:
        """A folder may move or be written over, so it is known by its files. A hub's model keeps to one commit."""
        name = self._model.name
        return [folder_fingerprints(Path(name)) if Path(name).is_absolute() else name, self._model.dtype]

    def prepare(self, control: Control) -> None:
        with self._lock:
            self._load(control)

    def ask(self, question: Question, images: Images, control: Control) -> Verdict:
        if images:
            raise RewardError(READS_NO_IMAGES)
        with self._lock:
            self._load(control)
            return Verdict(**self._call("verdict", parts=question))

    def close(self) -> None:
        with _GUARD:
            self._users -= 1
            if self._users:
                return
            del _JUDGES[self._key]
        with self._lock:
            self._worker.close(0)

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._control.emit(event)

    def poll(self) -> None:
        if not self._users:
            raise Interrupted

    def _load(self, control: Control) -> None:
        self.poll()
        if self._worker.alive:
            return
        self._control, name = control, self._model.name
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
