"""Sources that are tasks of the library, and the reward that they bring."""

from typing import Any

PREFIX = "reasoning-gym:"
TASK_REWARD = "task"
# The settings of `[data]` that only a task reads.
TASK_KEYS = ("options", "levels", "problems", "shots")


def task_name(source: str) -> str | None:
    return source.removeprefix(PREFIX) if source.startswith(PREFIX) else None


def names_a_task(source: Any) -> bool:
    """Of `data.source` as it was written, before it is checked."""
    if isinstance(source, list):
        return any(map(names_a_task, source))
    source = source.get("source") if isinstance(source, dict) else getattr(source, "source", source)
    return isinstance(source, str) and source.startswith(PREFIX)


def trains_on_a_task(document: dict[str, Any]) -> bool:
    data = document.get("data")
    return isinstance(data, dict) and names_a_task(data.get("source"))


def with_task_reward(document: dict[str, Any]) -> dict[str, Any]:
    rewards = document.get("rewards", [])
    if not (trains_on_a_task(document) and isinstance(rewards, list)):
        return document
    tables = [each for each in rewards if isinstance(each, dict)]
    # A user's own function of that name takes its place.
    if any(TASK_REWARD in (each.get("name"), None if each.get("file") else each.get("function")) for each in tables):
        return document
    return document | {"rewards": [{"name": TASK_REWARD}, *rewards]}
