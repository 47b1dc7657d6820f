"""Rank 0 has the session, and leads. The others hold a trainer each, and do as it says."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.core.control import Control, Relay
from engine.core.errors import InputError, explain
from engine.core.records import Metrics, StepResult
from engine.core.state import State
from engine.ranks.network import GivenUp, Network, RankLost
from engine.settings import Settings
from engine.settings.loading import validate
from engine.training.step import LanguageTrainer


class _Among(Relay):
    def __init__(self, network: Network, control: Control) -> None:
        super().__init__(control)
        self.ranks = network


class LeadingTrainer(LanguageTrainer):
    """To its runner, a trainer like any other. The followers are brought level with it before they next work."""

    def __init__(self, network: Network, settings: Settings, control: Control) -> None:
        if not settings.method.needs.model:
            raise InputError(f"{settings.method.name} runs in one process. Start it without mlx.launch.")
        self._network, self._is_ahead = network, True
        with self._ordering({"do": "load", "settings": settings.to_document()}, control) as among:
            super().__init__(settings, among)
            _compare_inputs(self, among)

    def step(self, control: Control) -> StepResult:
        with self._working("step", control) as among:
            return super().step(among)

    def evaluate(self, control: Control) -> Metrics | None:
        with self._working("evaluate", control) as among:
            return super().evaluate(among)

    def restore(self, state: State) -> None:
        self._is_ahead = True
        super().restore(state)

    def configure(self, settings: Settings) -> None:
        self._is_ahead = True
        super().configure(settings)

    def close(self) -> None:
        if self._network.is_stuck():  # The run is saved by now, and MLX would not let the process end.
            os.write(2, b"Another rank does not answer. The run is saved; go on with `tiller resume`.\n")
            os._exit(1)
        super().close()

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
    control, trainer = _Among(network, Control()), None
    while True:
        try:
            order = network.exchange(None)[0]
            if order["do"] == "end":
                break
            if order["do"] == "load":
                trainer = None  # A sweep's last model goes before its next one comes.
                trainer = _compare_inputs(LanguageTrainer(validate(order["settings"]), control), control)
            elif trainer and order["do"] == "level":
                arrays = network.first_ranks_arrays({})
                trainer.configure(validate(order["settings"]))
                trainer.restore(State(arrays, order["values"]))
            elif trainer:
                (trainer.step if order["do"] == "step" else trainer.evaluate)(control)
        except GivenUp:
            continue
        except RankLost:
            raise
        except Exception as error:
            network.give_up(explain(error))
    network.close()


def _compare_inputs(trainer: LanguageTrainer, control: Control) -> LanguageTrainer:
    """It is closed if the ranks have different data or models."""
    try:
        first, *others = control.ranks.exchange(trainer.fingerprints)
        for rank, theirs in enumerate(others, 1):
            for key, parts in first.items() if not control.ranks.rank else ():
                if any(theirs[key].get(part, digest) != digest for part, digest in parts.items()):
                    raise InputError(f"{key}: rank {rank}'s copy differs from rank 0's. Give every machine the same.")
    except BaseException:
        LanguageTrainer.close(trainer)  # The leader's own `close` is for the end of a run that has been saved.
        raise
    return trainer
