"""Everything that changes a session folder. One writer holds a session at a time."""

import contextlib
import os
import shutil
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import tomli_w
from filelock import FileLock, Timeout

from engine.core.commands import command
from engine.core.errors import InputError, TillerError
from engine.core.events import ImageShown, Printed
from engine.core.records import Group, Metrics
from engine.core.state import State
from engine.host.partials import reclaim, scratch_in
from engine.settings import Settings
from engine.trainer import Trainer
from sessions.store import migrations
from sessions.store.atomic import new_folder, set_aside, sync, write_file
from sessions.store.checkpoints import checksums
from sessions.store.home import remember
from sessions.store.recovery import logged_by, recover
from sessions.store.revisions import Proposal, first_revision
from sessions.store.reward_code import write_folder
from sessions.store.scores import best_step
from sessions.store.session import RunState, Session, Status

# Long enough to outlast a reader that is only looking whether the lock is held.
_LOCK_SECONDS = 0.5
_RESERVE_BYTES = 1 << 16
_TOML_HEADER = "# Edit this, or the files in rewards/current, between runs. `tiller resume` takes up the change.\n\n"


class SessionMoved(TillerError):
    pass


def create_session(settings: Settings, folder: Path, source: Path | None = None) -> Session:
    """`source` is the file that the settings came from, or the folder of the session that this one repeats."""
    if (folder / "session.toml").exists():
        raise InputError(
            f"{folder} is already a session. Use `{command('tiller', 'resume', folder)}`, or another folder."
        )
    proposal = first_revision(settings)
    with new_folder(folder) as partial, Writer(Session(partial)) as writer:
        writer.commit(proposal, "created")
        if source and source.is_dir():
            writer.record_repeat(Session(source))
        elif source:
            writer.record("source", file=str(source.resolve()))
    session = Session(folder)
    remember(session)
    return session


def is_unstarted(session: Session) -> bool:
    return not session.checkpoints.steps() and not session.revision.first_step and not session.steps_done


def as_toml(settings: Settings) -> str:
    """As a file that a person can go on editing."""
    document = settings.to_document()
    rewards = document.pop("rewards")
    if "data" in document and not document["data"]["columns"]:
        del document["data"]["columns"]
    return "\n".join([tomli_w.dumps(document), *map(_reward_table, rewards)])


def _reward_table(reward: dict[str, Any]) -> str:
    """Left to itself, tomli-w may put short rewards inline, and a [[rewards]] could not be added below."""
    return tomli_w.dumps({"rewards": reward}).replace("[rewards]", "[[rewards]]", 1)


