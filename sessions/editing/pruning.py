"""Frees the disk: a run's checkpoints but the last and the best, and the caches that no session uses."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from engine.core.errors import InputError
from engine.core.records import Metrics
from engine.host.partials import partial_of
from sessions.store.caches import unused_caches
from sessions.store.home import all_sessions, find_run, parent_of
from sessions.store.recovery import recovery_step
from sessions.store.scores import best_step
from sessions.store.session import Session
from sessions.store.sweep import sessions_of
from sessions.store.writer import Writer


@dataclass(frozen=True)
class RunPlan:
    """`kept` says why each step stays. A run that is left as it is has a `reason`."""

    session: Session
    kept: dict[int, str] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    reason: str = ""

    @property
    def folders(self) -> list[Path]:
        return [self.session.checkpoints.path(step) for step in self.dropped]


@dataclass(frozen=True)
class Plan:
    runs: list[RunPlan]
    caches: list[Path]
    # In bytes.
    freed: int

    def to_json(self) -> Metrics:
        runs = [
            {"name": run.session.name, "kept": list(run.kept), "dropped": run.dropped, "reason": run.reason or None}
            for run in self.runs
        ]
        return {"runs": runs, "caches": list(map(str, self.caches)), "freed": self.freed}


def plan_pruning(names: Sequence[str]) -> Plan:
    """Of those sessions and sweeps, or with none of all. It deletes nothing."""
    named = {each.folder: each for name in names for each in sessions_of(find_run(name))}
    sessions = list(named.values()) if names else all_sessions()
    runs = [RunPlan(each, reason="it is live") if each.is_locked() else _plan_for(each) for each in sessions]
    caches = unused_caches([*all_sessions(), *sessions])
    return Plan(runs, caches, bytes_freed([*(folder for run in runs for folder in run.folders), *caches]))


def prune(plan: Plan) -> Plan:
    """What it did. That is less than was planned where a run has begun or gone on since."""
    runs, freed = [], 0
    for run in plan.runs:
        try:
            with Writer(run.session) if run.dropped else contextlib.nullcontext():
                done = _still_to_do(run)
                freed += bytes_freed(done.folders)
                if done.dropped:
                    run.session.checkpoints.drop(done.dropped)
        except (InputError, OSError) as error:
            done = RunPlan(run.session, reason=str(error))
        runs.append(done)
    unused = unused_caches([*all_sessions(), *(run.session for run in plan.runs)])
    caches = [path for path in plan.caches if path in unused]
    freed += bytes_freed(caches)
    for path in caches:
        with partial_of(path) as hidden:  # A crash cannot leave half of it under its own name.
            path.rename(hidden)
    return Plan(runs, caches, freed)


def bytes_freed(paths: list[Path]) -> int:
    """A fork shares files with its parent, and such a file is freed only with its last name."""
    found = [each for path in paths for each in _files_in(path)]
    names = Counter((each.st_dev, each.st_ino) for each in found)
    files = {(each.st_dev, each.st_ino): each for each in found}
    return sum(each.st_size for file, each in files.items() if names[file] >= each.st_nlink)


def _still_to_do(planned: RunPlan) -> RunPlan:
    now = _plan_for(planned.session) if planned.dropped else planned
    return replace(now, dropped=[step for step in planned.dropped if step in now.dropped])


def _plan_for(session: Session) -> RunPlan:
    if not (steps := session.checkpoints.steps()):
        return RunPlan(session)
    try:
        reasons = dict.fromkeys(_fork_points(session), "fork point")
        reasons |= dict.fromkeys(_best_whole(session), "best")
        # If the newest is damaged, the run resumes from an earlier one.
        reasons |= {recovery_step(session) or 0: "last whole", steps[-1]: "last"}
    except (InputError, OSError) as error:
        return RunPlan(session, reason=str(error))
    kept = {step: reasons[step] for step in steps if step in reasons}
    return RunPlan(session, kept, [step for step in steps if step not in kept])


def _best_whole(session: Session) -> list[int]:
    if (best := best_step(session)) is not None and not session.checkpoints.is_whole(best):
        raise InputError(f"its best checkpoint, of step {best}, is damaged")
    return [] if best is None else [best]


def _fork_points(session: Session) -> set[int]:
    """Those that a report shows as stages: its own, and those of its forks that have lost their copies."""
    points = set(_ancestry(session))
    for other in all_sessions():
        if (parent := parent_of(other)) and parent.folder == session.folder:
            points |= set(islice(_ancestry(other), 1)) - set(other.checkpoints.steps())
    return points - {0}


def _ancestry(session: Session) -> Iterator[int]:
    with contextlib.suppress(InputError, OSError):
        for _, step in session.ancestry():
            yield step


def _files_in(path: Path) -> Iterator[os.stat_result]:
    for each in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
        with contextlib.suppress(OSError):
            if each.is_symlink() or each.is_file():
                yield each.lstat()
