"""A session folder, for reading. Nothing here writes, runs the session's code or loads MLX."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from filelock import FileLock, Timeout

from engine.core.errors import InputError
from engine.core.records import Group
from engine.data.fingerprints import Fingerprints
from engine.methods.base import REWARD_MODEL
from engine.methods.success import Candidates
from engine.rewards.success import success_candidates
from engine.settings import FORMAT, Settings
from engine.settings.judge import VERDICTS_FILE
from engine.settings.loading import changed
from engine.settings.tables import SAMPLING_KEYS
from presets import with_bundled_paths
from sessions.store import migrations
from sessions.store.checkpoints import Checkpoints
from sessions.store.logs import Log, Row, StepLog
from sessions.store.map_code import with_map_in
from sessions.store.revisions import WORKING_COPY, Revision, with_reward_folder
from sessions.store.reward_code import Code, digest, read_folder

SWEEP_FILE = "tiller-sweep.json"
NOTE_FILE = "note.txt"
CUT_OFF = "its terminal went away"


class RunState(StrEnum):
    READY = "ready"
    TRAINING = "training"
    PAUSED = "paused"
    STOPPED = "stopped"
    FINISHED = "finished"
    FAILED = "failed"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Status:
    state: RunState
    reason: str = ""


@dataclass(frozen=True)
class _Journal:
    size: int
    entries: list[Row]
    revisions: list[Revision]
    migration: migrations.Migration


def read_note(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace").strip() if path.is_file() else ""


class Session:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.is_in_sweep = os.path.isfile(self.folder.parent / SWEEP_FILE)  # noqa: PTH113 (never raises)
        self.name = f"{self.folder.parent.name}/{self.folder.name}" if self.is_in_sweep else self.folder.name
        self.toml_path = self.folder / "session.toml"
        self.lock_path = self.folder / ".lock"
        self.address_path = self.folder / ".socket"
        self.reward_log_path = self.folder / "rewards.log"
        self.images_folder = self.folder / "images"
        self.adapter_folder = self.folder / "adapter"
        self.working_copy = self.folder / WORKING_COPY
        self.journal = Log(self.folder / "journal.jsonl", key="event")
        self.metrics = StepLog(self.folder / "metrics.jsonl")
        self.evaluations = StepLog(self.folder / "evaluations.jsonl")
        self.rollouts = StepLog(self.folder / "rollouts.jsonl")
        self.held_out = StepLog(self.folder / "held_out.jsonl")
        # Of `tiller eval`, in the order they were made.
        self.results = Log(self.folder / "results.jsonl")
        self.note_path = self.folder / NOTE_FILE
        self.verdicts_path = self.folder / VERDICTS_FILE
        self.pins_path = self.folder / "pins.json"
        # Where its parent has been since a rename. The journal is not for that, since a live run may hold it.
        self.parent_path = self.folder / ".parent"
        self.checkpoints = Checkpoints(self.folder / "checkpoints")
        self._parsed: _Journal | None = None
        self._definitions: dict[int, dict[str, object]] = {}

    @property
    def step_logs(self) -> tuple[StepLog, ...]:
        return self.metrics, self.evaluations, self.rollouts, self.held_out

    @property
    def entries(self) -> list[Row]:
        return self._parse_journal().entries

    @property
    def revisions(self) -> list[Revision]:
        return self._parse_journal().revisions

    @property
    def migration(self) -> migrations.Migration:
        return self._parse_journal().migration

    @property
    def revision(self) -> Revision:
        return self.revisions[-1]

    @property
    def settings(self) -> Settings:
        """As last journalled. `session.toml` may hold edits that no run has taken up yet."""
        return self.revision.settings

    @property
    def steps_done(self) -> int:
        """Where the metrics were deleted, the checkpoints still tell."""
        return (self.metrics.last_step() or 0) if self.metrics.size() else max(self.checkpoints.steps(), default=0)

    @property
    def fork_point(self) -> tuple["Session", int] | None:
        """The session that this was forked from, which may be gone, and the step."""
        if (entry := self.last_entry("forked")) is None:
            return None
        parent = os.fsdecode(self.parent_path.read_bytes()) if self.parent_path.exists() else entry["parent"]
        return Session(Path(parent)), entry["step"]

    def ancestry(self) -> Iterator[tuple["Session", int]]:
        """Its fork point, then its parent's, and so on. Renamed folders can make a loop, which ends it."""
        session, seen = self, {self.folder}
        while (point := session.fork_point) and point[0].folder not in seen:
            session = point[0]
            seen.add(session.folder)
            yield point

    @property
    def identity(self) -> str:
        """It outlasts a rename, and another run that takes the folder has another. A fork has one of its own."""
        made = [self.entries[0], self.last_entry("forked")]
        return hashlib.sha256(json.dumps(made, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def original(self) -> str:
        """The identity of the session that this one repeats, or else its own."""
        return str(entry["original"]) if (entry := self.last_entry("repeats")) else self.identity

    @property
    def source(self) -> Path | None:
        """The settings file that it was started from, if that is known."""
        return Path(entry["file"]) if (entry := self.last_entry("source")) else None

    @property
    def note(self) -> str:
        return read_note(self.note_path)

    @property
    def digests(self) -> Fingerprints:
        """Of the data and models that it was trained with."""
        return entry["digests"] if (entry := self.last_entry("inputs")) else {}

    @property
    def commits(self) -> dict[str, str]:
        """Of everything that it took from the hub."""
        return {key: commit for entry in self.entries for key, commit in entry.get("commits", {}).items()}

    def last_entry(self, event: str) -> Row | None:
        return next((entry for entry in reversed(self.entries) if entry["event"] == event), None)

    def revision_at(self, step: int) -> Revision:
        return next(revision for revision in reversed(self.revisions) if revision.first_step <= step)

    def reward_folder(self, version: int) -> Path:
        return self.folder / "rewards" / f"v{version}"

    def reward_code(self) -> Code:
        return read_folder(self.reward_folder(self.revision.reward_version))

    def engine_settings(self, revision: Revision) -> Settings:
        """With the path of every file filled in, and with the date and the commits that the run began with."""
        settings = with_bundled_paths(
            with_reward_folder(self.with_verdicts(revision.settings), self.reward_folder(revision.reward_version))
        )
        if not settings.method.needs.model:
            return settings
        settings = with_map_in(settings, self.folder)
        created = next(entry for entry in self.entries if "settings" in entry)
        date = settings.data.date or migrations.date_begun(created)
        commits = self.commits or migrations.commits_by_digest(self.digests, settings)
        samplings = (each.settings.method.sampling for each in self.revisions if each.settings.method.scores_samples)
        first = next(({key: getattr(each, key) for key in SAMPLING_KEYS} for each in samplings), {})
        return changed(settings, {"data.date": date, "commits": commits, "first_sampling": first})

    def success_candidates(self) -> Candidates:
        """Among its latest rewards."""
        return success_candidates(with_reward_folder(self.settings, self.reward_folder(self.revision.reward_version)))

    def revision_with(self, reward_version: int | None) -> Revision:
        return next((each for each in self.revisions[::-1] if each.reward_version == reward_version), self.revision)

    def reward_definitions(self, version: int | None) -> dict[str, object]:
        """By name. Two are equal only if they give the same scores."""
        revision = self.revision_with(version)
        if (version := revision.reward_version) not in self._definitions:
            code, settings = digest(read_folder(self.reward_folder(version))), revision.settings
            self._definitions[version] = {
                reward.name: (reward.model_dump(exclude={"weight", "timeout", "retries"}), reward.file and code)
                for reward in settings.rewards
            } | ({REWARD_MODEL: settings.reward_model} if settings.reward_model else {})
        return self._definitions[version]

    def with_verdicts(self, settings: Settings) -> Settings:
        """Settings whose judges use this session's verdicts, and add to them."""
        return settings.model_copy(update={"session_folder": str(self.folder)})

    def groups(self, step: int) -> list[Group]:
        return [Group.from_json(row) for row in self.rollouts.at(step)]

    def held_out_groups(self, step: int) -> list[Group]:
        return [Group.from_json(row) for row in self.held_out.at(step)]

    def evaluation_rows(self) -> Iterator[Row]:
        return map(self.with_success, self.evaluations.rows())

    def with_success(self, figures: Row) -> Row:
        return migrations.with_success(figures, self.revision_with(figures.get("reward_version")).settings)

    def image_paths(self, group: Group) -> list[Path]:
        """Always inside the session, whatever the log of someone else's says."""
        return [self.images_folder / Path(name).name for name in group.images]

    @property
    def training_rows(self) -> int:
        """How many there are to train on, or 0 if no run has said."""
        return next((entry["rows"] for entry in reversed(self.entries) if "rows" in entry), 0)

    def has_saved_adapter(self) -> bool:
        """Of the last step."""
        return (entry := self.last_entry("exported")) is not None and entry["step"] == self.steps_done

    def metrics_with_evaluations(self) -> Iterator[Row]:
        evaluations = {row.pop("step"): row for row in self.evaluation_rows()}
        for row in self.metrics.rows():
            yield row | ({"eval": evaluations[row["step"]]} if row["step"] in evaluations else {})

    def status(self) -> Status:
        last = next((entry for entry in reversed(self.entries) if "state" in entry), None)
        if last is None:
            return Status(RunState.READY)
        state = RunState(last["state"])
        if state is RunState.TRAINING and not self.is_locked():
            return Status(RunState.CRASHED, "its process ended without saving: it was killed, or ran out of memory")
        if state is RunState.FINISHED and self.steps_done < self.settings.train.steps:
            return Status(RunState.READY, "train.steps was raised")
        return Status(state, last.get("reason", ""))

    def is_locked(self) -> bool:
        """The system drops a dead process's lock."""
        if not self.folder.is_dir():  # Taking the lock would make the folder again.
            return False
        try:
            with FileLock(self.lock_path, blocking=False):
                return False
        except Timeout:
            return True
        except OSError:  # Someone else's session, or a read-only disk.
            return False

    def _parse_journal(self) -> _Journal:
        size, source = self.journal.size(), str(self.journal.path)
        if self._parsed is None or size != self._parsed.size:
            entries = list(self.journal.rows())
            stored = [entry for entry in entries if "settings" in entry]
            if not stored:
                raise InputError(f"{self.folder} is not a session: its journal.jsonl is missing or empty.")
            try:
                if any(entry["settings"]["format"] > FORMAT for entry in stored):
                    raise InputError(f"{self.folder} has a newer format than this Tiller reads. Upgrade Tiller.")
                migration = migrations.Migration(entries, self.rollouts, self.held_out, source)
                current = [entry | {"settings": migration.settings(entry["settings"])} for entry in stored]
                self._parsed = _Journal(
                    size, entries, [Revision.from_entry(each, source) for each in current], migration
                )
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{source}: a line with settings is damaged ({error}). Mend or remove it.") from error
        return self._parsed
