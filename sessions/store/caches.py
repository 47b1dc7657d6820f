"""What Tiller's home holds beside the sessions, and which of it no session uses."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from engine.core.errors import InputError
from engine.data import mapping
from engine.data.formats import archives
from engine.general import cache as general
from engine.host.home import home
from engine.library import catalogue
from engine.settings.library import PREFIX
from presets import own_presets_folder
from sessions.store.atomic import write_file
from sessions.store.map_code import with_map_in
from sessions.store.session import Session

# These cannot be made again: adapters that were copied out of runs, and rows that came from Python.
_COPIES = ("adapters", "datasets")


def release_copies(session: Session) -> None:
    """As it is removed. A copy that nobody has released may be of a session that was moved where Tiller cannot see."""
    with contextlib.suppress(InputError, OSError):
        named = _all_settings(session)
        for copy in _copies():
            if copy.name in named:
                write_file(_release_of(copy), b"")


def unused_caches(sessions: list[Session]) -> list[Path]:
    """None while a session is unreadable or out of reach, since it may use any."""
    if any(not link.exists() for link in home().glob("elsewhere/*")):
        return []
    try:
        of_models = [each for each in sessions if each.settings.method.needs.model]
        found = [*_unused_copies(sessions), *_unused_maps(of_models), *_unused_archives(of_models)]
    except (InputError, OSError):
        return []
    if not any(source.startswith(PREFIX) for session in of_models for source in _sources(session)):
        found += _inside(catalogue.FOLDER)
    # These are small, and do not say which model they are of.
    return found + ([] if of_models else _inside(general.FOLDER))


def _unused_copies(sessions: list[Session]) -> list[Path]:
    """With the images that only such rows name."""
    presets = (file.read_text("utf-8", "replace") for file in own_presets_folder().glob("*.toml"))
    named = "\n".join([*map(_all_settings, sessions), *presets])
    unused = [copy for copy in _copies() if _release_of(copy).exists() and copy.name not in named]
    images = {image.name: image for image in _inside("datasets/images")}

    def shown_by(files: set[Path]) -> set[str]:
        texts = (file.read_text("utf-8") for file in files if images and file.is_file())
        return {word for text in texts for word in re.findall(r"image-\w+\.\w+", text)}

    orphans = shown_by(set(unused)) - shown_by(set(_copies()) - set(unused))
    return [*unused, *map(_release_of, unused), *(image for name, image in images.items() if name in orphans)]


def _unused_maps(sessions: list[Session]) -> list[Path]:
    """A result is a link to a file of rows, and has a mark of whose it is. One with no mark may be any session's."""
    owners = {
        mapping.owner_of(with_map_in(revision.settings, session.folder).data)
        for session in sessions
        for revision in session.revisions
        if revision.settings.data.map
    }
    files, used = _inside(mapping.FOLDER), set[Path]()
    for link in filter(Path.is_symlink, files):
        marks = [file for file in files if file.stem == link.name and file != link and file.suffix != ".jsonl"]
        if any(mark.suffix[1:] in owners for mark in marks) or (owners and not marks):
            used |= {link, link.with_name(link.readlink().name), *marks}
    # A live run may be between writing the rows and linking to them.
    return [] if owners and any(map(Session.is_locked, sessions)) else [file for file in files if file not in used]


def _unused_archives(sessions: list[Session]) -> list[Path]:
    used = {archives.key_of(source) for session in sessions for source in _sources(session)}
    return [folder for folder in _inside(archives.FOLDER) if folder.name not in used]


def _sources(session: Session) -> Iterator[str]:
    for revision in session.revisions:
        data = revision.settings.data
        yield from filter(None, [data.eval_source, *(part.source for part in data.parts().values())])


def _all_settings(session: Session) -> str:
    """Of every revision, since a fork can go back to any, and as edited by hand."""
    written = session.toml_path.read_text("utf-8", "replace") if session.toml_path.exists() else ""
    return json.dumps(session.entries, ensure_ascii=False) + written


def _copies() -> list[Path]:
    return [path for folder in _COPIES for path in _inside(folder) if path.name != "images"]


def _release_of(copy: Path) -> Path:
    return home() / "released" / copy.name


def _inside(folder: str) -> list[Path]:
    return sorted((home() / folder).glob("[!.]*"))
