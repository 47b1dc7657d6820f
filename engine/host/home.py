"""The folder in which Tiller keeps sessions, the user's presets and downloads."""

import os
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    return Path(os.environ.get("TILLER_HOME") or user_data_path("tiller")).expanduser()
