"""Everything that changes a session folder. One writer holds a session at a time."""

import contextlib
import os
import shutil
from datetime import UTC, date, datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from filelock import FileLock, Timeout

from engine.core.errors import InputError
from engine.core.events import ImageShown, Printed
from engine.core.records import Group, Metrics
from engine.core.state import State
from engine.settings import Settings
from engine.trainer import Trainer
from sessions.store.atomic import new_folder, sync, write_file
from sessions.store.home import remember
from sessions.store.recovery import logged_by, recover
from sessions.store.revisions import Proposal, first_revision
from sessions.store.reward_code import write_folder
from sessions.store.session import RunState, Session, Status
from sessions.store.toml_files import as_toml

# Long enough to outlast a reader that is only looking whether the lock is held.
_LOCK_SECONDS = 0.5
_RESERVE_BYTES = 1 << 16
_TOML_HEADER = "# Edit this, or the files in rewards/current, between runs. `tiller resume` takes up the change.\n\n"


def create_session(settings: Settings, folder: Path) -> Session:
    if (folder / "session.toml").exists():
        raise InputError(f"{folder} is already a session. Use `tiller resume {folder}`, or another folder.")
    proposal = first_revision(settings)
    with new_folder(folder) as partial, Writer(Session(partial)) as writer:
        writer.commit(proposal, "created")
    session = Session(folder)
    remember(session)
    return session


def is_unstarted(session: Session) -> bool:
    return not session.checkpoints.steps() and len(session.revisions) == 1 and not session.steps_done


def discard_if_unstarted(session: Session) -> bool:
    """Remove a new session that failed to load, so that its folder can be used again."""
    if unstarted := is_unstarted(session):
        shutil.rmtree(session.folder)
    return unstarted


class Writer:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._lock = FileLock(session.lock_path, timeout=_LOCK_SECONDS)
        self._reserve = session.folder / ".reserve"

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"{self.session.name} is in use by another process. "
                f"Watch it with `tiller open {self.session.folder}`; if it is yours, `tiller resume` attaches to it."
            ) from None
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()
        self._lock.release()

    def recover(self) -> list[str]:
        """Go back to the last whole checkpoint, and say what that took."""
        session = self.session
        was_finished, notes = session.status().state is RunState.FINISHED, recover(session)
        train = session.settings.train
        lacks_evaluation = train.eval_every and session.evaluations.last_step() not in (None, train.steps)
        if was_finished and session.steps_done == train.steps and lacks_evaluation:
            self.record_status("stopped", train.steps, Status(RunState.READY, "its last evaluation was lost"))
        return notes

    def drop_after(self, step: int) -> None:
        for log in self.session.step_logs:
            log.drop_after(step)

    def record(self, event: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.session.journal.drop_torn_line()
        self.session.journal.append([{"event": event, "time": now, **details}])
        sync(self.session.journal.path)

    def record_status(self, event: str, step: int, status: Status) -> None:
        """While a run trains, a file holds room for the entry that will say why it stopped, should the disk fill."""
        self._reserve.unlink(missing_ok=True)
        self.record(event, step=step, state=status.state.value, reason=status.reason)
        if status.state is RunState.TRAINING:
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def commit(self, proposal: Proposal, event: str = "edit") -> None:
        """The journal comes last. Until then the edit looks like one made by hand, and is taken up as one."""
        session, revision = self.session, proposal.revision
        if event == "created" or revision.reward_version != session.revision.reward_version:
            version = session.reward_folder(revision.reward_version)
            shutil.rmtree(version, ignore_errors=True)
            write_folder(version, proposal.code)
        write_folder(session.working_copy, {name: proposal.code[name] for name in proposal.changed_files})
        self.write_toml(revision.settings)
        began = {"date": date.today().isoformat()} if event == "created" else {}  # Local, as a template's clock is.
        self.record(event, **began, changes=proposal.changes, files=proposal.changed_files, **revision.to_entry())

    def write_toml(self, settings: Settings) -> None:
        write_file(self.session.toml_path, (_TOML_HEADER + as_toml(settings)).encode())

    def append_step(self, metrics: Metrics, groups: list[Group]) -> None:
        # Readers go by the metrics, so a step's rollouts must be there first.
        self.session.rollouts.append(group.to_json() for group in groups)
        self.session.metrics.append([metrics])

    def append_printed(self, step: int, printed: Printed) -> None:
        with self.session.reward_log_path.open("a", encoding="utf-8") as log:
            log.writelines(f"[step {step}, {printed.reward}] {line}\n" for line in printed.text.splitlines())

    def keep_image(self, image: ImageShown) -> None:
        if not (path := self.session.images_folder / image.name).exists():
            write_file(path, image.content)

    def save_adapter(self, trainer: Trainer) -> None:
        """An earlier one goes only once the new one is whole."""
        folder = self.session.adapter_folder
        fresh = folder.with_name(f"{folder.name}.new")
        shutil.rmtree(fresh, ignore_errors=True)
        with new_folder(fresh) as partial:
            trainer.export(partial)
        shutil.rmtree(folder, ignore_errors=True)
        fresh.rename(folder)
        self.record("exported", step=self.session.steps_done)

    def checkpoint(self, step: int, state: State) -> None:
        session = self.session
        if step in session.checkpoints.steps():
            return
        for log in session.step_logs:
            if log.size():
                sync(log.path)
        session.checkpoints.save(step, state, logged_by(session, step))
        before_edits = [revision.first_step - 1 for revision in session.revisions]
        session.checkpoints.prune([*before_edits, session.best_step() or 0])
