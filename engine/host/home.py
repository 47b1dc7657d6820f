"""The folder in which Tiller keeps sessions, the user's presets and downloads."""

import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    return Path(os.environ.get("TILLER_HOME") or user_data_path("tiller")).expanduser()


def private_folder(name: str) -> Path:
    """A folder of the home that only its owner can enter, for rows and whatever else is made from them."""
    (folder := home() / name).mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # Some disks have no permissions.
        folder.chmod(0o700)
    return folder
