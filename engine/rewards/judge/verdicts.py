"""Keeps verdicts by a digest of what was asked, so that nothing is asked twice."""

import hashlib
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from engine.rewards.judge.questions import Unfinished, Verdict
from engine.settings.judge import VERDICTS_FILE

# A step, the trial of an edit and a preview may all want one verdict at the same moment.
_BEING_ASKED: "WeakValueDictionary[tuple[Path | None, str], threading.Lock]" = WeakValueDictionary()
_GUARD = threading.Lock()


def digest_of(asked: object) -> str:
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:32]


class Verdicts:
    """Other processes may add to the file. Where there is none, or it cannot be written, they last as long as this."""

    def __init__(self, session_folder: str | None) -> None:
        self.path = Path(session_folder, VERDICTS_FILE) if session_folder else None
        self._known: dict[str, Verdict] = {}
        self._commits: dict[str, str] = {}
        self._read_to, self._lock = 0, threading.Lock()

    def get(self, digest: str) -> Verdict | None:
        if digest not in self._known:
            self._catch_up()
        return self._known.get(digest)

    def get_or_ask(self, digest: str, ask: Callable[[], Verdict]) -> Verdict:
        with _GUARD:
            turn = _BEING_ASKED.setdefault((self.path, digest), threading.Lock())
        with turn:
            if (verdict := self.get(digest)) is None:
                verdict = ask()
                if not isinstance(verdict, Unfinished):
                    self._known[digest] = verdict
                    self._append({"digest": digest, **verdict._asdict()})
            return verdict

    def forget(self, digests: list[str]) -> None:
        self._catch_up()
        self._take(row := {"forget": digests})
        self._append(row)

    def commit_of(self, model: str) -> str | None:
        """The one that a model from the hub had when it first judged for this session."""
        self._catch_up()
        return self._commits.get(model)

    def pin(self, model: str, commit: str) -> None:
        if self.commit_of(model) is None:
            self._commits[model] = commit
            self._append({"model": model, "commit": commit})

    def _append(self, row: dict[str, Any]) -> None:
        if self.path:
            with self._lock, suppress(OSError), self.path.open("a+b", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
                file.write(b"\n" + line if is_torn else line)

    def _catch_up(self) -> None:
        if self.path:
            with self._lock, suppress(OSError), self.path.open("rb") as file:
                file.seek(self._read_to)
                while (line := file.readline()).endswith(b"\n"):
                    self._read_to += len(line)
                    with suppress(ValueError, RecursionError):  # A damaged line only costs its question again.
                        self._take(json.loads(line))

    def _take(self, row: object) -> None:
        match row:
            case {"digest": str(digest), "score": None | float() as score, "reason": str(reason)}:
                if score is None or 0 <= score <= 1:
                    self._known.setdefault(digest, Verdict(score, reason))
            case {"forget": list(digests)}:
                for digest in digests:
                    self._known.pop(str(digest), None)
            case {"model": str(model), "commit": str(commit)}:
                self._commits.setdefault(model, commit)
