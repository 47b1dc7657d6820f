"""Joins `engine.general` to training: the replay in each update, and the check of a policy or of a checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property

import mlx.core as mx

from engine.core.control import Control, Unshown
from engine.core.events import Notice, Progress
from engine.core.records import Metrics, RawPrompt, finite
from engine.core.state import State
from engine.general.base import Base
from engine.general.check import run_check, side_by_side
from engine.general.drift import kl_BT, plan
from engine.general.prompts import UNREADABLE
from engine.general.replay import Replay, Schedule, tokens_in
from engine.learners.batch import Batch, LossOutput
from engine.models.load import load_policy
from engine.models.policy import Policy
from engine.settings import Settings
from engine.tokens.micro_batch import MicroBatch
from engine.training.gradients import Gradient, LossScaler, accumulate
from engine.training.optimizer import Optimizer


class Keeper:
    """A trainer's. It does nothing unless `train.replay` or `train.general_check` is set."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._schedule = policy, Schedule()
        self.prepare_for(policy.settings)

    def prepare_for(self, settings: Settings) -> None:
        """A replay that cannot work is refused before any step is made."""
        if settings.train.replay:
            self._replay.check_prompts()

    @cached_property
    def _base(self) -> Base:
        return Base(self._policy)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._base)

    def add_replay(self, gradient: Gradient, batch: Batch, scaler: LossScaler | None, control: Control) -> Metrics:
        """Adds that of the mean KL from the base, over any replies that are due. The loss stays the method's own.

        It counts once for each update that saved up for it, so that the pull is the same whatever the size of a step.
        """
        policy = self._policy
        if not (share := policy.settings.train.replay):
            return {}
        due, updates = self._replay.take(self._schedule, share * tokens_in(batch.sequences), control)
        self._base.release()
        if not due:
            return {}
        tokens = sum(len(each.reply) for each in due)

        def loss(part: MicroBatch) -> LossOutput:
            return LossOutput(updates * kl_BT(policy, part).sum() / tokens)

        own = accumulate(policy, plan(policy, control.ranks.own(due)), loss, Unshown(control), scaler=scaler)
        for name, each in own.by_weight.items():
            gradient.by_weight[name] = gradient.by_weight[name] + each if name in gradient.by_weight else each
        mx.eval(gradient.by_weight)
        return {"replay_kl": finite(own.loss / updates), "replayed": len(due)}

    def check(self, control: Control) -> Metrics:
        """For an evaluation, which keeps the figures and not the replies."""
        if not self._policy.settings.train.general_check:
            return {}
        try:
            found = run_check(self._base, control)
        finally:
            self._base.release()
            control.emit(Progress(""))
        if found is None:
            control.emit(Notice(UNREADABLE))
            return {}
        general = {name: each for name, each in found.items() if name not in ("lost", "gained")}
        return {"general_accuracy": found["after"]["accuracy"]["value"], "general": general}

    def state(self) -> Metrics:
        return {"replay": asdict(self._schedule)} if self._schedule != Schedule() else {}

    def restore(self, values: Metrics) -> None:
        self._schedule = Schedule(**values.get("replay", {}))


def check_state(settings: Settings, state: State, prompts: Sequence[RawPrompt], control: Control) -> Metrics:
    """The general check, if the model can read it, and the replies to the user's `own` prompts. It needs no data."""
    settings = settings.model_copy(update={"train": settings.train.model_copy(update={"general_check": True})})
    policy = load_policy(settings, control, with_images=state.values.get("with_images", False))
    Optimizer(policy).restore(state)
    base = Base(policy)
    with policy.arithmetic():
        return {"own": side_by_side(base, prompts, control)} | (run_check(base, control) or {})
