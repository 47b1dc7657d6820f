"""The settings and rewards in force from some step on, and how an edit makes the next revision."""

from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath

from engine.core.errors import InputError
from engine.host.secrets import check_has_no_secret
from engine.settings import Settings
from engine.settings.keys import Changes, as_chosen, chosen_defaults, differences, flatten
from engine.settings.loading import changed, validate, with_environment_reward
from engine.settings.rewards import EDITABLE_FILES
from engine.settings.sizes import check_sizes
from presets import is_bundled
from sessions.store.logs import Row
from sessions.store.map_code import adopt_map
from sessions.store.reward_code import Code, as_folder, collect, digest, under

# Settings name each reward file by its working copy, which a person may edit. A run reads the stored version.
WORKING_COPY = "rewards/current/"


@dataclass(frozen=True)
class Origin:
    """Where a stored reward file came from, and what was there when it was last taken."""

    path: str
    digest: str


@dataclass(frozen=True)
class Revision:
    first_step: int
    settings: Settings
    reward_version: int
    origins: dict[str, Origin]

    def to_entry(self) -> Row:
        return {
            "step": self.first_step,
            "reward_version": self.reward_version,
            "settings": self.settings.to_document(),
            "chosen_defaults": chosen_defaults(self.settings),
            "origins": {name: asdict(origin) for name, origin in self.origins.items()},
        }

    @classmethod
    def from_entry(cls, entry: Row, source: str) -> "Revision":
        origins = {name: Origin(**origin) for name, origin in entry["origins"].items()}
        settings = validate(entry["settings"], source)
        settings = validate(as_chosen(settings, entry.get("chosen_defaults", [])), source)
        return cls(entry["step"], settings, entry["reward_version"], origins)


@dataclass(frozen=True)
class Edit:
    """`taken` holds the digests of the changed originals that `code` accounts for."""

    changes: Changes = field(default_factory=dict)
    code: Code = field(default_factory=dict)
    taken: dict[str, str] = field(default_factory=dict)

    def __or__(self, later: "Edit") -> "Edit":
        return Edit(self.changes | later.changes, self.code | later.code, self.taken | later.taken)

    def __bool__(self) -> bool:
        return bool(self.changes or self.code or self.taken)


@dataclass(frozen=True)
class Proposal:
    revision: Revision
    code: Code
    changes: Changes
    changed_files: list[str]
    # By their paths in the session.
    map_files: Code = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, text in ({name: self.code[name] for name in self.changed_files} | self.map_files).items():
            check_has_no_secret(text, name)
        new = self.changes if self.revision.first_step else flatten(self.revision.settings.to_document())
        check_sizes(self.revision.settings, new)
        for key, value in new.items():
            check_has_no_secret(str(value), key)

    def describe(self) -> str:
        parts = [f"{key} unset" if value is None else f"{key} = {value}" for key, value in self.changes.items()]
        return ", ".join([*self.changed_files, *parts])


def stored_files(settings: Settings) -> dict[str, list[str]]:
    """The name of each reward file that the session holds, with its `include` patterns."""
    return {
        file.removeprefix(WORKING_COPY): include
        for file, include in _reward_files(settings).items()
        if file.startswith(WORKING_COPY)
    }


def collect_stored(folder: Path, settings: Settings) -> Code:
    code: Code = {}
    for name, include in stored_files(settings).items():
        code |= under(PurePosixPath(name).parent, collect(folder / name, include))
    return code


def with_reward_folder(settings: Settings, folder: Path) -> Settings:
    """Settings whose reward files are those in `folder`."""
    moves = {WORKING_COPY + name: str(folder / name) for name in stored_files(settings)}
    return _with_files_moved(settings, moves)


def first_revision(settings: Settings) -> Proposal:
    settings, code, origins = _adopt(settings, {}, {})
    settings, map_files = adopt_map(settings)
    return Proposal(Revision(0, settings, 1, origins), code, {}, sorted(code), map_files)


def propose(old: Revision, old_code: Code, edit: Edit, first_step: int) -> Proposal | None:
    """The revision that the edit leads to, or None if it changes nothing."""
    settings = changed(old.settings, edit.changes)
    with as_folder(old_code | edit.code) as folder:
        code = collect_stored(folder, settings)
    origins = {
        name: Origin(origin.path, edit.taken.get(name, origin.digest))
        for name, origin in old.origins.items()
        if name in stored_files(settings)
    }
    settings, code, origins = _adopt(settings, code, origins)
    settings, map_files = adopt_map(settings)
    changes = differences(old.settings, settings)
    files = sorted(name for name in code if code[name] != old_code.get(name))
    if settings == old.settings and not files and origins == old.origins:
        return None
    before, after = ((each.rewards, each.reward_weights, each.reward_model) for each in (old.settings, settings))
    version = old.reward_version + 1 if files or before != after else old.reward_version
    return Proposal(Revision(first_step, settings, version, origins), code, changes, files, map_files)


def _reward_files(settings: Settings) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for file, include in settings.code_files.values():
        files.setdefault(file, []).extend(include)
    return files


def _with_files_moved(settings: Settings, moves: dict[str, str]) -> Settings:
    return changed(settings, {key: moves[file] for key, (file, _) in settings.code_files.items() if file in moves})


def _adopt(settings: Settings, code: Code, origins: dict[str, Origin]) -> tuple[Settings, Code, dict[str, Origin]]:
    """Bring in the reward files that lie outside the session."""
    moves = {}
    for file, include in _reward_files(settings).items():
        if file.startswith(WORKING_COPY):
            continue
        path = Path(file)
        adopted = collect(path, include)
        if unmatched := [pattern for pattern in include if not any(path.parent.glob(pattern))]:
            raise InputError(f"include: nothing in {path.parent} matches '{unmatched[0]}'. Check the pattern.")
        prefix = _prefix_for(path.parent, adopted, code, origins)
        name = str(prefix / path.name)
        code = code | under(prefix, adopted)
        if not is_bundled(path) and path not in EDITABLE_FILES.values():
            origins = origins | {name: Origin(file, digest(adopted))}
        moves[file] = WORKING_COPY + name
    return with_environment_reward(_with_files_moved(settings, moves), code), code, origins


def _prefix_for(folder: Path, adopted: Code, code: Code, origins: dict[str, Origin]) -> PurePosixPath:
    """Files from one folder stay together, and get a subfolder only where names would clash."""
    for name, origin in origins.items():
        if Path(origin.path).parent == folder:
            return PurePosixPath(name).parent
    prefixes = (PurePosixPath(f"folder-{number}" if number > 1 else "") for number in count(1))
    return next(prefix for prefix in prefixes if code.keys().isdisjoint(under(prefix, adopted)))
