"""The contract between a trainer and whatever drives it. MLX is imported only once it is needed."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Protocol, runtime_checkable

from engine.core.control import Control
from engine.core.records import Metrics, Question, Rollout, StepResult
from engine.core.state import State
from engine.data.fingerprints import Fingerprints
from engine.settings import Settings
from engine.settings.partition import Partition


class Trainer(Protocol):
    def __init__(self, settings: Settings, control: Control) -> None: ...

    def step(self, control: Control) -> StepResult:
        """Train one step. If this raises, `restore` the earlier state before going on."""

    def evaluate(self, control: Control) -> Metrics | None:
        """Held-out figures, or None when nothing is held out. The state does not change."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...

    def configure(self, settings: Settings) -> None:
        """Use these settings from the next step on. They differ in live settings only."""

    def export(self, folder: Path) -> Metrics:
        """Write what has been learned to `folder`, check it by loading it back, and describe it."""

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        """As `export`, from a stored state. It needs no data."""

    def close(self) -> None: ...


@runtime_checkable
class Answering(Protocol):
    """A trainer whose model can be given a prompt."""

    def answer(self, question: Question, control: Control) -> list[Rollout]:
        """As the policy is now, and as it began. The state does not change."""


@runtime_checkable
class Fingerprinted(Protocol):
    """A trainer that reads data or models which a session does not hold."""

    fingerprints: Fingerprints
    # Of what came from the hub, as `Settings.commits` holds them.
    commits: dict[str, str]
    # How many there are to train on.
    rows: int
    partition: Partition


Build = Callable[[Settings, Control], Trainer]


def build_trainer(settings: Settings, control: Control) -> Trainer:
    return _class_for(settings)(settings, control)


def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
    return _class_for(settings).export_state(settings, state, folder, control)


def fuse_state(
    settings: Settings, state: State, folder: Path, control: Control, precision: str | None = None
) -> Metrics:
    """As `export_state`, but always a whole model."""
    from engine.training.step import stored_export

    return stored_export(settings, state, folder, control).as_whole_model(precision)


def export_state_for_ollama(
    settings: Settings, state: State, folder: Path, control: Control, precision: str | None = None
) -> Metrics:
    from engine.training.step import stored_export

    return stored_export(settings, state, folder, control).as_ollama(precision)


def export_state_for_peft(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
    from engine.training.step import stored_export

    return stored_export(settings, state, folder, control).as_peft()


def _class_for(settings: Settings) -> type[Trainer]:
    trainer: type[Trainer] = resolve_name(settings.method.trainer)  # The model libraries take seconds to import.
    return trainer
