"""The versions of a run's rewards: what each was, how two differ, and the edit that brings one back."""

import ast
import difflib
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from engine.core.commands import command
from engine.core.errors import InputError
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.rewards import BUILT_IN_OPTIONS
from sessions.store.revisions import Edit
from sessions.store.reward_code import Code, read_folder
from sessions.store.session import Session


@dataclass(frozen=True)
class Version:
    number: int
    first_step: int
    settings: Settings
    code: Code

    @property
    def weights(self) -> str:
        return ", ".join(f"{name} × {weight:g}" for name, weight in self.settings.reward_weights)

    def restoring(self) -> Edit:
        changes: Changes = {"rewards": self.settings.to_document()["rewards"]}
        if environment := self.settings.environment:  # What names its code goes back with the code.
            changes |= {f"environment.{key}": getattr(environment, key) for key in ("file", "name", "tools", "include")}
        changes |= {
            f"method.{name}_weight": weight for name, weight in self.settings.method.reward_model_weights.items()
        }
        return Edit(changes, self.code)

    def as_files(self) -> Code:
        return {"[[rewards]]": "\n".join(map(tomli_w.dumps, self.settings.to_document()["rewards"])), **self.code}


def versions_of(session: Session) -> list[Version]:
    firsts = {revision.reward_version: revision for revision in reversed(session.revisions)}
    return [
        Version(number, max(1, first.first_step), first.settings, read_folder(session.reward_folder(number)))
        for number, first in sorted(firsts.items())
    ]


def find_version(session: Session, number: int) -> Version:
    versions = versions_of(session)
    if wanted := next((version for version in versions if version.number == number), None):
        return wanted
    raise InputError(f"{session.name} has no rewards v{number}. It has v1 to v{versions[-1].number}.")


def edit_to_version(session: Session, number: int | None) -> Edit:
    return Edit() if number is None else find_version(session, number).restoring()


def difference(old: Version, new: Version) -> list[str]:
    """As the lines of a unified diff."""
    before, after = old.as_files(), new.as_files()
    return [
        line
        for name in before | after
        for line in difflib.unified_diff(
            before.get(name, "").splitlines(),
            after.get(name, "").splitlines(),
            f"v{old.number} {name}",
            f"v{new.number} {name}",
            lineterm="",
        )
    ]


def redefining(session: Session, file: Path) -> Changes:
    """Points each of the run's rewards that `file` defines at it. The others stay as they are.

    The environment moves too, if `file` defines its class and all of its tools.
    """
    names = _defined_in(file)
    changes: Changes = {}
    environment = session.settings.environment
    if environment and names.issuperset(filter(None, [environment.name, *(environment.tools or ())])):
        include = [pattern for pattern in environment.include or [] if any(file.parent.glob(pattern))]
        changes |= {"environment.file": str(file.resolve()), "environment.include": include or None}
    for reward in session.settings.rewards:
        if reward == session.settings.environment_reward:
            continue
        if called := next((name for name in (reward.callee, reward.name) if name in names), None):
            options = () if reward.file else BUILT_IN_OPTIONS[reward.callee]
            include = [pattern for pattern in reward.include or [] if any(file.parent.glob(pattern))]
            own = {"file": str(file.resolve()), "function": called, "include": include or None} | dict.fromkeys(options)
            changes |= {f"rewards.{reward.name}.{key}": value for key, value in own.items()}
    if not changes:
        wanted = ", ".join(reward.callee for reward in session.settings.rewards) or "it has none"
        raise InputError(
            f"{file} defines none of {session.name}'s reward functions ({wanted}). "
            f"To add another, use {command('--set', f'rewards.NAME.file={file}')}."
        )
    return changes


def _defined_in(file: Path) -> set[str]:
    """Without running it."""
    try:
        nodes = ast.parse(file.read_bytes()).body
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file}: this is not valid Python: {error}.") from error
    names = set()
    while nodes:
        match node := nodes.pop():
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.ImportFrom(names=aliases):
                names |= {alias.asname or alias.name for alias in aliases}
            case ast.ClassDef(name=name):
                names.add(name)
            case _:
                nodes += ast.iter_child_nodes(node)  # type: ignore[arg-type]
    return names
