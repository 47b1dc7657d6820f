"""Times the phases of a step by the progress that it reports."""

from collections.abc import Callable

from engine.core.control import Control, Relay
from engine.core.events import Event, Progress

PHASES = {
    "prompt": "prompt",
    "sampling": "decoding",
    "scoring": "rewards",
    "reference": "reference",
    "gradient": "gradient",
}


class Stopwatch(Relay):
    """`prompt` includes reading the rows and their images, and `gradient` the update."""

    def __init__(self, control: Control, clock: Callable[[], float]) -> None:
        super().__init__(control)
        self._clock = clock
        self._phase, self._since = "prompt", clock()
        self._seconds = dict.fromkeys(PHASES.values(), 0.0)

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress) and event.activity in PHASES:
            self._enter(PHASES[event.activity])
        elif isinstance(event, Progress) and event.activity == "environment":  # Only episodes have it.
            self._seconds.setdefault(event.activity, 0.0)
            self._enter(event.activity)
        self._control.emit(event)

    def stop(self) -> dict[str, float]:
        self._enter(self._phase)
        return {phase: round(seconds, 4) for phase, seconds in self._seconds.items()}

    def _enter(self, phase: str) -> None:
        now = self._clock()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
