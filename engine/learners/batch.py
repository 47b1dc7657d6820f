"""What passes between a step and its learner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

import mlx.core as mx

from engine.core.control import Control
from engine.core.records import Group, Metrics
from engine.methods.base import Method
from engine.models.load import Models
from engine.models.passes.decoding import Prefixes
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.sequences import TokenSequence
from engine.tokens.tasks import Task

Arrays = Mapping[str, mx.array]


@dataclass
class Batch:
    """Each task has a group, which is its stored record, and a sequence for each of that group's rollouts."""

    tasks: list[Task]
    groups: list[Group]
    sequences: list[list[TokenSequence]] = field(default_factory=list)
    # The sampler's, which are of no use once the weights change.
    prefixes: Prefixes = field(default_factory=dict)
    entropy: float | None = None
    # No update has been made yet, so the policy that sampled it is still the reference.
    is_of_reference: bool = False

    @property
    def trained_tokens(self) -> int:
        return sum(sequence.trained_tokens for group in self.sequences for sequence in group)


class LossOutput(NamedTuple):
    """A micro-batch's share of the step's loss. `aux` comes back in the update, and `fixed` in the micro-batch.

    A method that samples gives in `fixed` the log-probabilities of the step's first pass, as `old`.
    """

    loss: mx.array
    aux: Arrays = MappingProxyType({})
    fixed: Arrays = MappingProxyType({})


@dataclass(frozen=True)
class Update:
    """`aux` has an entry for each of this rank's micro-batches. With no `grad_norm`, the update was skipped."""

    loss: float | None
    aux: list[Arrays]
    grad_norm: float | None = None
    weight_change: float | None = 0.0


@dataclass
class Learner[OwnMethod: Method](ABC):
    """Made anew for each batch. It may write what it finds out on the batch's rollouts."""

    method: OwnMethod
    models: Models
    batch: Batch
    control: Control

    @abstractmethod
    def prepare(self) -> tuple[list[MicroBatch], int]:
        """Works out whatever needs no gradient, and gives this rank's micro-batches and the number of updates."""

    @abstractmethod
    def loss(self, part: MicroBatch) -> LossOutput: ...

    @abstractmethod
    def report(self, parts: list[MicroBatch], updates: list[Update]) -> Metrics:
        """The metrics that cannot be read from the groups."""
