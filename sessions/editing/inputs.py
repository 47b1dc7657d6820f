"""Notices data and models that are not what a session was trained with. Their digests are in its journal."""

from pathlib import Path

from engine.core.commands import command
from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.fingerprints import Fingerprints, folder_fingerprints, stored_folder
from engine.settings import ModelSettings
from engine.settings.keys import OTHER_MODELS, Changes, flatten
from engine.trainer import Fingerprinted, Trainer
from sessions.editing.partitions import partition_after, with_partition
from sessions.store.session import Session
from sessions.store.writer import Writer

_LOCATIONS = ("model.name", "model.adapter", "data.source", "data.eval_source", *OTHER_MODELS)


def changed_inputs(session: Session, inputs: Fingerprints) -> str:
    """In sentences; empty if nothing has changed."""
    recorded, named, sentences = session.digests, flatten(session.settings.to_document()), []
    named["data.source"] = session.settings.data.label
    for key, parts in inputs.items():
        before = recorded.get(key, parts)
        # A file that is only new may be one that another program fetched into the hub's cache.
        if differing := [part for part in before if before[part] != parts.get(part)]:
            sentences.append(f"{key}: {named[key]} has changed since the run began (in {', '.join(differing)}).")
    return " ".join(sentences)


def check_inputs(writer: Writer, trainer: Trainer, control: Control) -> None:
    """Record those that are new, and refuse those that have changed."""
    session = writer.session
    if not isinstance(trainer, Fingerprinted):
        return
    digests, commits, partition = trainer.fingerprints, trainer.commits, trainer.partition
    if changes := changed_inputs(session, digests):
        raise InputError(f"{changes} The run would not go on as it would have. {_remedy(session)}")
    if session.migration.is_pending:
        _check_rows_are_read_alike(session, control)
        writer.complete_migration()
    is_new = digests.keys() - session.digests.keys() or commits.keys() - session.commits.keys()
    if is_new or partition != partition_after(session, {}):
        writer.record(
            "inputs",
            step=session.steps_done,
            digests=digests,
            commits=commits,
            rows=trainer.rows,
            partition=partition.model_dump(exclude_defaults=True),
        )


def check_models(session: Session) -> None:
    """Refuses a base model or a starting adapter that is not the one trained on. The hub's are pinned to a commit."""
    model = session.engine_settings(session.revision).model
    folders = {"model.name": model.name, "model.adapter": model.adapter}
    found = {
        key: folder_fingerprints(stored_folder(ModelSettings(name=name), session.settings))
        for key, name in folders.items()
        if name and Path(name).is_absolute() and Path(name).is_dir()
    }
    if changes := changed_inputs(session, found):
        raise InputError(f"{changes} The checkpoints were trained on the earlier one. {_remedy(session)}")


def accept_changed_inputs(writer: Writer) -> None:
    if writer.session.migration.is_pending:
        writer.complete_migration()
    writer.record("inputs", step=writer.session.steps_done, digests={})


def inputs_kept(parent: Session, changes: Changes) -> Fingerprints:
    """Those that a fork with these changes still reads. Its model can only have moved."""
    replaced = {"data.source" if key.startswith("data.") or key == "method.name" else key for key in changes}
    return {key: each for key, each in parent.digests.items() if key.startswith("model.") or key not in replaced}


def is_relocation(session: Session, key: str, value: object) -> bool:
    """Whether this names the new place of something that has moved. Its digests are checked when it loads."""
    if key not in _LOCATIONS or not isinstance(value, str) or not Path(value).is_absolute():
        return False
    earlier = (Path(str(flatten(revision.settings.to_document()).get(key, ""))) for revision in session.revisions)
    return key.replace("eval_", "") in session.digests and any(
        path.is_absolute() and not path.exists() for path in earlier
    )


def _check_rows_are_read_alike(session: Session, control: Control) -> None:
    if not session.steps_done:
        return
    settings = with_partition(session, session.engine_settings(session.revision))
    if change := session.migration.describe_misreading(session.settings.data, settings, control):
        resume = command("tiller", "resume", session.folder, "--accept-changes")
        raise InputError(f"{change} The run would not go on as it would have. Go on all the same with: {resume}")


def _remedy(session: Session) -> str:
    resume = command("tiller", "resume", session.folder, "--accept-changes")
    return f"Put it back as it was, or go on all the same with: {resume}"