class Writer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._lock = FileLock(session.lock_path, timeout=_LOCK_SECONDS)
        self._reserve = session.folder / ".reserve"

    def __enter__(self) -> Self:
        folder = self.session.folder
        written = [folder, self.session.checkpoints.folder, self.session.lock_path, *folder.glob("*.jsonl")]
        if any(path.exists() and not os.access(path, os.W_OK) for path in written):
            raise InputError(
                f"{folder} is read-only. Make it writable, or go on in a copy: {command('tiller', 'fork', folder)}"
            )
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"{self.session.name} is in use by another process. "
                f"Watch it with `{command('tiller', 'open', folder)}`; if it is yours, `tiller resume` attaches to it."
            ) from None
        self._identity = folder.stat()
        for each in (folder, self.session.images_folder):
            reclaim(each)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()
        self._lock.release()

    def recover(self, step: int | None) -> list[str]:
        """Go back to the checkpoint that `recovery_step` found, and say what that took."""
        session = self.session
        was_finished, notes = session.status().state is RunState.FINISHED, recover(session, step)
        if not session.toml_path.exists():
            self.write_toml(session.settings)
            notes.append("session.toml was missing, and was rebuilt from the journal.")
        train = session.settings.train
        lacks_evaluation = train.eval_every and session.evaluations.last_step() not in (None, train.steps)
        if was_finished and session.steps_done == train.steps and lacks_evaluation:
            self.record_status("stopped", train.steps, Status(RunState.READY, "its last evaluation was lost"))
        return notes

    def drop_after(self, step: int) -> None:
        for log in self.session.step_logs:
            log.drop_after(step)

    def record(self, event: str, **details: Any) -> None:
        self._check_in_place()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.session.journal.drop_torn_line()
        self.session.journal.append([{"event": event, "time": now, **details}])
        sync(self.session.journal.path)

    def record_repeat(self, repeated: Session) -> None:
        """It takes the same commits from the hub."""
        self.record("repeats", original=repeated.original, commits=repeated.commits)

    def complete_migration(self) -> None:
        self.record(migrations.EVENT, **self.session.migration.record(is_complete=True))

    def record_status(self, event: str, step: int, status: Status) -> None:
        """While a run trains, a file holds room for the entry that will say why it stopped, should the disk fill."""
        self._reserve.unlink(missing_ok=True)
        self.record(event, step=step, state=status.state.value, reason=status.reason)
        if status.state is RunState.TRAINING:
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def commit(self, proposal: Proposal, event: str = "edit", shown: Settings | None = None) -> list[str]:
        """The journal comes last. Until then the edit looks like one made by hand, and is taken up as one.

        `shown` is what `session.toml` is to hold, if not the proposal's settings. It says what it had to set aside.
        """
        self._check_in_place()
        session, revision = self.session, proposal.revision
        notes = [
            self.keep(session.working_copy / name) for name in proposal.changed_files if self._is_edited(name, proposal)
        ]
        if event == "created" or revision.reward_version != session.revision.reward_version:
            version = session.reward_folder(revision.reward_version)
            shutil.rmtree(version, ignore_errors=True)
            write_folder(version, proposal.code)
        write_folder(session.working_copy, {name: proposal.code[name] for name in proposal.changed_files})
        write_folder(session.folder, proposal.map_files)
        self.write_toml(shown or revision.settings)
        # The date is local, as a template's clock is. The id tells apart runs that are made alike in one second.
        began = {"date": date.today().isoformat(), "id": uuid4().hex} if event == "created" else {}
        self.record(event, **began, changes=proposal.changes, files=proposal.changed_files, **revision.to_entry())
        return notes

    def keep(self, file: Path) -> str:
        """Sets aside a file of the user's that is about to be replaced, and says so."""
        return f"Your {file.name} was replaced. It is kept as {set_aside(self.session.folder, file)}."

    def write_toml(self, settings: Settings) -> None:
        write_file(self.session.toml_path, (_TOML_HEADER + as_toml(settings)).encode())

    def append_step(self, metrics: Metrics, groups: list[Group]) -> None:
        self._check_in_place()
        # Readers go by the metrics, so a step's rollouts must be there first.
        self.session.rollouts.append(group.to_json() for group in groups)
        self.session.metrics.append([metrics])

    def append_evaluation(self, figures: Metrics, groups: list[Group]) -> None:
        self._check_in_place()
        # A kill between the two leaves groups with no figures, and the evaluation is then made again.
        self.session.held_out.drop_after(figures["step"] - 1)
        if groups:
            self.session.held_out.append(group.to_json() for group in groups)
        self.session.evaluations.append([figures])

    def append_printed(self, step: int, printed: Printed) -> None:
        self._check_in_place()
        with self.session.reward_log_path.open("a", encoding="utf-8") as log:
            log.writelines(f"[step {step}, {printed.reward}] {line}\n" for line in printed.text.splitlines())

    def keep_image(self, image: ImageShown) -> None:
        self._check_in_place()
        if not (path := self.session.images_folder / image.name).exists():
            write_file(path, image.content)

    def save_adapter(self, trainer: Trainer, documents: dict[str, str] | None = None) -> None:
        """It replaces only the files that it wrote before, and only once the new ones are whole."""
        self._check_in_place()
        session, folder = self.session, self.session.adapter_folder
        saves = [entry for entry in session.entries if entry["event"] == "exported"]
        own = {digest for entry in saves for digest in entry.get("checksums", {}).values()}
        with scratch_in(session.folder) as scratch:
            with new_folder(fresh := scratch / "adapter") as partial:
                trainer.export(partial)
                write_folder(partial, documents or {})
            written, there = checksums(fresh), checksums(folder) if folder.is_dir() else {}
            folder.mkdir(exist_ok=True)
            for name in written:
                if name in there and there[name] not in (*own, written[name]):
                    set_aside(session.folder, folder / name)
                shutil.move(fresh / name, folder / name)
        self.record("exported", step=session.steps_done, checksums=written)

    def checkpoint(self, step: int, state: State) -> None:
        self._check_in_place()
        session = self.session
        if step in session.checkpoints.steps():
            return
        for log in session.step_logs:
            if log.size():
                sync(log.path)
        session.checkpoints.save(step, state, logged_by(session, step))
        before_edits = [revision.first_step - 1 for revision in reversed(session.revisions)]
        session.checkpoints.prune([best_step(session) or 0, 0, *before_edits], session.settings.train.keep_checkpoints)

    def _is_edited(self, name: str, proposal: Proposal) -> bool:
        """Whether the working copy of a reward file holds what no version does, nor is about to."""
        session = self.session
        if not (file := session.working_copy / name).is_file():
            return False
        versions = [path for folder in session.folder.glob("rewards/v*") if (path := folder / name).is_file()]
        proposed = proposal.code[name].encode("utf-8", "surrogateescape")
        return file.read_bytes() not in (proposed, *map(Path.read_bytes, versions))

    def _check_in_place(self) -> None:
        """Writing by its old path would make a moved folder again, and split the session in two."""
        folder = self.session.folder
        if not (folder.is_dir() and os.path.samestat(folder.stat(), self._identity)):
            raise SessionMoved(
                f"{folder} was moved or deleted while it trained. Go on with `tiller resume` where it is now."
            )
