"""The models that a result came through: the base, and each run or fork that training went on from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine.core.records import Metrics
from engine.settings import Settings
from sessions.editing.earlier_runs import origin_of
from sessions.store.session import Session


@dataclass(frozen=True)
class Stage:
    """The weights that `owner` had at `checkpoint`, or with no owner the bare model. `name` and `step` label them."""

    kind: Literal["base", "earlier", "result"]
    name: str
    step: int | None = None
    owner: Session | None = None
    checkpoint: int = 0

    def in_place_of_model(self, settings: Settings) -> Settings:
        """The settings, changed so that this stage's checkpoint fits them."""
        own = self.owner.engine_settings(self.owner.revision) if self.owner else None
        model = settings.model.model_copy(update={"adapter": own and own.model.adapter})
        return settings.model_copy(update={"model": model, "lora": (own or settings).lora})

    def to_json(self) -> Metrics:
        return {"kind": self.kind, "name": self.name, "step": self.step}


def stages_of(session: Session, step: int) -> list[Stage]:
    """From the base to the result. A stage whose weights are gone is left out."""
    stages, run = [Stage("result", session.name, step, session, step)], session
    while True:
        stages += _fork_points(run, step)
        if not (adapter := run.settings.model.adapter) or not Path(adapter).is_dir():
            break
        origin = origin_of(run)
        name, its_step = (origin.name, origin.step) if origin else (Path(adapter).name, None)
        stages.append(Stage("earlier", name, its_step, run))
        if not (origin and origin.session):
            break
        run, step = origin.session, origin.step
    owner = None if session.settings.model.adapter else session
    return [Stage("base", Path(session.settings.model.name).name, owner=owner), *reversed(stages)]


def _fork_points(session: Session, step: int) -> list[Stage]:
    """The latest first. A fork has its own copies of the earlier checkpoints, until it prunes them."""
    stages = []
    for run, forked_at in session.ancestry():
        holder = next((each for each in (session, run) if each.checkpoints.is_whole(forked_at)), None)
        if holder and 0 < forked_at < step:
            stages.append(Stage("earlier", run.name, forked_at, holder, forked_at))
        step = min(step, forked_at)
    return stages
