"""TensorBoard, Weights & Biases and Trackio, each through its own library. None is imported until it is used."""

import html
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

_PROJECT, _SAMPLES = "tiller", "samples"


class RunInfo(NamedTuple):
    name: str
    id: str
    folder: Path
    settings: dict[str, Any]
    # The first that has not been sent before.
    next_step: int


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]


class TensorBoard:
    def __init__(self, run: RunInfo) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(run.folder / "tensorboard"))
        self.flush, self.close = self._writer.flush, self._writer.close

    def log(self, step: int, scalars: dict[str, float], sample: Table | None) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.plugins.text.summary_v2 import text_pb

        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        if sample:  # It shows a grid of texts as a table, and reads each as Markdown.
            cells = [[f"<pre>{html.escape(str(cell))}</pre>" for cell in row] for row in [sample.columns, *sample.rows]]
            values += text_pb(_SAMPLES, cells).value
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))


class WeightsAndBiases:
    """It drops what is logged at a step that it has closed, so each curve has the true step as an axis of its own."""

    def __init__(self, run: RunInfo) -> None:
        import wandb

        self._table = wandb.Table
        project, folder = os.environ.get("WANDB_PROJECT", _PROJECT), os.environ.get("WANDB_DIR", run.folder)
        self._run = wandb.init(
            project=project, name=run.name, id=run.id, resume="allow", dir=folder, config=run.settings
        )
        for part in ("train", "eval"):
            self._run.define_metric(f"{part}/*", step_metric=f"{part}/step")
        self._open_step, self._logged = max(run.next_step, self._run.step), set[str]()
        self.close = self._run.finish

    def log(self, step: int, scalars: dict[str, float], sample: Table | None) -> None:
        table = {_SAMPLES: self._table(columns=[*sample.columns], data=sample.rows)} if sample else {}
        part = next(iter(scalars)).partition("/")[0]
        if step > self._open_step or part in self._logged:
            self._open_step, self._logged = max(step, self._open_step + 1), set()
        self._logged.add(part)
        self._run.log(scalars | table | {f"{part}/step": step}, step=self._open_step)

    def flush(self) -> None:
        """It sends in the background."""


class Trackio:
    def __init__(self, run: RunInfo) -> None:
        import trackio

        self._trackio, self.close = trackio, trackio.finish
        # It knows a run by its name, which a later session may have too.
        name = f"{run.name}-{run.id[:6]}"
        trackio.init(
            os.environ.get("TRACKIO_PROJECT", _PROJECT), name, config=run.settings, resume="allow", embed=False
        )

    def log(self, step: int, scalars: dict[str, float], sample: Table | None) -> None:
        table = {_SAMPLES: self._trackio.Table(columns=sample.columns, data=sample.rows)} if sample else {}
        self._trackio.log(scalars | table, step=step)

    def flush(self) -> None:
        """It writes in the background."""


Tracker = TensorBoard | WeightsAndBiases | Trackio
TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "trackio": Trackio}
