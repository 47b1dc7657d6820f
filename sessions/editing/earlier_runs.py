"""Lets a session stand where a model or an adapter is asked for. A file stands for its latest run.

Its last checkpoint is copied out as an adapter, with no model loaded. The copy is named by its content, so it stays
the same when that session trains on, is renamed or is removed.
"""

import contextlib
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.core.commands import command
from engine.core.errors import InputError
from engine.host.home import private_folder
from engine.methods.ppo import VALUE_HEAD
from engine.methods.reward import SCORE_HEAD
from engine.settings import Settings
from engine.settings.keys import OTHER_MODELS, Changes
from engine.settings.loading import BUNDLED_PREFIX, anchor, anchor_changes, changed, load_settings, read_document
from engine.settings.tables import dotted
from presets import bundled_path, find_toml
from sessions.editing.partitions import TRAINED_FILE, trained_keys
from sessions.store.atomic import new_folder
from sessions.store.home import all_runs, all_sessions, command_on, find_session, reference_to, session_referred_to
from sessions.store.map_code import with_map_in
from sessions.store.migrations import adapter_config
from sessions.store.revisions import with_reward_folder
from sessions.store.session import RunState, Session

ADAPTER, _TRAINED = "model.adapter", "weights/"
# Beside an adapter that was copied out of a session: which session that was.
_ORIGIN_FILE = "origin.json"
_COPY_NAME = re.compile(r"(?P<name>.+)-step-(?P<step>\d+)-[0-9a-f]{8}")


@dataclass(frozen=True)
class Origin:
    """The run that another started from, and at which step. `session` is None if it is gone."""

    name: str
    step: int
    session: Session | None


@dataclass(frozen=True)
class Mention:
    """The `name` that a setting gives for a model, and the folders that it may be a path from."""

    name: str
    starts: list[Path]

    @property
    def paths(self) -> list[Path]:
        with contextlib.suppress(ValueError, RuntimeError):
            return [start / Path(self.name).expanduser() for start in self.starts]
        return []

    @property
    def file(self) -> Path | None:
        """The settings file that it names, with or without `.toml`."""
        files = (path if path.suffix == ".toml" else Path(f"{path}.toml") for path in self.paths)
        return next((file.resolve() for file in files if os.path.isfile(file)), None)  # noqa: PTH113 (never raises)

    def session(self) -> Session | None:
        """By its folder or its name. A folder of that name comes first, whatever it is."""
        if folder := next(filter(os.path.isdir, self.paths), None):
            return Session(folder) if Session(folder).journal.path.is_file() else None
        matches = [session for session in all_sessions() if session.name == self.name]
        if len(matches) > 1:
            folders = ", ".join(str(each.folder) for each in matches)
            raise InputError(f"Several sessions are named '{self.name}'. Give its folder: {folders}.")
        return matches[0] if matches else None

    @property
    def is_there(self) -> bool:
        """As a folder or a session, and not only as the file of a run."""
        return any(map(os.path.isdir, self.paths)) or self.session() is not None


def mentions(changes: Changes, written: dict[str, Any], folder: Path | None) -> dict[str, Mention]:
    """By their keys. `written` holds the settings, by dotted key, of a file in `folder`."""
    values = written | changes
    return {
        key: Mention(name, list(filter(None, [Path.cwd() if key in changes else None, folder])))
        for key in (ADAPTER, *OTHER_MODELS)
        if isinstance(name := values.get(key), str)
    }


def find_source(name: str) -> Path:
    """What a new run can start from: a settings file, a preset's, or the folder of a session to repeat."""
    try:
        return find_toml(name)
    except InputError:
        if Session(Path(name).expanduser()).journal.path.is_file() or any(run.name == name for run in all_runs()):
            return find_session(name).folder
        raise


def written_in(source: Path) -> dict[str, Any]:
    """By dotted key."""
    return dotted(Session(source).settings.to_document() if source.is_dir() else read_document(source))


