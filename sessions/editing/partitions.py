"""Keeps a session's held-out prompts apart from those that it trained on, through changes of data and forks."""

import json
from pathlib import Path

from engine.core.records import Group
from engine.data.prompt_keys import LoggedKeys
from engine.settings import Settings
from engine.settings.environment import MADE_UP_TASKS
from engine.settings.keys import Changes
from engine.settings.partition import Partition
from sessions.store.session import Session

# Beside an adapter that was copied out of a session: the keys of what that session had trained on.
TRAINED_FILE = "trained.json"


def with_partition(session: Session, settings: Settings, changes: Changes | None = None) -> Settings:
    """Settings to build a trainer from. The logs are read only if the data may differ from what was last divided."""
    if not settings.method.needs.model:
        return settings
    partition = partition_after(session, changes or {})
    if not partition.is_settled:
        partition = partition.model_copy(update={"trained": sorted(trained_keys(session, session.steps_done))})
    return settings.model_copy(update={"partition": partition})


def partition_after(session: Session, changes: Changes) -> Partition:
    partition = session.migration.partition(_recorded(session), has_begun=bool(session.checkpoints.steps()))
    if not any(key.startswith("data.") or key == "method.name" for key in changes):
        return partition
    held_out = [] if "data.holdout" in changes else partition.held_out
    return partition.model_copy(update={"held_out": held_out, "is_settled": False})


def trained_keys(session: Session, step: int) -> set[str]:
    """Of all that its model had been trained on by that step, in the sessions that it started from too."""
    keys, adapter = set[str](), session.settings.model.adapter
    if adapter and (inherited := Path(adapter, TRAINED_FILE)).is_file():
        keys.update(json.loads(inherited.read_bytes()))
    for row in session.rollouts.between(None, step):
        keys.update(LoggedKeys.of_logged(row))
    return keys


def count_trained(session: Session, step: int, groups: list[Group]) -> int:
    """How many of these groups have a prompt that the model had been trained on."""
    if session.settings.data.source == MADE_UP_TASKS:  # Its rows are blank, and evaluations have seeds of their own.
        return 0
    trained = trained_keys(session, step)
    keys = [LoggedKeys.of(group.prompt, group.images, group.columns) for group in groups]
    has_one_prompt = len(keys) > 1 and len({each.prompt for each in keys}) == 1
    return sum(each.row in trained or (each.prompt in trained and not has_one_prompt) for each in keys)


def _recorded(session: Session) -> Partition | None:
    entries = [entry for entry in reversed(session.entries) if entry["event"] == "inputs"]
    if entry := next((entry for entry in entries if "partition" in entry), None):
        # A later entry is of changes that were accepted.
        return Partition(**entry["partition"] | ({} if entry is entries[0] else {"is_settled": False}))
    return None
