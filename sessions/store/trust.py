"""Remembers which models' code the user has let run, since a session's `trust_remote_code` may be someone else's."""

import re

from engine.core.errors import InputError
from engine.core.user_code import Code, read_source
from engine.data.fingerprints import stored_folder
from engine.settings import Settings
from sessions.store.reward_code import has_been_run, note_as_run


def note_as_trusted(settings: Settings) -> None:
    if settings.model.trust_remote_code:
        note_as_run(_code_of(settings))


def needs_consent(settings: Settings) -> bool:
    return settings.model.trust_remote_code and not has_been_run(_code_of(settings))


def as_trusted(settings: Settings, has_consent: bool) -> Settings:
    """Settings under which a model's code runs only if the user has agreed to that, now or in a run of their own."""
    if has_consent or not settings.model.trust_remote_code:
        return settings
    if needs_consent(settings):
        raise InputError(
            f"This session sets model.trust_remote_code, and {settings.model.name} has code that you have not run. "
            "Read that code, and then allow it with --trust-remote-code, or trust_remote_code=True in Python."
        )
    model = settings.model.model_copy(update={"trust_remote_code": bool(_code_of(settings))})
    return settings.model_copy(update={"model": model})


def _code_of(settings: Settings) -> Code:
    """Its Python, and the configs that name any. One that is not on this machine may have anything."""
    folder = stored_folder(settings.model, settings)
    if not (folder.is_absolute() and folder.is_dir()):
        return {settings.model.name: ""}
    code = {str(file): read_source(file) for pattern in ("**/*.py", "*config.json") for file in folder.glob(pattern)}
    return {name: text for name, text in code.items() if name.endswith(".py") or re.search("auto_map|model_file", text)}
