"""`train`, `open`, and the run that both give."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tomli_w

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.settings.keys import Changes
from engine.settings.loading import anchor_changes, read_document
from engine.settings.tables import dotted
from presets import find_toml
from sessions.diagnoses.explaining import explain_behaviour
from sessions.editing.earlier_runs import load_run_settings, with_sessions_as_adapters
from sessions.editing.edits import reopen
from sessions.editing.fork import fork_session
from sessions.editing.housekeeping import chosen_folder
from sessions.editing.starting import discard_unstarted_run
from sessions.results.checkpoints import evaluate_checkpoint, export_as
from sessions.results.testing import Trial, run_trial
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.rollout_rows import rollout_row
from sessions.rollouts.search import search
from sessions.store.home import find_session, remember, unused_folder
from sessions.store.revisions import Edit
from sessions.store.session import RunState, Session
from sessions.store.writer import Writer, create_session
from tiller.api.arguments import Reward, as_changes, reward_tables, rows_as_file
from tiller.api.progress import train_to_the_end
from tiller.output.printing import Printer

PathLike = str | os.PathLike[str]
Rewards = Sequence[Reward] | Reward | None


class Run:
    """A session on disk. Every call reads it afresh, so it may be training meanwhile."""

    def __init__(self, session: Session) -> None:
        self._session, self.name, self.folder = session, session.name, session.folder

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.state} at step {self.step}>"

    @property
    def state(self) -> str:
        """One of ready, training, paused, stopped, finished, failed and crashed."""
        return self._session.status().state.value

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._session.steps_done

    @property
    def settings(self) -> dict[str, Any]:
        """Those in force, nested as in TOML."""
        return self._session.settings.to_document()

    def metrics(self) -> list[Metrics]:
        """One entry for each step, with its evaluation under `eval` if it had one."""
        return list(self._session.metrics_with_evaluations())

    def evaluations(self) -> list[Metrics]:
        """The held-out figures, from step 0 on."""
        return list(self._session.evaluation_rows())

    def rollouts(
        self, step: int | None = None, *, held_out: bool = False, where: str = "", limit: int | None = None
    ) -> list[Metrics]:
        """One entry for each completion, as `tiller rollouts --json` prints it. `where` is a search, as in `adv:>1`."""
        session, query = self._session, parse_query(where)
        if step is not None and not (not held_out) <= step <= self.step:
            raise InputError(f"step: {self.name} has done {self.step} steps, and has none numbered {step}.")
        query = replace(query, steps=query.steps if step is None else (step, step), held_out=held_out or query.held_out)
        hits = search(session, query, Control(), limit)
        return [
            rollout_row(hit.group, hit.index, list(map(str, session.image_paths(hit.group))), query.held_out)
            for hit in hits
        ]

    def explain(self, search: str) -> Metrics:
        """As `tiller explain --search`: a behaviour's share by step, and what each reward paid for it."""
        return explain_behaviour(self._session, parse_query(search), Control()).to_json()

    def resume(
        self,
        changes: Mapping[str, Any] | None = None,
        *,
        rewards: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        progress: bool = True,
    ) -> "Run":
        """Go on from where it stopped, as `tiller resume --set` does. `rewards` take the place of the run's."""
        with self._changes(changes, rewards, reward_weights) as edits, Writer(self._session) as writer:
            reopen(writer, Edit(edits), Printer(sys.stderr))
        remember(self._session)
        if self.state != RunState.FINISHED:
            train_to_the_end(self._session, progress)
        return self

    def fork(
        self,
        step: int | None = None,
        changes: Mapping[str, Any] | None = None,
        *,
        rewards: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        name: str | None = None,
        folder: PathLike | None = None,
    ) -> "Run":
        """A new run from a checkpoint, by default the last. It trains when it is resumed."""
        target = chosen_folder(_path(folder), name) or unused_folder(f"{self.name}-fork")
        with self._changes(changes, rewards, reward_weights) as edits:
            return Run(fork_session(self._session, step, target, edits, Printer(sys.stderr)))

    def evaluate(
        self,
        data: PathLike | None = None,
        *,
        step: int | None = None,
        samples: int | None = None,
        temperature: float | None = None,
        limit: int | None = None,
        to: PathLike | None = None,
    ) -> Metrics:
        """As `tiller eval --json`. With no `data`, it is on the run's held-out rows."""
        trial = Trial(None if data is None else os.fspath(data), samples, temperature, limit)
        if trial == Trial() and to is None and not self._session.settings.method.needs.model:
            return evaluate_checkpoint(self._session, step, Control())
        return run_trial(self._session, step, trial, Printer(sys.stderr), _path(to))

    def export(
        self,
        to: PathLike,
        kind: Literal["adapter", "peft", "fused"] = "adapter",
        *,
        step: int | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> Metrics:
        """Write a checkpoint to a new folder, and check it by loading it back. It gives what `--json` prints."""
        return export_as(
            self._session, kind, step, Path(to).expanduser(), Printer(sys.stderr), dtype, trust_remote_code
        )

    @contextmanager
    def _changes(
        self, changes: Mapping[str, Any] | None, rewards: Rewards, weights: Sequence[float] | None
    ) -> Iterator[Changes]:
        with _scratch() as scratch:
            given = _with_rewards(as_changes(changes, scratch), rewards, weights, dotted(self.settings), scratch)
            yield anchor_changes(with_sessions_as_adapters(given), self.folder)


def train(
    settings: PathLike | Mapping[str, Any],
    rewards: Rewards = None,
    name: str | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    reward_weights: Sequence[float] | None = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    folder: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """Train a new run to its end. It is an ordinary session, which the app can attach to and `tiller resume` continue.

    `settings` is a preset's name, a TOML file, or nested dictionaries, and `changes` go on top of it.
    `rewards` take the place of any that it lists, and `dataset` that of `data.source`.
    """
    with _scratch() as scratch:
        if isinstance(settings, Mapping):
            (toml := scratch / "run.toml").write_text(tomli_w.dumps({}))
            given = as_changes(settings, scratch) | as_changes(changes, scratch)
        else:
            toml, given = find_toml(os.fspath(settings)), as_changes(changes, scratch)
        given |= {} if dataset is None else {"data.source": rows_as_file(dataset)}
        given = _with_rewards(given, rewards, reward_weights, dotted(read_document(toml)), scratch)
        try:
            loaded = load_run_settings(toml, given)
        except InputError as error:
            raise InputError(str(error).replace(f"{scratch / 'run.toml'}: ", "")) from None
        if loaded.sweep:
            raise InputError("sweep: `train` makes one run. Call it in a loop, or start the sweep with `tiller run`.")
        target = chosen_folder(_path(folder), name) or unused_folder(toml.stem)
        was_there, session = target.is_dir(), create_session(loaded, target)
    try:
        train_to_the_end(session, progress)
    except InputError:
        discard_unstarted_run(session, keep_folder=was_there)
        raise
    return Run(session)


def open(run: PathLike | None = None) -> Run:
    """By its name or its folder; with neither, the latest. It loads no MLX, and runs none of the session's code."""
    (session := find_session(None if run is None else os.fspath(run))).status()  # Refuses a format that is too new.
    return Run(session)


def _with_rewards(
    changes: Changes, rewards: Rewards, weights: Sequence[float] | None, written: dict[str, Any], scratch: Path
) -> Changes:
    """A reward that was named to measure success is no longer, if it has been replaced."""
    if rewards is None and weights is not None:
        raise InputError("reward_weights go with `rewards`. To weigh one that is there, change rewards.NAME.weight.")
    if rewards is not None:
        changes = {"rewards": []} | changes | {"rewards": reward_tables(rewards, weights, scratch)}
    names = [table.get("name") for table in changes.get("rewards") or ()]
    stale = [key for key in ("train.success", "curriculum.success") if names and written.get(key) not in (None, *names)]
    return dict.fromkeys(stale) | changes


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tiller-functions-") as name:
        yield Path(name).resolve()


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
