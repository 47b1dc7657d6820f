"""The table's usual order: a sweep's sessions beneath it, and each fork beneath its parent."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from engine.core.errors import InputError
from sessions.store.home import parent_of
from sessions.store.session import Session
from sessions.store.sweep import Run, Sweep


def in_lineage(sessions: list[Session]) -> list[tuple[Run, str]]:
    """With labels. A family stands where its most recently active member would."""
    known = {session.folder: session for session in sessions}
    runs: dict[Path, Run] = {}
    for session in sessions:
        if (sweep := Sweep.around(session)) and sweep.folder not in runs:
            with contextlib.suppress(InputError, OSError):  # Its sessions are listed even so.
                runs |= {each.folder: known[each.folder] for each in sweep.sessions if each.folder in known}
                runs[sweep.folder] = sweep
        runs.setdefault(session.folder, session)
    above: dict[Path, Path] = {}
    beneath: dict[Path, list[Run]] = defaultdict(list)

    def top_of(folder: Path) -> Path:
        return top_of(above[folder]) if folder in above else folder

    for folder, run in runs.items():
        parent = (Sweep.around(run) or parent_of(run)) if isinstance(run, Session) else None
        # A parent's folder may since have been taken by a fork of its own fork.
        if parent and parent.folder in runs and top_of(parent.folder) != folder:
            above[folder] = parent.folder
            beneath[parent.folder].append(run)

    def family(run: Run, depth: int, prefix: str) -> Iterator[tuple[Run, str]]:
        is_fork = depth and isinstance(run, Session) and not run.is_in_sweep
        yield run, " " * (depth - is_fork) + "↳" * is_fork + run.folder.name.removeprefix(prefix)
        for child in beneath[run.folder]:
            yield from family(child, depth + 1, f"{run.folder.name}-")

    return [line for top in dict.fromkeys(map(top_of, runs)) for line in family(runs[top], 0, "")]
