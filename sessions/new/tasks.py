"""Finds the library's tasks, and says how to train on one."""

from collections.abc import Callable
from dataclasses import asdict

from engine.core.commands import assignment, command
from engine.core.control import Control
from engine.core.errors import InputError, nearest
from engine.core.records import Metrics
from engine.library.catalogue import TaskInfo, find_tasks, list_tasks, offers
from engine.settings.keys import Changes
from engine.settings.library import PREFIX

_MOST_SHOTS, _CHARACTERS_FOR_SHOTS = 3, 2000


def matching(tasks: list[TaskInfo], search: str, translate: Callable[[str], str] = str) -> list[TaskInfo]:
    """Those with every word in their name, category or description. The more in the name, the earlier."""
    words = search.lower().replace(PREFIX, "").replace("-", "_").split()

    def has_all(task: TaskInfo) -> bool:
        about = task.category, task.description
        text = " ".join([task.name, *about, *map(translate, about)]).lower().replace("-", "_")
        return all(word in text for word in words)

    def place(task: TaskInfo) -> tuple[bool, int, str, str]:
        return task.name != "_".join(words), -sum(word in task.name for word in words), task.category, task.name

    return sorted(filter(has_all, tasks), key=place)


def search_tasks(search: str, control: Control) -> list[TaskInfo]:
    """Words that are all names stand for just those tasks."""
    names = list(dict.fromkeys(word.removeprefix(PREFIX) for word in search.replace(",", " ").split()))
    if names and all(name in offers() for name in names):
        return find_tasks(names, control)
    if found := matching(list_tasks(control), search):
        return found
    unknown = next((name for name in names if name not in offers()), search)
    raise InputError(f"No task matches '{search}'. The nearest name is '{nearest(unknown, offers())}'.")


def as_json(task: TaskInfo) -> Metrics:
    levels = [{"level": level, "options": options} for level, options in task.levels.items()]
    return asdict(task) | {"source": PREFIX + task.name, "levels": levels}


def shots_for(task: TaskInfo) -> int:
    """Worked examples show a small model the form of an answer. Every row pays for them, so long ones are fewer."""
    return max(1, min(_MOST_SHOTS, _CHARACTERS_FOR_SHOTS // len(task.question + task.answer)))


def training_command(name: str, model: str = "", changes: Changes | None = None, sft_first: bool = False) -> str:
    """Without a model, `tiller new` asks for one."""
    words = [*(["--model", model] if model else []), *(["--sft-first"] if sft_first else [])]
    words += [word for each in (changes or {}).items() for word in ("--set", assignment(*each))]
    files = [f"{name}-sft.toml", f"{name}.toml"] if sft_first else [f"{name}.toml"]
    return f"{command('tiller', 'new', PREFIX + name, *words, '--to', files[-1])} && {command('tiller', 'run', *files)}"
