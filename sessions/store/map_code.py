"""A session's copy of `data.map`. It is kept apart from the rewards, so that editing those never changes the data."""

from pathlib import Path

from engine.core.user_code import Code, digest
from engine.data.mapping import code_of_map
from engine.settings import Settings
from engine.settings.loading import changed
from sessions.store.reward_code import under

FOLDER = "maps"


def is_stored(settings: Settings) -> bool:
    return (settings.data.map or "").startswith(f"{FOLDER}/")


def adopt_map(settings: Settings) -> tuple[Settings, Code]:
    """With the files that the session has yet to take, by their paths in it."""
    if not settings.data.map or is_stored(settings):
        return settings, {}
    file, function, code = code_of_map(settings.data)
    folder = f"{FOLDER}/{digest(code)[:8]}"
    return changed(settings, {"data.map": f"{folder}/{file.name}:{function}"}), under(folder, code)


def with_map_in(settings: Settings, session_folder: Path) -> Settings:
    return changed(settings, {"data.map": f"{session_folder}/{settings.data.map}"}) if is_stored(settings) else settings
