"""Hands a text to the user's own editor."""

import os
import shlex
import subprocess
from pathlib import Path

from engine.core.errors import InputError
from sessions.store.reward_code import as_folder, read_folder


def edit_externally(name: str, text: str) -> str:
    """The text as it was saved. The caller must have given up the terminal."""
    editor, name = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi", Path(name).name
    with as_folder({name: text}) as folder:
        try:
            subprocess.run([*shlex.split(editor), folder / name], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise InputError(f"The editor '{editor}' failed, so nothing changed. Check $EDITOR.") from error
        return read_folder(folder).get(name, text)
