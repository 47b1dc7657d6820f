"""What got worse: a checkpoint beside its base model, on the general check and on the user's own prompts."""

from collections.abc import Sequence

from engine.core.control import Control
from engine.core.errors import Message
from engine.core.records import Metrics, RawPrompt
from engine.data.fingerprints import file_digest
from engine.general.cache import cached
from engine.general.prompts import CHECK_FILE, UNREADABLE
from sessions.editing.inputs import check_models
from sessions.store.session import Session

_BLOCKS, _BLOCK_BYTES = 256, 1 << 18


def check_general(
    session: Session, control: Control, step: int | None = None, prompts: Sequence[RawPrompt] = ()
) -> Metrics:
    """Where the check cannot run, `problem` says why, and `worse` is None. `own` has the replies to `prompts`."""
    settings = session.engine_settings(session.revision)
    if not (settings.method.needs.model and settings.method.writes):
        problem = Message("What {method} trains does not answer prompts.", method=settings.method.name)
        return {"problem": problem, "worse": None, "own": []}
    step = session.checkpoints.require(step)
    check_models(session)

    def check() -> Metrics:
        from engine.training.keeping import check_state  # Loads MLX.

        return check_state(settings, session.checkpoints.load(step), prompts, control)

    paths = [*session.checkpoints.files(step), CHECK_FILE, *sorted(CHECK_FILE.parent.glob("*.py"))]
    files = [file_digest(path, _BLOCKS, _BLOCK_BYTES) for path in paths]
    key = [files, settings.model.model_dump(), settings.lora.model_dump(), settings.model_revision, session.digests]
    result: Metrics = cached([*key, prompts], check)
    if "worse" not in result:
        return {"problem": UNREADABLE, "worse": None} | result
    return {"problem": None, "written_by": "a model"} | result
