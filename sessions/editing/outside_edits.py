"""Notices changes made with other tools: to `session.toml`, the working copy, or a reward's original file."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from engine.core.errors import InputError
from engine.settings import Settings
from engine.settings.loading import anchor, changed, read_document, validate
from sessions.store.map_code import is_stored
from sessions.store.revisions import WORKING_COPY, Edit, collect_stored, stored_files
from sessions.store.reward_code import collect, digest, under
from sessions.store.session import Session


@dataclass(frozen=True)
class ChangedFiles:
    """Changed reward files, and the edit that would take them up."""

    paths: list[Path]
    edit: Edit


def changed_originals(session: Session) -> ChangedFiles:
    paths, edit = [], Edit()
    includes = stored_files(session.settings)
    for name, origin in session.revision.origins.items():
        try:
            code = collect(Path(origin.path), includes[name])
        except InputError:
            continue  # The original may go: the session has its own copy.
        files = under(PurePosixPath(name).parent, code)
        if digest(code) != origin.digest and not files.items() <= session.reward_code().items():
            paths.append(Path(origin.path))
            edit |= Edit(code=files, taken={name: digest(code)})
    return ChangedFiles(paths, edit)


def changed_working_copy(session: Session) -> ChangedFiles:
    try:
        code, stored = collect_stored(session.working_copy, session.settings), session.reward_code()
    except InputError:
        return ChangedFiles([], Edit())
    edited = {name: text for name, text in code.items() if text != stored.get(name)}
    return ChangedFiles([session.working_copy / name for name in edited], Edit(code=edited))


def written_settings(session: Session) -> Settings:
    """As `session.toml` has them. Without that file, they are the journal's."""
    if not session.toml_path.exists():
        return session.settings
    journalled = next(entry["settings"] for entry in reversed(session.entries) if "settings" in entry)
    written = validate(session.migration.settings(journalled, read_document(session.toml_path)), str(session.toml_path))
    stored = [WORKING_COPY + name for name in stored_files(session.settings)]
    kept = {key: file for key, (file, _) in written.code_files.items() if file in stored}
    kept |= {"data.map": written.data.map} if is_stored(written) and written.data.map else {}
    return changed(anchor(written, session.folder), kept)


def hand_edits(session: Session) -> Edit:
    """How the session's own files differ from what the journal says is in force."""
    wanted, in_force = written_settings(session).to_document(), session.settings.to_document()
    tables = {name: wanted.get(name) for name in wanted | in_force if wanted.get(name) != in_force.get(name)}
    return Edit(tables) | changed_working_copy(session).edit
