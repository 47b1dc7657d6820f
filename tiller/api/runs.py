"""The functions of the Python API, and the run that `train` and `open` give."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Event, Progress
from engine.core.records import Metrics
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.tables import dotted
from sessions.compare.comparison import compare_named
from sessions.diagnoses.explaining import explain, explanations_as_json
from sessions.editing import pruning
from sessions.editing.earlier_runs import find_source, load_run_settings, written_in
from sessions.editing.housekeeping import chosen_folder
from sessions.editing.starting import discard_unstarted_run
from sessions.link.messages import Evaluated, StepFinished, Stop
from sessions.new.ranking import Ranking
from sessions.new.tasks import as_json, search_tasks
from sessions.report.building import build_report
from sessions.results import evaluating, exporting
from sessions.results.checking import check_settings
from sessions.results.learnability import sample_run
from sessions.rollouts.query_words import parse_query
from sessions.rollouts.search import at_step, rollout_rows
from sessions.running.continuing import follow, fork_run, prepare_resume
from sessions.running.runner import Runner
from sessions.store.home import command_on, find_session, unused_folder
from sessions.store.reward_code import as_folder
from sessions.store.scores import Step
from sessions.store.session import RunState, Session
from sessions.store.writer import create_session
from tiller.api.arguments import Reward, Tool, as_changes, environment_changes, reward_tables, rows_as_file
from tiller.output.printing import BarPrinter, CountingPrinter, Printer

PathLike = str | os.PathLike[str]
Rewards = Sequence[Reward] | Reward | None
_SHOWN = ("reward", "loss", "accuracy", "episode_return")


class Run:
    """A session on disk. Every call reads it afresh, so it may be training meanwhile."""

    def __init__(self, session: Session) -> None:
        self._session, self.name, self.folder = session, session.name, session.folder

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.state} at step {self.step}>"

    def __fspath__(self) -> str:
        return str(self.folder)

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
        self, step: Step = None, *, held_out: bool = False, where: str = "", limit: int | None = None
    ) -> list[Metrics]:
        """One entry for each completion, as `tiller rollouts --json` prints it. `where` is a search, as in `adv:>1`."""
        query = parse_query(where)
        query = at_step(self._session, replace(query, held_out=held_out or query.held_out), step)
        return list(rollout_rows(self._session, query, limit))

    def explain(self, search: str = "") -> Metrics:
        """As `tiller explain --search`: a behaviour's share by step, and what each reward paid for it."""
        return explanations_as_json(explain(self._session, search, Control()))

    def resume(
        self,
        changes: Mapping[str, Any] | None = None,
        *,
        rewards: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        progress: bool = True,
    ) -> "Run":
        """Go on from where it stopped, as `tiller resume --set` does. `rewards` take the place of the run's."""
        if (session := self._session).is_locked():
            raise InputError(f"{self.name} is in use by another process. Stop it first: {command_on(session, 'stop')}")
        with self._changes(changes, rewards, reward_weights) as edits:
            has_more = prepare_resume(session, edits, Printer())
        if has_more:
            _train_to_the_end(session, progress)
        return self

    def fork(
        self,
        step: Step = None,
        changes: Mapping[str, Any] | None = None,
        *,
        rewards: Rewards = None,
        reward_weights: Sequence[float] | None = None,
        name: str | None = None,
        folder: PathLike | None = None,
    ) -> "Run":
        """A new run from a checkpoint, by default the last. It trains when it is resumed."""
        with self._changes(changes, rewards, reward_weights) as edits:
            return Run(Session(fork_run(self._session, step, edits, Printer(), _path(folder), name).folder))

    def evaluate(
        self,
        data: PathLike | None = None,
        *,
        step: Step = None,
        samples: int | None = None,
        temperature: float | None = None,
        limit: int | None = None,
        to: PathLike | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> Metrics:
        """As `tiller eval --json`. Any argument but `step` makes it a test beside the starting model."""
        with as_folder({}) as scratch:
            source = None if data is None else os.fspath(data)
            trial = evaluating.Trial(source, samples, temperature, limit, as_changes(changes, scratch))
            return evaluating.evaluate(self._session, Printer(), step, trial, _path(to))

    def report(
        self,
        data: PathLike | None = None,
        *,
        step: Step = None,
        samples: int | None = None,
        limit: int | None = None,
        prompts: PathLike | None = None,
        to: PathLike | None = None,
        changes: Mapping[str, Any] | None = None,
    ) -> Metrics:
        """As `tiller report --json`: is the model really better? `to` gets the report as an HTML page."""
        with as_folder({}) as scratch:
            source = None if data is None else os.fspath(data)
            trial = evaluating.Trial(source, samples, limit=limit, changes=as_changes(changes, scratch))
            return build_report(self._session, Printer(), step, trial, _path(prompts), _path(to))

    def export(
        self,
        to: PathLike,
        kind: exporting.Kind = "adapter",
        *,
        step: Step = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
        steps: str | None = None,
        min_reward: float | None = None,
        public: bool = False,
    ) -> Metrics:
        """As `tiller export --json`: a checkpoint in a new folder, or stored rows or the metrics in a new file.

        `hf://USER/NAME` lists the checkpoint's files and uploads them, privately unless `public`.
        """
        request = exporting.Request(kind, step, dtype, trust_remote_code, steps, min_reward, public)
        return exporting.export(self._session, os.fspath(to), request, Printer())

    @contextmanager
    def _changes(
        self, changes: Mapping[str, Any] | None, rewards: Rewards, weights: Sequence[float] | None
    ) -> Iterator[Changes]:
        with as_folder({}) as scratch:
            yield _with_rewards(as_changes(changes, scratch), rewards, weights, dotted(self.settings), scratch)


def train(
    settings: PathLike | Mapping[str, Any],
    rewards: Rewards = None,
    name: str | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    reward_weights: Sequence[float] | None = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: Callable[[], Any] | None = None,
    folder: PathLike | None = None,
    progress: bool = True,
) -> Run:
    """Train a new run to its end. It is an ordinary session, which the app can attach to and `tiller resume` continue.

    `settings` is a preset's name, a TOML file, nested dictionaries or a run to repeat, and `changes` go on top of it.
    `rewards` take the place of any that it lists, and `dataset` that of `data.source`.
    `tools` and `environment_factory` are TRL's, and take the place of the environment's code.
    """
    with as_folder({}) as scratch:
        changes = {**(changes or {}), **environment_changes(tools, environment_factory, scratch)}
        toml, loaded = _load(settings, changes, rewards, reward_weights, dataset, scratch)
        if loaded.sweep:
            raise InputError("sweep: `train` makes one run. Call it in a loop, or start the sweep with `tiller run`.")
        target = chosen_folder(_path(folder), name) or unused_folder(toml.stem)
        source = None if isinstance(settings, Mapping) else toml
        was_there, session = target.is_dir(), create_session(loaded, target, source)
    try:
        _train_to_the_end(session, progress)
    except InputError:
        discard_unstarted_run(session, keep_folder=was_there)
        raise
    return Run(session)


def check(
    settings: PathLike | Mapping[str, Any],
    rewards: Rewards = None,
    *,
    changes: Mapping[str, Any] | None = None,
    reward_weights: Sequence[float] | None = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    tools: Sequence[Tool] | None = None,
    environment_factory: Callable[[], Any] | None = None,
    completions: Sequence[str] = (),
    sample: bool = False,
) -> Metrics:
    """As `tiller check --json`, of the run that `train` would make from the same arguments.

    With `sample`, the real model writes some groups, and `["sampled"]["verdict"]` says whether the run can learn.
    """
    with as_folder({}) as scratch:
        changes = {**(changes or {}), **environment_changes(tools, environment_factory, scratch)}
        loaded = _load(settings, changes, rewards, reward_weights, dataset, scratch)[1]
        report = check_settings(loaded, printer := Printer(), completions)
        if sample:
            # No command could name what only this process holds.
            is_named = not isinstance(settings, Mapping) and rewards is None and dataset is None
            assigned = as_changes(changes, scratch)
            is_named &= str(scratch) not in str(assigned)
            report["sampled"] = sample_run(loaded, printer, str(settings) if is_named else None, assigned)
    return report


def open(run: PathLike | None = None) -> Run:
    """By its name or its folder; with neither, the latest. It loads no MLX, and runs none of the session's code."""
    return Run(find_session(None if run is None else os.fspath(run)))


def compare(*runs: PathLike, under: PathLike | None = None) -> list[Metrics]:
    """As `tiller compare --json`: an entry for each arm, with its edits and its `difference` from the first."""
    names = [os.fspath(run) for run in runs]
    arms = compare_named(names, None if under is None else os.fspath(under), Printer())
    return [arm.to_json() for arm in arms]


def prune(*runs: PathLike, delete: bool = False) -> Metrics:
    """As `tiller prune`: what it would drop and free, or with `delete` what it did."""
    plan = pruning.plan_pruning([os.fspath(run) for run in runs])
    return (pruning.prune(plan) if delete else plan).to_json()


def tasks(
    search: str | Sequence[str] = "", *, model: PathLike | None = None, changes: Mapping[str, Any] | None = None
) -> list[Metrics]:
    """As `tiller tasks --json`: the library's tasks that have these words, or these names.

    With a `model` they are ranked by how learnable they are for it, and an interrupt returns what was measured.
    """
    if changes and model is None:
        raise InputError("changes say how a model is sampled, so they go with `model`.")
    with as_folder({}) as scratch, (printer := CountingPrinter()).bar:
        found = search_tasks(search if isinstance(search, str) else " ".join(search), printer)
        if model is None:
            return list(map(as_json, found))
        ranking = Ranking(found, os.fspath(model), as_changes(changes, scratch), printer)
        ranking.measure()
    return ranking.results()


class _ProgressBar(BarPrinter):
    """Without a bar, only notices and diagnoses are printed."""

    def __init__(self, session: Session, is_shown: bool) -> None:
        self._session, steps = session, session.settings.train.steps
        super().__init__(desc=session.name, total=steps, initial=session.steps_done, unit="step", disable=not is_shown)

    def emit(self, event: Event) -> None:
        if isinstance(event, StepFinished):
            figures = {key: event.metrics[key] for key in _SHOWN if event.metrics.get(key) is not None}
            self.bar.total = self._session.settings.train.steps
            self.bar.set_postfix(figures, refresh=False)
            self.bar.update(event.metrics["step"] - self.bar.n)
        elif isinstance(event, Progress) and event.is_loading:
            self.bar.set_postfix_str(event.activity)
        elif not (self.bar.disable and isinstance(event, Progress | Evaluated)):
            super().emit(event)


def _train_to_the_end(session: Session, shows_progress: bool) -> None:
    """A stop or pause from elsewhere ends it early. An interrupt saves the run, and is raised again."""
    runner, printer = Runner(session, attended=False), _ProgressBar(session, shows_progress)
    with printer.bar:
        runner.start()
        try:
            follow(runner, session, printer)
        finally:
            runner.send(Stop("interrupted"))
            runner.wait()
    if runner.error:
        raise runner.error
    if (status := session.status()).state is not RunState.FINISHED:
        printer.say(f"{session.name} is {status.state} at step {session.steps_done}. {status.reason}".strip())


def _load(
    settings: PathLike | Mapping[str, Any],
    changes: Mapping[str, Any] | None,
    rewards: Rewards,
    weights: Sequence[float] | None,
    dataset: Iterable[Mapping[str, Any]] | None,
    scratch: Path,
) -> tuple[Path, Settings]:
    """With the file that they were read from. Functions are written to files in `scratch`."""
    if isinstance(settings, Mapping):
        (toml := scratch / "run.toml").touch()
        given = as_changes(settings, scratch) | as_changes(changes, scratch)
    else:
        toml, given = find_source(os.fspath(settings)), as_changes(changes, scratch)
    given |= {} if dataset is None else {"data.source": rows_as_file(dataset)}
    given = _with_rewards(given, rewards, weights, written_in(toml), scratch)
    try:
        return toml, load_run_settings(toml, given)
    except InputError as error:
        raise InputError(str(error).replace(f"{scratch / 'run.toml'}: ", "")) from None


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


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
