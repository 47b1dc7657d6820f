"""Saves settings as a preset of the user's own, which needs nothing of where they came from."""

import re
from pathlib import Path

from engine.core.errors import InputError
from engine.settings import Settings
from engine.settings.loading import changed
from engine.settings.rewards import EDITABLE_FILES
from presets import all_presets, is_bundled, own_presets_folder
from sessions.store import map_code
from sessions.store.atomic import write_file
from sessions.store.revisions import WORKING_COPY
from sessions.store.reward_code import Code, collect, read_folder, under, write_folder
from sessions.store.session import Session
from sessions.store.writer import as_toml


def own_preset_path(name: str) -> Path:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InputError("A preset's name is letters, digits, `_` and `-`.")
    if any(preset.name == name and is_bundled(preset.path) for preset in all_presets()):
        raise InputError(f"'{name}' comes with Tiller. Choose another name.")
    return own_presets_folder() / f"{name}.toml"


def save_preset(name: str, settings: Settings, session: Session | None = None) -> Path:
    """Reward code that belongs to Tiller or to `session` is copied beside it. Other files stay where they are."""
    path, copies = own_preset_path(name), f"{name}-rewards"
    code: Code = {}
    for key, (written, include) in settings.code_files.items():
        file = Path(written)
        if session and written.startswith(WORKING_COPY):
            code, kept = code | session.reward_code(), written.removeprefix(WORKING_COPY)
        elif is_bundled(file) or file in EDITABLE_FILES.values():
            code, kept = code | collect(file, include), file.name
        else:
            continue
        settings = changed(settings, {key: f"{copies}/{kept}"})
    if session and map_code.is_stored(settings):
        code |= under(map_code.FOLDER, read_folder(session.folder / map_code.FOLDER))
        settings = changed(settings, {"data.map": f"{copies}/{settings.data.map}"})
    write_folder(path.parent / copies, code)
    summary = f"# Your own: {settings.method.name} on {Path(settings.subject).name!r}.\n\n"
    write_file(path, (summary + as_toml(settings)).encode())
    return path
