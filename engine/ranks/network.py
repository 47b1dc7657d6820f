"""The ranks that `mlx.launch` started, over `mx.distributed`.

Every exchange begins with a header from each rank. One that has given up its step says so there, so that no other waits
for it in vain. A thread of its own does the waiting, and the caller can be paused or stopped meanwhile.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import mlx.core as mx
import numpy as np

from engine.core.errors import TillerError
from engine.core.ranks import Ranks
from engine.host.device import release_thread

_POLL_SECONDS = 0.05
_SECONDS_TO_PART = 5.0


class RankLost(TillerError):
    pass


class GivenUp(TillerError):
    """Another rank has left the step in hand."""


def _received(array: mx.array) -> np.ndarray:
    """Only `eval` raises when a rank is lost. Converting alone would give whatever was in the buffer."""
    mx.eval(array)
    return np.array(array)


class Network(Ranks):
    def __init__(self) -> None:
        self.poll: Callable[[], None] = lambda: None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()
        self._group = self._wait(self._submit(lambda: mx.distributed.init(strict=True)))
        self.rank, self.size = self._group.rank(), self._group.size()

    def exchange(self, value: Any) -> list[Any]:
        return list(self._wait(self._submit(lambda: self._exchange({"value": value}))))

    def sum_arrays(self, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
        names = sorted(arrays)
        flat = np.concatenate([np.ravel(np.asarray(arrays[name], np.float32)) for name in names])
        parts = np.split(self._sum(flat), np.cumsum([arrays[name].size for name in names])[:-1])
        return {name: mx.array(part.reshape(arrays[name].shape)) for name, part in zip(names, parts, strict=True)}

    def first_ranks_arrays(self, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
        """Bit for bit. The others give none."""
        layouts = [[name, array.nbytes, str(array.dtype), array.shape] for name, array in arrays.items()]
        given = {}
        for name, size, dtype, shape in self.exchange(layouts)[0]:
            own = np.zeros(size, np.uint8) if self.rank else np.frombuffer(np.asarray(arrays[name]).tobytes(), np.uint8)
            given[name] = mx.array(self._sum(own)).view(getattr(mx, dtype.rpartition(".")[2])).reshape(shape)
        return given

    def give_up(self, cause: str) -> None:
        """It does not wait: the others hear of it at their next exchange."""
        self._submit(lambda: self._exchange({"gave_up": cause}))

    def is_stuck(self) -> bool:
        """Whether an exchange still waits, after a while, for a rank that neither answers nor has gone."""
        return bool(wait([self._submit(lambda: None)], _SECONDS_TO_PART).not_done)

    def close(self, last_words: Any = None) -> None:
        if last_words:
            self._submit(lambda: self._exchange({"value": last_words}))
        self._jobs.put(None)
        self._thread.join(_SECONDS_TO_PART)

    def _sum(self, own: np.ndarray) -> np.ndarray:
        def summing() -> np.ndarray:
            self._exchange({"value": None})
            return _received(mx.distributed.all_sum(mx.array(own), group=self._group))

        summed: np.ndarray = self._wait(self._submit(summing))
        return summed

    def _exchange(self, message: dict[str, Any]) -> list[Any]:
        own = np.frombuffer(json.dumps(message).encode(), np.uint8)
        sizes = self._from_all(np.array([len(own)], np.int32))[:, 0]
        padded = self._from_all(np.pad(own, (0, sizes.max() - len(own))))
        messages = [json.loads(row[:size].tobytes()) for row, size in zip(padded, sizes, strict=True)]
        if causes := [f"Rank {rank}: {each['gave_up']}" for rank, each in enumerate(messages) if "gave_up" in each]:
            raise GivenUp(" ".join(causes))
        return [each["value"] for each in messages]

    def _from_all(self, own: np.ndarray) -> np.ndarray:
        return _received(mx.distributed.all_gather(mx.array(own[None]), group=self._group))

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        return future

    def _wait(self, future: Future[Any]) -> Any:
        while wait([future], _POLL_SECONDS).not_done:
            self.poll()
        return future.result()

    def _work(self) -> None:
        lost = None
        while waiting := self._jobs.get():
            job, future = waiting
            try:
                if lost is None:
                    future.set_result(job())
            except RuntimeError as error:
                lost = f"A rank was lost ({error}). Resume on any number of ranks, or on one machine."
            except Exception as error:
                future.set_exception(error)
            if lost:
                future.set_exception(RankLost(lost))
        with contextlib.suppress(RuntimeError):
            release_thread()
