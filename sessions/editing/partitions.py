"""Keeps a session's held-out prompts apart from those that it trained on, through changes of data and forks."""

import json
from pathlib import Path

from engine.core.records import Group
from engine.data.prompt_keys import LoggedKeys
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.partition import Partition
from sessions.store.logs import Row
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
    partition = _recorded(session)
    if not any(key.startswith("data.") or key == "method.name" for key in changes):
        return partition
    held_out = [] if "data.holdout" in changes else partition.held_out
    return partition.model_copy(update={"held_out": held_out, "is_settled": False})


def trained_keys(session: Session, step: int) -> set[str]:
    """Of all that its model had been trained on by that step, in the sessions that it started from too."""
    keys, adapter = set[str](), session.settings.model.adapter
    if adapter and (inherited := Path(adapter, TRAINED_FILE)).is_file():
        keys.update(json.loads(inherited.read_bytes()))
    for row in session.rollouts.rows():
        if row["step"] > step:
            break
        keys.update(_keys_of(row))
    return keys


def count_trained(session: Session, step: int, groups: list[Group]) -> int:
    """How many of these groups have a prompt that the model had been trained on."""
    trained, keys = trained_keys(session, step), [LoggedKeys.of_group(group) for group in groups]
    has_one_prompt = len(keys) > 1 and len({each.prompt for each in keys}) == 1
    return sum(each.row in trained or (each.prompt in trained and not has_one_prompt) for each in keys)


def _recorded(session: Session) -> Partition:
    entries = [entry for entry in reversed(session.entries) if entry["event"] == "inputs"]
    if entry := next((entry for entry in entries if "partition" in entry), None):
        # A later entry is of changes that were accepted.
        return Partition(**entry["partition"] | ({} if entry is entries[0] else {"is_settled": False}))
    if not session.checkpoints.steps():
        return Partition()
    # It began before partitions were recorded.
    digests = [each for entry in entries if (each := entry["digests"].get("data.source"))]
    evaluated = {_keys_of(row).prompt for row in session.held_out.rows()}
    return Partition(held_out=sorted(evaluated), by_position=list(digests[0].values()) if digests else [])


def _keys_of(row: Row) -> LoggedKeys:
    return LoggedKeys.of(row["prompt"], row.get("images", []), row["columns"])
