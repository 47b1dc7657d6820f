"""A zip file of data is read as the folder or the file that it holds."""

import hashlib
import io
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.progress import WatchedFile
from engine.core.user_code import is_litter
from engine.data.formats.text_formats import DATA_SUFFIXES, suffix_of
from engine.host.home import private_folder
from engine.host.partials import scratch_in

FOLDER = "downloads/archives"


def key_of(source: str) -> str | None:
    """The name of the folder that it is unpacked in, if it is an archive."""
    path = Path(source)
    if not (path.suffix.lower() == ".zip" and path.is_absolute() and path.is_file()):
        return None
    return hashlib.sha256(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}".encode()).hexdigest()[:32]


def unpacked(source: str, control: Control) -> Path:
    """Any other source is where it is."""
    path = Path(source)
    if not (key := key_of(source)):
        return path
    if not (folder := private_folder(FOLDER) / key).exists():
        _unpack(path, folder, control)
    while len(inside := [each for each in folder.iterdir() if not is_litter(each.name)]) == 1 and inside[0].is_dir():
        folder = inside[0]
    files = [file for file in folder.rglob("*") if suffix_of(file) in DATA_SUFFIXES and not is_litter(file.name)]
    return files[0] if len(files) == 1 and not files[0].name.startswith("metadata.") else folder


def _unpack(path: Path, folder: Path, control: Control) -> None:
    with scratch_in(folder.parent) as scratch, io.BufferedReader(WatchedFile(path, control)) as file:
        (whole := scratch / "whole").mkdir()
        try:
            # Finder writes names in UTF-8 without saying so.
            with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
                archive.extractall(whole, [name for name in archive.namelist() if not is_litter(name)])
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise InputError(f"{path}: this zip file cannot be read ({error}). Unpack it, and give that.") from error
        with suppress(OSError):  # Another process may have got there first.
            whole.rename(folder)
