"""Takes a session back to the last step at which its checkpoint and its logs are all whole."""

from engine.core.errors import InputError
from sessions.store.logs import Row
from sessions.store.session import Session


def logged_by(session: Session, step: int) -> Row:
    """What a checkpoint notes of the logs, to tell later whether they were cut short."""
    evaluated = [row["step"] for row in session.evaluations.rows() if row["step"] < step]
    return {"groups": sum(1 for _ in session.rollouts.at(step)), "evaluated": max(evaluated, default=-1)}


def recovery_step(session: Session) -> int | None:
    """The step that `recover` would go back to. It changes nothing."""
    logged, steps = session.steps_done, session.checkpoints.steps()
    usable = next((step for step in reversed(steps) if step <= logged and _is_usable(session, step)), None)
    if usable is None and logged:
        raise InputError(
            f"{session.checkpoints.folder} holds no whole checkpoint to resume from. Restore it from a copy."
        )
    return usable


def recover(session: Session, usable: int | None) -> list[str]:
    """Goes back to `usable`, deleting nothing, and says what that took. Only the holder of the session's lock may."""
    checkpoints, logged = session.checkpoints, session.steps_done
    notes = []
    for step in checkpoints.steps():
        if usable is None or step > usable:
            checkpoints.set_aside(step)
            notes.append(f"The checkpoint or log of step {step} is damaged, so that checkpoint was set aside.")
    notes += [
        f"The last line of {log.path.name} was torn, and was dropped."
        for log in (session.journal, *session.step_logs)
        if log.drop_torn_line()
    ]
    copies = [copy for log in session.step_logs if (copy := log.set_aside_after(usable or 0))]
    if logged > (usable or 0):
        kept = f" Their logs are kept in {copies[0].parent}." if copies else ""
        notes.append(
            f"Going back from step {logged} to the checkpoint at step {usable}, to redo the steps between.{kept}"
        )
    if usable and not session.metrics.size():
        notes.append(f"{session.metrics.path.name} is empty or gone, so the curves begin again after step {usable}.")
    return notes


def _is_usable(session: Session, step: int) -> bool:
    """A log that is empty or gone was cleared on purpose, perhaps to make room, and is not made again."""
    if not session.checkpoints.is_whole(step):
        return False
    noted, present = session.checkpoints.logged(step), logged_by(session, step)
    logs = {"groups": session.rollouts, "evaluated": session.evaluations}
    return all(present[name] >= noted.get(name, -1) or not log.size() for name, log in logs.items())
