"""A run in one line: what `tiller list` prints and the home screen shows."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from engine.core.errors import InputError
from engine.core.records import Metrics
from sessions.analysis.diagnoses import overall_pass_at_1
from sessions.store.session import RunState, Session, Status

# A run's training curve is the first of these that it has.
TRAINING_FIGURES = ("reward", "episode_return", "exact_expected_reward", "loss")
_MOST_POINTS, _STEPS_AVERAGED = 40, 5

Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Best:
    figure: str
    value: float
    step: int
    # Whether more is better (1) or worse (-1).
    sign: int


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
    best: Best | None = None
    held_out: Curve = field(default_factory=list)
    training_figure: str = ""
    training: Curve = field(default_factory=list)
    modified: float = 0.0
    size: int = 0


def stamp_of(session: Session) -> object:
    """It changes whenever the summary may have."""
    files = (session.journal.path, session.metrics.path, session.evaluations.path, session.note_path)
    return _modified(*files), session.note_path.exists(), _modified(session.checkpoints.folder), session.is_locked()


def summarise(session: Session) -> Summary:
    modified, size = _modified(session.journal.path, session.metrics.path), size_of(session.folder)
    try:
        settings, (figure, sign, held_out), training = session.settings, _held_out(session), _training(session)
        step, value = max(held_out, key=lambda point: sign * point[1], default=(0, 0.0))
        return Summary(
            session,
            status=session.status(),
            is_live=session.is_locked(),
            step=session.steps_done,
            steps=settings.train.steps,
            method=settings.method.name,
            model=settings.model.name,
            note=session.note,
            best=Best(figure, value, step, sign) if held_out else None,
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


def _held_out(session: Session) -> tuple[str, int, Curve]:
    """pass@1 where a reward was named to measure success, since the total may be of a reward that was exploited."""
    settings, rows = session.settings, list(session.evaluation_rows())
    figure, sign = settings.method.best_metric
    if settings.method.scores_samples and settings.named_success:
        figure, sign = "pass@1", 1
        values = [overall_pass_at_1(row) if row.get("success") == settings.named_success else None for row in rows]
    else:
        values = [row.get(figure) if _is_like(row, rows[-1]) else None for row in rows]
    return figure, sign, [(row["step"], value) for row, value in zip(rows, values, strict=True) if value is not None]


def _is_like(row: Metrics, last: Metrics) -> bool:
    return (row.keys(), row.get("reward_version")) == (last.keys(), last.get("reward_version"))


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
