"""Runs that start from another which has yet to finish, as GRPO does from the SFT before it in a queue.

The later session is made at once, and its journal says what it waits for. It takes up the result as it first loads.
"""

import contextlib
from dataclasses import replace

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.settings.keys import Changes
from engine.settings.loading import changed
from sessions.editing.earlier_runs import adapter_of
from sessions.store.home import all_sessions, command_on, reference_to, session_referred_to
from sessions.store.logs import Row
from sessions.store.revisions import Proposal
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import Writer

_WAITS, _TAKEN_UP = "waits_for", "started_from"


def wait_for(run: Run, earlier: dict[str, Session]) -> None:
    """`earlier` is by the setting that is to hold its result."""
    for session in sessions_of(run) if earlier else []:
        with Writer(session) as writer:
            writer.record(_WAITS, runs={key: reference_to(each) for key, each in earlier.items()})


def take_up_earlier_runs(writer: Writer, control: Control) -> None:
    session, changes = writer.session, Changes()
    for key, reference in _awaited(session).items():
        if (earlier := session_referred_to(reference)) is None:
            raise InputError(f"{key}: {session.name} starts from {reference['run']}, which is gone. Run both again.")
        if earlier.status().state is not RunState.FINISHED:
            raise InputError(
                f"{key}: {session.name} starts from {earlier.name}, which has not finished. "
                f"Go on with both: {command_on(earlier, 'resume')}"
            )
        changes[key] = str(adapter_of(earlier, key))
        control.emit(Notice(f"{key} is {earlier.name} at step {earlier.steps_done}."))
    if changes:
        revision = replace(session.revision, first_step=0, settings=changed(session.settings, changes))
        writer.commit(Proposal(revision, session.reward_code(), changes, []), _TAKEN_UP)


def awaited_by(run: Run) -> list[Session]:
    """Those that have to finish before it can begin."""
    found = (session_referred_to(each) for session in sessions_of(run) for each in _awaited(session).values())
    return [each for each in found if each and each.status().state is not RunState.FINISHED]


def waiting_for(run: Run) -> list[Run]:
    """Those that are to start from it, the oldest first."""
    identities, waiting = {session.identity for session in sessions_of(run)}, list[Run]()
    for session in reversed(all_sessions()):
        with contextlib.suppress(InputError, OSError):
            if any(each["identity"] in identities for each in _awaited(session).values()):
                waiting.append(Sweep.around(session) or session)
    return waiting


def in_their_chains(runs: list[Run]) -> list[Run]:
    """In the order to train them: each after what it waits for, and then whatever waits for them."""
    ordered, seen = list[Run](), set[object]()

    def add(run: Run) -> None:
        if run.folder not in seen:
            seen.add(run.folder)
            for earlier in awaited_by(run):
                add(earlier)
            ordered.append(run)

    for run in runs:
        add(run)
    for run in ordered:  # It grows meanwhile.
        for later in waiting_for(run):
            add(later)
    return ordered


def _awaited(session: Session) -> dict[str, Row]:
    entry = session.last_entry(_WAITS)
    return entry["runs"] if entry and not session.last_entry(_TAKEN_UP) else {}
