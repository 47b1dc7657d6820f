"""Evaluates a checkpoint, alone or beside the model that the run began with. The run may be training meanwhile."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from engine.core.control import Control, HeldOutKeeper
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.records import Group, Metrics
from engine.data.own_columns import unset_for_own_columns
from engine.host.secrets import without_secrets
from engine.rewards.success import success_candidates
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.loading import anchor_changes, changed
from engine.settings.partition import Partition
from engine.settings.sizes import check_sizes
from engine.trainer import Fingerprinted, Trainer, build_trainer
from sessions.compare.figures import Measurement, ks_for, pass_at
from sessions.editing.earlier_runs import describe_start
from sessions.editing.inputs import changed_inputs, check_models
from sessions.editing.partitions import count_trained, with_partition
from sessions.rollouts.search import rollout_row
from sessions.store.atomic import new_file
from sessions.store.scores import Step, chosen_step
from sessions.store.session import Session


@dataclass(frozen=True)
class Trial:
    """What is unset stays as the run has it. `data` is read with the run's map and columns, where it has them."""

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
        if not own.scores_held_out and (self.samples or self.temperature is not None):
            raise InputError(f"--samples and --temperature: {own.method.name} has no rewards to score samples with.")
        chosen = {
            "train.eval_samples": self.samples,
            "train.eval_temperature": self.temperature,
            "data.eval_limit": self.limit,
            "train.general_check": False,  # No option of a trial would change its result.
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
            settings = changed(settings, unset_for_own_columns(settings.data, settings.method, set(self.changes)))
            return settings.model_copy(update={"partition": Partition(is_test=True)})
        return with_partition(session, settings, self.changes)

    def overrides(self, session: Session, settings: Settings) -> Changes:
        """How the `settings` that it gave differ from the run's own evaluation, but for the file."""
        own, asked = session.settings.data, {"samples": self.samples, "temperature": self.temperature}
        given = {f"train.eval_{key}": value for key, value in asked.items()} | {"data.eval_limit": self.limit}
        unread = [f"data.columns.{role}" for role in own.columns.named if role not in settings.data.columns.named]
        unread += ["data.map"] if own.map and not settings.data.map else []
        return {key: value for key, value in given.items() if value is not None} | dict.fromkeys(unread) | self.changes


@contextmanager
def restored(session: Session, step: int, control: Control) -> Iterator[Trainer]:
    """Under the session's latest rewards and settings, so that any two steps can be compared."""
    check_models(session)
    with closing(build_trainer(with_partition(session, session.engine_settings(session.revision)), control)) as trainer:
        if isinstance(trainer, Fingerprinted) and (changes := changed_inputs(session, trainer.fingerprints)):
            control.emit(Notice(changes))
        trainer.restore(session.checkpoints.load(step))
        yield trainer


def evaluate(
    session: Session, control: Control, step: Step = None, trial: Trial | None = None, target: Path | None = None
) -> Metrics:
    """Repeats the run's own evaluation. With a `trial` or a `target` it is a test beside the start, which is kept.

    `target` gets the result with both models' completions, or as `.jsonl` the completions alone.
    """
    step = chosen_step(session, step)
    if (trial := trial or Trial()) != Trial() or target:
        return _run_trial(session, step, trial, control, target)
    step, revision = session.checkpoints.require(step), session.revision
    with restored(session, step, control) as trainer:
        figures = trainer.evaluate(control)
    if figures is None:
        raise InputError(
            f"{session.name} has no held-out rows to evaluate on. Set data.holdout or data.eval_split in a new run."
        )
    return {"step": step, **figures, "reward_version": revision.reward_version}


def _run_trial(session: Session, step: int | None, trial: Trial, control: Control, target: Path | None) -> Metrics:
    if target and target.exists():
        raise InputError(f"--to {target}: that already exists. Choose another name.")
    step, settings = session.checkpoints.require(step), trial.settings(session)
    check_models(session)
    state, outcomes = session.checkpoints.load(step), list[tuple[Metrics, list[Group]]]()
    with closing(build_trainer(settings, control)) as trainer:
        for weights in [None, state] if step else [None]:
            if weights:
                trainer.restore(weights)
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
        **({"samples": settings.train.eval_samples} if settings.scores_held_out else {}),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "overrides": without_secrets(trial.overrides(session, settings)),
        "baseline": describe_start(session),
        "start": start,
    }
    with_range = settings.model_copy(update={"curriculum": settings.curriculum or session.settings.curriculum})
    if rule := success_candidates(with_range).among(started + groups):
        stages = [Measurement(each, figures["skipped_rows"]) for each in (started, groups)]
        by_k = {str(k): pass_at(k, rule, stages) for k in ks_for(settings.train.eval_samples)}
        result |= rule.figures(groups, figures["rows_by_bucket"])
        result["pass_at_k"] = {k: each.level(-1) for k, each in by_k.items()}
        result["gain"] = {k: each.change() for k, each in by_k.items()}
        result["start"] = start | rule.figures(started, start["rows_by_bucket"])
        result["start"]["pass_at_k"] = {k: each.level(0) for k, each in by_k.items()}
    elif settings.scores_held_out:
        result |= {"pass_at_k": {}, "gain": {}}
    if target:
        _write_completions(target, result, started, groups)
    try:
        session.results.append([result])
    except OSError as error:
        control.emit(Notice(f"The result could not be kept in {session.folder}: {error.strerror}."))
    return result


def _write_completions(target: Path, result: Metrics, started: list[Group], groups: list[Group]) -> None:
    """In `.jsonl`, each has as `start` the starting model's, which drew the same random numbers."""
    before, after = (
        [rollout_row(group, index, [], is_held_out=True) for group in each for index in range(len(group.rollouts))]
        for each in (started, groups)
    )
    if target.suffix == ".jsonl":
        lines: list[Metrics] = [now | {"start": then} for then, now in zip(before, after, strict=True)]
    else:
        lines = [result | {"completions": after, "start": result["start"] | {"completions": before}}]
    with new_file(target) as file:
        file.writelines(json.dumps(without_secrets(each)) + "\n" for each in lines)