def load_run_settings(
    path: Path, changes: Changes | None = None, awaited: dict[str, Session] | None = None
) -> Settings:
    """As `load_settings`, for a run whose models may be given as sessions. `path` may be a session to repeat.

    `awaited` are sessions that have yet to train, by the setting that names each. It holds their folder meanwhile.
    """
    if path.is_dir():
        return _final_settings(Session(path), changes or {}, awaited or {})
    written, folders = dotted(read_document(path)), {key: str(each.folder) for key, each in (awaited or {}).items()}
    changes = with_sessions_as_adapters((changes or {}) | dict.fromkeys(folders), written, path.parent) | folders
    if not (awaited and ADAPTER in awaited):
        return load_settings(path, changes)
    return changed(_in_the_shape_of(awaited[ADAPTER].settings, path, changes), {ADAPTER: folders[ADAPTER]})


def load_before_its_start(path: Path, changes: Changes) -> Settings | None:
    """Without `model.adapter`, if that names a file whose run has yet to finish. Otherwise None."""
    mention = mentions(changes, dotted(read_document(path)), path.parent).get(ADAPTER)
    if not mention or mention.is_there or not (file := mention.file):
        return None
    if (latest := _latest_run_of(file)) and latest.status().state is RunState.FINISHED:
        return None
    changes = with_sessions_as_adapters(changes | {ADAPTER: None}, dotted(read_document(path)), path.parent)
    return _in_the_shape_of(load_run_settings(file, {ADAPTER: None}), path, changes)


def with_sessions_as_adapters(
    changes: Changes, written: dict[str, Any] | None = None, folder: Path | None = None
) -> Changes:
    """`written` holds the settings, by dotted key, of a file in `folder`."""
    changes, values = dict(changes), (written or {}) | changes
    for key, mention in mentions(changes, written or {}, folder).items():
        file = None if mention.is_there else mention.file
        if not (session := _finished_run_of(file, key) if file else mention.session()):
            continue
        if key != ADAPTER and session.has_saved_adapter() and session.adapter_folder.is_dir():
            changes[key] = str(session.folder)  # The engine reads that as it is.
            continue
        changes[key] = str(adapter_of(session, key))
        if key == ADAPTER and "model.name" not in values:
            changes |= {f"model.{each}": value for each, value in _base_of(session.settings, session.commits).items()}
    return changes


def origin_of(session: Session) -> Origin | None:
    """None unless its `model.adapter` was taken from a session."""
    folder = Path(session.settings.model.adapter or "") if session.settings.method.needs.model else Path()
    if not (folder.parent.name == "adapters" and (copy := _COPY_NAME.fullmatch(folder.name))):
        return None
    name, step = copy["name"], int(copy["step"])
    try:
        earlier = session_referred_to(json.loads((folder / _ORIGIN_FILE).read_bytes()))
    except (OSError, ValueError):  # Only its name tells, so its checkpoint has to be there.
        named = (each for each in all_sessions() if each.folder.name == name and each.folder != session.folder)
        earlier = next((each for each in named if step in each.checkpoints.steps()), None)
    return Origin(earlier.name if earlier else name, step, earlier)


def describe_start(session: Session) -> str:
    """The model that it has at step 0, with no path."""
    model = session.settings.model
    if origin := origin_of(session):
        return f"the run {origin.name} at step {origin.step}"
    base = f"the base model {Path(model.name.removeprefix(BUNDLED_PREFIX)).name}"
    return f"{base} with the adapter {Path(model.adapter).name}" if model.adapter else base


