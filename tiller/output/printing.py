"""How steps and events read as lines of text."""

import contextlib
from typing import TextIO

from engine.core.control import Control
from engine.core.events import Event, Notice, Progress
from engine.core.records import Metrics
from sessions.formatting.wording import (
    describe_evaluation,
    duration,
    episode_figures,
    named_figures,
    number,
    own_figures,
    printable,
)
from sessions.link.messages import Diagnosed, EditAnswered, Evaluated

_SECONDS_BETWEEN_REPORTS = 30


def describe_step(metrics: Metrics, steps: int, seconds_per_step: float | None = None, evaluating: float = 0) -> str:
    """With `seconds_per_step`, it says how long is left, which includes the seconds still to be spent `evaluating`."""
    each = f" ({named_figures(metrics['rewards'])})" if "reward" in metrics and metrics.get("rewards") else ""
    cut = f"  cut {metrics['cut_fraction']:.0%}" if "cut_fraction" in metrics else ""
    to_go = steps - metrics["step"]
    left = "" if seconds_per_step is None else f"  {duration(to_go * seconds_per_step + evaluating)} left"
    reward = f"  reward {number(metrics['reward'], '.3f')}" if "reward" in metrics else ""
    kl = "" if metrics.get("kl") is None else f"  kl {number(metrics['kl'], '.4f')}"
    length = f"  length {metrics['length']:.1f}" if "length" in metrics else ""
    limited = f"  turn limit {metrics['turn_limit_fraction']:.0%}" if metrics.get("turn_limit_fraction") else ""
    tied = f"  tied {metrics['tied_fraction']:.0%}" if "tied_fraction" in metrics else ""
    return (
        f"step {metrics['step']}/{steps}{reward}{each}  loss {number(metrics['loss'], 'z.4f')}{own_figures(metrics)}"
        f"  grad {number(metrics['grad_norm'], '.3g')}{kl}{length}{episode_figures(metrics)}{cut}{limited}{tied}"
        f"  {metrics['seconds']:.2f} s{left}"
    )


class Printer(Control):
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._said: set[str] = set()
        self._reports = 0.0

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # Whoever was reading has gone; the run need not.
            print(printable(text), file=self._stream, flush=True)

    def say_once(self, text: str) -> None:
        if text and text not in self._said:
            self._said.add(text)
            self.say(text)

    def emit(self, event: Event) -> None:
        match event:
            case Notice(text) | EditAnswered(_, text):
                self.say_once(text)
            case Progress(activity, done, total) if event.is_loading:
                self.say_once(f"{activity}: {10 * done // total * 10}% of {total}" if total else activity)
            case Progress("evaluating", done, total, seconds) if seconds > _SECONDS_BETWEEN_REPORTS:
                if (reports := seconds // _SECONDS_BETWEEN_REPORTS) != self._reports:
                    self._reports = reports
                    self.say(f"evaluating: {done} of {total} rows in {duration(seconds)}")
            case Diagnosed(step, finding):
                self.say(f"! step {step}  {' '.join(finding.sentences())}")
            case Evaluated(figures):
                self._reports = 0.0
                self.say(f"step {figures['step']}  {describe_evaluation(figures)}")
