"""Keeps a worker for each of a run's trackers. One that fails, hangs or prints cannot reach the run or its screen."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from engine.core.control import Control
from engine.core.events import Notice
from engine.workers.worker import POLL_SECONDS, Worker, WorkerError, WorkerTimeout
from sessions.store.session import Session

SECONDS_TO_FINISH = 60.0
FOLDER = "trackers"


class Reporters:
    """Each reads the session's logs for itself. Once it is asked to end, it sends the rest."""

    def __init__(self, session: Session, control: Control) -> None:
        self._session, self._control = session, control
        self._workers: dict[str, Worker] = {}

    def look(self) -> None:
        """Follow `train.report_to`, and tell of any that has failed."""
        wanted: list[str] = [*(self._session.settings.train.report_to or ())]
        self._finish([name for name in self._workers if name not in wanted])
        for name in wanted:
            is_new, worker = name not in self._workers, self._workers.setdefault(name, Worker())
            with self._watching(name, worker):
                if is_new:
                    (self._session.folder / FOLDER).mkdir(exist_ok=True)
                    arguments = {"folder": self._session.folder, "name": name}
                    worker.send({"function": "sessions.tracking.reporter:report", "arguments": arguments})
                if worker.alive:
                    list(worker.receive(0))

    def close(self) -> None:
        self._finish(list(self._workers))

    def _finish(self, names: list[str]) -> None:
        deadline, ending = time.monotonic() + SECONDS_TO_FINISH, {name: self._workers.pop(name) for name in names}
        for worker in ending.values():
            worker.ask_to_end()
        for name, worker in ending.items():
            if worker.alive:
                with self._watching(name, worker):
                    worker.wait(max(POLL_SECONDS, deadline - time.monotonic()), Control())
                    worker.close()

    @contextmanager
    def _watching(self, name: str, worker: Worker) -> Iterator[None]:
        """Tells of a failure, and adds what the tracker has printed to its log."""
        try:
            yield
        except (WorkerError, OSError) as error:
            worker.close()
            is_late = isinstance(error, WorkerTimeout)
            cause = f"it had not finished after {SECONDS_TO_FINISH:g} s" if is_late else " ".join(str(error).split())
            stopped = f"Reporting to {name} has stopped: {cause.rstrip('.')}."
            self._control.emit(Notice(f"{stopped} The run goes on, and its next resume sends the rest."))
        if printed := worker.take_output():
            with suppress(OSError), (self._session.folder / FOLDER / f"{name}.log").open("a", encoding="utf-8") as log:
                log.write(printed)