def adapter_of(session: Session, key: str) -> Path:
    from safetensors.numpy import load_file, save_file

    settings = session.settings
    if not settings.method.needs.model or not session.checkpoints.steps():
        raise InputError(f"{key}: {session.name} has trained no language model yet.")
    step = session.checkpoints.require(None)
    arrays, values = session.checkpoints.files(step)
    with arrays.open("rb") as file:
        key_of_content = hashlib.file_digest(file, "sha256")
    key_of_content.update(settings.model.model_dump_json().encode() + settings.lora.model_dump_json().encode())
    key_of_content.update(session.identity.encode())
    target = private_folder("adapters") / f"{session.folder.name}-step-{step}-{key_of_content.hexdigest()[:8]}"
    if target.is_dir():
        return target.resolve()
    trained = {
        name.removeprefix(_TRAINED): each for name, each in load_file(arrays).items() if name.startswith(_TRAINED)
    }
    state, base = json.loads(values.read_bytes()), _base_of(settings, session.commits)
    config = adapter_config(state, settings, trained)
    if settings.model.adapter and settings.lora.language != settings.lora.vision and state.get("with_images"):
        # The side that it left frozen is not in its checkpoints.
        with contextlib.suppress(FileNotFoundError):
            trained = load_file(Path(settings.model.adapter) / "adapters.safetensors") | trained
    if f"{SCORE_HEAD}.weight" in trained:  # A reward model is loaded with no output layer.
        trained = {name: each for name, each in trained.items() if "lm_head." not in name}
    with new_folder(target) as folder:
        for head in (VALUE_HEAD, SCORE_HEAD):
            if own := {
                name.partition(".")[2]: trained.pop(name) for name in list(trained) if name.startswith(f"{head}.")
            }:
                save_file(own, folder / f"{head}.safetensors")
        save_file(trained, folder / "adapters.safetensors")
        (folder / TRAINED_FILE).write_text(json.dumps(sorted(trained_keys(session, step))))
        (folder / _ORIGIN_FILE).write_text(json.dumps(reference_to(session)))
        named = {"model": bundled_path(base["name"])} | ({"revision": base["revision"]} if "revision" in base else {})
        (folder / "adapter_config.json").write_text(json.dumps(named | config, indent=2) + "\n")
    return target.resolve()


def _final_settings(session: Session, changes: Changes, awaited: dict[str, Session]) -> Settings:
    """With its own copies of the rewards and the map, whatever has become of their originals."""
    if awaited or (session.last_entry("waits_for") and not session.checkpoints.steps()):
        raise InputError(f"{session.name} can be repeated only once the run that it starts from has finished.")
    settings = with_reward_folder(session.settings, session.reward_folder(session.revision.reward_version))
    settings = with_map_in(settings, session.folder) if settings.method.needs.model else settings
    changes = anchor_changes(with_sessions_as_adapters(changes), Path.cwd())
    return anchor(changed(settings, changes), Path.cwd())


def _in_the_shape_of(earlier: Settings, path: Path, changes: Changes) -> Settings:
    """With no adapter yet, but with the base model and the LoRA that it will have."""
    given = dotted(read_document(path)) | changes
    shape = {"rank": earlier.lora.rank} | ({"alpha": earlier.lora.alpha} if earlier.lora.rank else {})
    base = {} if "model.name" in given else {f"model.{key}": value for key, value in _base_of(earlier, {}).items()}
    for key, value in shape.items():
        if given.get(f"lora.{key}") not in (None, value):
            raise InputError(f"{path}: lora.{key}: the run that it starts from has {value:g}. Unset it.")
    return load_settings(
        path, changes | base | {f"lora.{key}": value for key, value in shape.items()} | {ADAPTER: None}
    )


def _latest_run_of(file: Path) -> Session | None:
    made = []
    for session in all_sessions():
        with contextlib.suppress(InputError, OSError):
            if session.source == file:
                made.append(session)
    return max(made, key=lambda session: session.entries[0]["time"], default=None)


def _finished_run_of(file: Path, key: str) -> Session:
    if (session := _latest_run_of(file)) is None:
        raise InputError(f"{key}: {file.name} has not been run yet. Run it first: {command('tiller', 'run', file)}")
    if session.status().state is not RunState.FINISHED:
        raise InputError(
            f"{key}: {session.name}, the latest run of {file.name}, has not finished. Go on with "
            f"`{command_on(session, 'resume')}`, or take it as it is with --set {key}={session.name}."
        )
    return session


def _base_of(settings: Settings, commits: dict[str, str]) -> dict[str, Any]:
    model = settings.model
    base = model.model_dump(exclude={"adapter", "trust_remote_code"}, exclude_none=True)
    return base | {"revision": commit} if (commit := commits.get(model.hub_key)) else base
