"""A report as one HTML file. It is sent to other people, so it holds no path or secret and loads nothing."""

import base64
import json
import mimetypes
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

import tomli_w

from engine.core.commands import command
from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.host.home import home
from engine.host.secrets import without_secrets
from sessions.compare.comparison import equal_stretches
from sessions.formatting.wording import printable
from sessions.report.measuring import CACHE
from sessions.report.sections import KINDS, sections_of, title_of
from sessions.store.atomic import new_file
from sessions.store.scores import held_out_scores
from sessions.store.session import Session

_TEMPLATE = Path(__file__).with_name("page.html")
_TRAINING_CURVES = {"reward": "training reward", "loss": "training loss", "kl": "KL", "length": "tokens in a reply"}
_MOST_POINTS = 100
# Settings whose text may begin with a slash and be no path.
_FREE_TEXT = ("pattern", "system", "instruction", "stop", "rubric", "labels")


def new_page(target: Path) -> AbstractContextManager[TextIO]:
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{target}: the name of a page must end in .html.")
    if target.exists():
        raise InputError(f"{target} already exists. Choose another name.")
    return new_file(target)


def as_page(report: Metrics, session: Session) -> str:
    import jinja2

    def image(name: str) -> str | None:
        for file in (folder / Path(name).name for folder in (session.folder / CACHE, session.images_folder)):
            if file.is_file():
                return f"data:{mimetypes.guess_type(file)[0]};base64,{base64.b64encode(file.read_bytes()).decode()}"
        return None

    report = _without_folders(report, session)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=printable, trim_blocks=True, lstrip_blocks=True
    )
    settings = _without_folders(without_secrets(with_names_for_paths(session.settings.to_document())), session)
    return environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        report=report,
        title=title_of(report),
        sections=sections_of(report),
        kinds=KINDS,
        image=image,
        curves=_curves(session),
        edits=sorted({each.first_step for each in session.revisions if 1 < each.first_step <= session.steps_done}),
        settings=tomli_w.dumps(settings),
        repeat=command("tiller", "run", session.name),
    )


def _curves(session: Session) -> list[Metrics]:
    scores, metrics = held_out_scores(session), list(session.metrics.rows())
    series = {f"held-out {scores.figure}": [(point.step, point.value) for point in scores.points]}
    series["general accuracy"] = _points(session.evaluation_rows(), "general_accuracy")
    unread = "loss" if session.settings.method.scores_samples else "length"  # It would be flat, or that of the data.
    series |= {title: _points(metrics, key) for key, title in _TRAINING_CURVES.items() if key != unread}
    return [_curve(title, points, session.steps_done) for title, points in series.items() if points[1:]]


def _points(rows: Iterable[Metrics], key: str) -> list[tuple[int, float]]:
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def _curve(title: str, points: list[tuple[int, float]], last_step: int) -> Metrics:
    """Its points are in percent of the plot, from the top left. Those of a long run are means of several steps."""
    means = [tuple(map(fmean, zip(*points[each], strict=True))) for each in equal_stretches(len(points), _MOST_POINTS)]
    low, high = min(0.0, *(value for _, value in means)), max(0.0, *(value for _, value in means))
    placed = [(100 * step / last_step, 100 * (high - value) / (high - low or 1)) for step, value in means]
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
    return {"title": title, "low": low, "high": high, "last_step": last_step, "line": line}


def with_names_for_paths(value: Any, key: str = "") -> Any:
    """A judge's address is left out too, since it may be a private one."""
    if isinstance(value, dict):
        return {name: with_names_for_paths(each, name.rpartition(".")[2]) for name, each in value.items()}
    if isinstance(value, list):
        return [with_names_for_paths(each, key) for each in value]
    if key == "url":
        return "…"
    is_path = isinstance(value, str) and key not in _FREE_TEXT and (key == "file" or value.startswith(("/", "~/")))
    return Path(value).name if is_path else value


def _without_folders(value: Metrics, session: Session) -> Metrics:
    """A tool's error, or a row, may name a file of this machine."""
    text = json.dumps(value)
    for folder in (session.folder, home(), Path.cwd(), Path.home()):
        if folder.parts[1:]:
            text = text.replace(json.dumps(f"{folder}{os.sep}")[1:-1], f"…{os.sep}")
    return dict(json.loads(text))
