"""A run in one line: what `tiller list` prints and the home screen shows."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from engine.core.errors import InputError
from sessions.formatting.wording import number
from sessions.store.scores import Score, Scores, held_out_scores
from sessions.store.session import RunState, Session, Status
from sessions.store.sweep import listed_note

# A run's training curve is the first of these that it has.
TRAINING_FIGURES = ("reward", "episode_return", "exact_expected_reward", "loss")
_MOST_POINTS, _STEPS_AVERAGED = 40, 5

Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Summary:
    """One that cannot be read has only its `error`. Both curves are of the latest rewards alone."""

    session: Session
    error: str = ""
    status: Status = field(default_factory=lambda: Status(RunState.FAILED))
    is_live: bool = False
    step: int = 0
    steps: int = 0
    method: str = ""
    model: str = ""
    note: str = ""
    held_out: Scores = field(default_factory=lambda: Scores("", 1, []))
    best: Score | None = None
    training_figure: str = ""
    training: Curve = field(default_factory=list)
    modified: float = 0.0
    size: int = 0

    @property
    def last(self) -> Score | None:
        return self.held_out.points[-1] if self.held_out.points else None

    def best_and_last(self, spec: str) -> str:
        """The best alone would hide a collapse."""
        return " → ".join(dict.fromkeys(number(each.value, spec) for each in (self.best, self.last) if each))

    @property
    def last_interval(self) -> str:
        return "[{:.2f}, {:.2f}]".format(*self.last.interval) if self.last and self.last.interval else ""


def stamp_of(session: Session) -> object:
    """It changes whenever the summary may have."""
    files = (session.journal.path, session.metrics.path, session.evaluations.path)
    return _modified(*files), listed_note(session), _modified(session.checkpoints.folder), session.is_locked()


def summarise(session: Session) -> Summary:
    modified, size = _modified(session.journal.path, session.metrics.path), size_of(session.folder)
    try:
        settings, held_out, training = session.settings, held_out_scores(session), _training(session)
        return Summary(
            session,
            status=session.status(),
            is_live=session.is_locked(),
            step=session.steps_done,
            steps=settings.train.steps,
            method=settings.method.name,
            model=settings.model.name,
            note=listed_note(session),
            best=held_out.best(session.checkpoints.steps()),
            held_out=held_out,
            training_figure=training[0],
            training=training[1],
            modified=modified,
            size=size,
        )
    except (InputError, OSError) as error:
        return Summary(session, str(error), modified=modified, size=size)


def size_of(folder: Path) -> int:
    """A live run may prune a checkpoint meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def _modified(*paths: Path) -> float:
    times = [0.0]
    for path in paths:
        with contextlib.suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


def _training(session: Session) -> tuple[str, Curve]:
    """From a few places in the log, so that a long run takes no longer than a short one."""
    last = session.metrics.last()
    figure = next((figure for figure in TRAINING_FIGURES if last and figure in last), "")
    if not (last and figure):
        return "", []
    version = last.get("reward_version") if figure == "reward" else None
    first = max(1, next((each.first_step for each in session.revisions if each.reward_version == version), 1))
    curve = Curve()
    for rows in session.metrics.samples(first, _MOST_POINTS, _STEPS_AVERAGED):
        if values := [row[figure] for row in rows if row.get(figure) is not None]:
            curve.append((rows[-1]["step"], fmean(values)))
    return figure, curve
