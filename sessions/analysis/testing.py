"""Evaluates a checkpoint on any data, beside the model that the run began with, and keeps the result."""

import json
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from engine.core.control import Control, HeldOutKeeper
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import Group, Metrics
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import anchor_changes, changed
from engine.settings.sizes import check_sizes
from engine.trainer import build_trainer
from sessions.analysis.pass_at_k import gain_at_k, pass_at_k
from sessions.analysis.rollout_rows import rollout_row
from sessions.store.atomic import new_file
from sessions.store.session import Session


@dataclass(frozen=True)
class Trial:
    """What is unset stays as the run has it. `data` is read as the run's own is, with its map and columns."""

    data: str | None = None
    samples: int | None = None
    temperature: float | None = None
    limit: int | None = None
    changes: Changes = field(default_factory=dict)

    def settings(self, session: Session) -> Settings:
        own = session.engine_settings(session.revision)
        if not own.method.needs.model:
            raise InputError(
                f"{own.method.name} has no data to evaluate on. Give `tiller eval` only the run and a step."
            )
        if not own.method.scores_samples and (self.samples or self.temperature is not None):
            raise InputError(f"--samples and --temperature: {own.method.name} has no rewards to score samples with.")
        chosen = {
            "train.eval_samples": self.samples,
            "train.eval_temperature": self.temperature,
            "data.eval_limit": self.limit,
        }
        changes: Changes = {key: value for key, value in chosen.items() if value is not None}
        if self.data:
            # It stands in for the training rows too, which need then not be there any more.
            unset = ("revision", "subset", "holdout", "eval_split", "split")
            changes = (
                {f"data.{key}": None for key in unset} | {"data.eval_limit": None, "data.limit": self.limit} | changes
            )
            changes |= {"data.source": self.data, "data.eval_source": self.data, "curriculum": None}
            if own.method.scores_samples and own.success != changed(own, {"curriculum": None}).success:
                changes |= {"train.success": own.success.reward}
        check_sizes(settings := changed(own, anchor_changes(changes | self.changes, Path.cwd())), changes)
        return settings


def run_trial(
    session: Session, step: int | None, trial: Trial, control: Control, target: Path | None = None
) -> Metrics:
    """`target` gets the result with every completion, or as `.jsonl` the completions alone."""
    if target and target.exists():
        raise InputError(f"--to {target}: that already exists. Choose another name.")
    step, settings = session.checkpoints.require(step), trial.settings(session)
    state, outcomes = session.checkpoints.load(step), list[tuple[Metrics, list[Group]]]()
    with closing(build_trainer(settings, control)) as trainer:
        for restored in [None, state][: 1 + bool(step)]:
            if restored:
                trainer.restore(restored)
            if (figures := trainer.evaluate(keeper := HeldOutKeeper(control))) is None:
                raise InputError(f"{session.name} has no held-out rows that fit. Give some with --data FILE.")
            outcomes.append((figures, keeper.groups))
    (start, started), (figures, groups) = outcomes[0], outcomes[-1]
    result = {
        "step": step,
        **figures,
        "reward_version": session.revision.reward_version,
        **_about(settings),
        "start": start,
    }
    if settings.method.scores_samples:
        success, samples = (
            session.settings.success if not trial.changes else settings.success,
            settings.train.eval_samples,
        )
        before, after = ([success.passes(group) for group in each] for each in (started, groups))
        result |= {"pass_at_k": pass_at_k(after, samples), "gain": gain_at_k(before, after, samples)}
        result["start"] = start | {"pass_at_k": pass_at_k(before, samples)}
    rows = [rollout_row(group, index, [], is_held_out=True) for group in groups for index in range(len(group.rollouts))]
    if target:
        with new_file(target) as file:
            file.writelines(
                json.dumps(each) + "\n"
                for each in (rows if target.suffix == ".jsonl" else [result | {"completions": rows}])
            )
    try:
        session.results.append([result])
    except OSError as error:
        control.emit(Notice(f"The result could not be kept in {session.folder}: {error.strerror}."))
    return result


def _about(settings: Settings) -> Metrics:
    sampling, train = settings.method.sampling, settings.train
    temperature = sampling.temperature if sampling and train.eval_temperature is None else train.eval_temperature
    drawn = {"samples": train.eval_samples, "temperature": temperature} if settings.method.scores_samples else {}
    return {"data": settings.data.eval_source, **drawn, "time": datetime.now(UTC).isoformat(timespec="seconds")}
