"""Keeps what Tiller would otherwise overwrite or cut, in a session's `set-aside` folder."""

import shutil
from itertools import count
from pathlib import Path

FOLDER = "set-aside"


def set_aside(session_folder: Path, file: Path, offset: int = 0) -> Path:
    """Copies the file from `offset` on, under a name that nothing has yet."""
    folder = session_folder / FOLDER
    folder.mkdir(exist_ok=True)
    copy = next(path for number in count(1) if not (path := folder / f"{number}-{file.name}").exists())
    with file.open("rb") as source, copy.open("xb") as target:
        source.seek(offset)
        shutil.copyfileobj(source, target)
    return copy
