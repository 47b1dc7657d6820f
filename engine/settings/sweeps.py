"""The runs that a `[sweep]` table stands for."""

import math
import re
from dataclasses import dataclass
from itertools import product
from pathlib import PurePath
from typing import Any

from engine.core.errors import InputError
from engine.host.secrets import with_references
from engine.settings.keys import Changes
from engine.settings.loading import changed
from engine.settings.tables import Settings

MOST_RUNS = 1000
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Arm:
    """One run of a sweep. Its name is fit for a folder."""

    name: str
    settings: Settings


def arms_of(settings: Settings) -> list[Arm]:
    """Every combination. Seeds vary slowest, so a sweep that is half done has run every arm equally."""
    if not settings.sweep:
        return []
    varied = dict(sorted(settings.sweep.items(), key=lambda item: item[0] != "seed"))
    if (count := math.prod(map(len, varied.values()))) > MOST_RUNS:
        raise InputError(f"sweep: its values make {count} runs, and the limit is {MOST_RUNS}. Vary fewer at once.")
    arms: dict[str, Arm] = {}
    shared: Changes = {"sweep": None}
    if "method.temperature" in varied and (sampling := settings.evaluation_sampling):  # Or they would not compare.
        shared["train.eval_temperature"] = sampling.temperature
    for values in product(*varied.values()):
        # A run's name comes from its values, so a secret among them gives way to its variable's name here.
        changes = {key: with_references(value) for key, value in zip(varied, values, strict=True)}
        name = _name({key: changes[key] for key in reversed(varied) if len(varied[key]) > 1} or changes)
        if name.lower() in arms:  # A Mac's disk takes `A` and `a` for the same.
            name += f"-{len(arms) + 1}"
        try:
            arms[name.lower()] = Arm(name, changed(settings, shared | changes))
        except InputError as error:
            raise InputError("\n".join(f"sweep: {line}" for line in str(error).splitlines())) from error
    return list(arms.values())


def describe_values(changes: Changes) -> list[str]:
    """A word speaks for itself, and any other value needs its setting's name."""
    return [_described(key, changes[key]) for key in sorted(changes, key=lambda key: key == "seed")]


def _described(key: str, value: Any) -> str:
    if isinstance(value, str):
        return PurePath(value).name or value
    name = key.removeprefix("rewards.") if key.startswith("rewards.") else key.rpartition(".")[2]
    return f"{name}={'unset' if value is None else str(value).lower()}"


def _name(changes: Changes) -> str:
    name = re.sub(r"[^\w.-]+", "-", "-".join(describe_values(changes)))
    return name[:_LONGEST_NAME].strip(".-") or "run"
