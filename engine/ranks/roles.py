"""Rank 0 has the session, and leads. The others hold a trainer each, and do as it says."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError, explain
from engine.core.events import Event
from engine.core.records import Metrics, Question, Rollout, StepResult
from engine.core.state import State
from engine.ranks.network import GivenUp, Network, RankLost
from engine.settings import Settings
from engine.settings.loading import validate
from engine.trainer import build_trainer, export_state
from engine.training.step import LanguageTrainer


class _Among(Control):
    def __init__(self, network: Network, control: Control) -> None:
        self.ranks, self._control = network, control

    def emit(self, event: Event) -> None:
        self._control.emit(event)

    def poll(self) -> None:
        self._control.poll()


class LeadingTrainer:
    """To its runner, a trainer like any other. The followers are brought level with it before they next work."""

    def __init__(self, network: Network, settings: Settings, control: Control) -> None:
        if not settings.method.needs.model:
            raise InputError(f"{settings.method.name} runs in one process. Start it without mlx.launch.")
        self._network, self._settings, self._is_ahead = network, settings, True
        with self._ordering({"do": "load", "settings": settings.to_document()}, control) as among:
            self._trainer = _load(settings, among)
        self.fingerprints, self.commits = self._trainer.fingerprints, self._trainer.commits
        self.rows, self.partition = self._trainer.rows, self._trainer.partition

    def step(self, control: Control) -> StepResult:
        with self._working("step", control) as among:
            return self._trainer.step(among)

    def evaluate(self, control: Control) -> Metrics | None:
        with self._working("evaluate", control) as among:
            return self._trainer.evaluate(among)

    def state(self) -> State:
        return self._trainer.state()

    def restore(self, state: State) -> None:
        self._is_ahead = True
        self._trainer.restore(state)

    def configure(self, settings: Settings) -> None:
        self._settings, self._is_ahead = settings, True
        self._trainer.configure(settings)

    def answer(self, question: Question, control: Control) -> list[Rollout]:
        return self._trainer.answer(question, control)

    def export(self, folder: Path) -> Metrics:
        return self._trainer.export(folder)

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        return export_state(settings, state, folder, control)

    def close(self) -> None:
        if self._network.is_stuck():  # The run is saved by now, and MLX would not let the process end.
            os.write(2, b"Another rank does not answer. The run is saved; go on with `tiller resume`.\n")
            os._exit(1)
        self._trainer.close()

    @contextmanager
    def _working(self, work: str, control: Control) -> Iterator[Control]:
        if self._is_ahead:
            state = self.state()
            order = {"do": "level", "settings": self._settings.to_document(), "values": state.values}
            with self._ordering(order, control):
                self._network.first_ranks_arrays(state.arrays)
            self._is_ahead = False
        with self._ordering({"do": work}, control) as among:
            yield among

    @contextmanager
    def _ordering(self, order: dict[str, Any], control: Control) -> Iterator[Control]:
        self._network.poll = control.poll
        try:
            self._network.exchange(order)
            yield _Among(self._network, control)
        except BaseException:
            self._is_ahead = True
            self._network.give_up("it left the step")
            raise


@contextmanager
def leading(network: Network) -> Iterator[Callable[[Settings, Control], LeadingTrainer]]:
    try:
        yield lambda settings, control: LeadingTrainer(network, settings, control)
    finally:
        network.close({"do": "end"})


def follow(network: Network) -> None:
    """Until rank 0 has no more to do."""
    follower = _Follower(network)
    while True:
        try:
            order = network.exchange(None)[0]
            if order["do"] == "end":
                break
            follower.obey(order)
        except GivenUp:
            continue
        except RankLost:
            raise
        except Exception as error:
            network.give_up(explain(error))
    network.close()


class _Follower:
    def __init__(self, network: Network) -> None:
        self._network, self._control = network, _Among(network, Control())
        self._trainer: LanguageTrainer | None = None

    def obey(self, order: dict[str, Any]) -> None:
        if order["do"] == "load":
            self._trainer = None  # A sweep's last model goes before its next one comes.
            self._trainer = _load(validate(order["settings"]), self._control)
        elif self._trainer and order["do"] == "level":
            arrays = self._network.first_ranks_arrays(self._trainer.state().arrays)
            self._trainer.configure(validate(order["settings"]))
            self._trainer.restore(State(arrays, order["values"]))
        elif self._trainer:
            (self._trainer.step if order["do"] == "step" else self._trainer.evaluate)(self._control)


def _load(settings: Settings, control: Control) -> LanguageTrainer:
    trainer = build_trainer(settings, control)
    assert isinstance(trainer, LanguageTrainer)
    try:
        first, *others = control.ranks.exchange(trainer.fingerprints)
        for rank, theirs in enumerate(others, 1):
            for key, parts in first.items() if not control.ranks.rank else ():
                if any(theirs[key].get(part, digest) != digest for part, digest in parts.items()):
                    raise InputError(f"{key}: rank {rank}'s copy differs from rank 0's. Give every machine the same.")
    except BaseException:
        trainer.close()
        raise
    return trainer
