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
from engine.host.secrets import without_secrets
from engine.rewards.success import success_candidates
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import anchor_changes, changed
from engine.settings.partition import Partition
from engine.settings.sizes import check_sizes
from engine.trainer import build_trainer
from sessions.editing.inputs import check_models
from sessions.editing.partitions import count_trained, with_partition
from sessions.results.pass_at_k import gain_at_k, pass_at_k
from sessions.rollouts.rollout_rows import rollout_row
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
            changes |= {"data.source": self.data, "data.eval_source": self.data}
            changes |= {"curriculum": None, "train.success": own.named_success}  # The file need not have buckets.
        asked = {key.removeprefix("method.") for key in self.changes}
        changes["first_sampling"] = {key: each for key, each in (own.first_sampling or {}).items() if key not in asked}
        check_sizes(settings := changed(own, anchor_changes(changes | self.changes, Path.cwd())), changes)
        if self.data:
            return settings.model_copy(update={"partition": Partition(is_test=True)})
        return with_partition(session, settings, self.changes)


def run_trial(
    session: Session, step: int | None, trial: Trial, control: Control, target: Path | None = None
) -> Metrics:
    """`target` gets the result with every completion, or as `.jsonl` the completions alone."""
    if target and target.exists():
        raise InputError(f"--to {target}: that already exists. Choose another name.")
    step, settings = session.checkpoints.require(step), trial.settings(session)
    check_models(session)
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
        "trained_rows": count_trained(session, step, groups),
        "reward_version": session.revision.reward_version,
        "data": settings.data.eval_source,
        **({"samples": settings.train.eval_samples} if settings.method.scores_samples else {}),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "start": start,
    }
    with_range = settings.model_copy(update={"curriculum": settings.curriculum or session.settings.curriculum})
    if rule := success_candidates(with_range).among(started + groups):
        samples = settings.train.eval_samples
        too_long = [[False] * samples] * figures["skipped_rows"]
        before, after = ([*map(rule.passes, each), *too_long] for each in (started, groups))
        result |= rule.figures(groups, figures["rows_by_bucket"])
        result |= {"pass_at_k": pass_at_k(after, samples), "gain": gain_at_k(before, after, samples)}
        result["start"] = start | rule.figures(started, start["rows_by_bucket"])
        result["start"]["pass_at_k"] = pass_at_k(before, samples)
    elif settings.method.scores_samples:
        result |= {"pass_at_k": {}, "gain": {}}
    rows = [rollout_row(group, index, [], is_held_out=True) for group in groups for index in range(len(group.rollouts))]
    if target:
        with new_file(target) as file:
            file.writelines(
                json.dumps(without_secrets(each)) + "\n"
                for each in (rows if target.suffix == ".jsonl" else [result | {"completions": rows}])
            )
    try:
        session.results.append([result])
    except OSError as error:
        control.emit(Notice(f"The result could not be kept in {session.folder}: {error.strerror}."))
    return result
