"""The GSPO lab: one frozen batch of four responses, small enough to follow by hand. GRPO learns beside it.

A policy is two independent binary decisions. Step 1 measures it untouched, and each later step updates it first.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

import mlx.core as mx

from engine.core.control import Control
from engine.core.errors import InputError, RewardError, TillerError
from engine.core.records import Group, Metrics, Rollout, StepResult
from engine.core.state import State
from engine.host.device import double_precision
from engine.methods.advantages import group_advantages
from engine.methods.catalogue import METHODS
from engine.methods.gspo_lab import GspoLab
from engine.objectives.group import GroupInputs, GroupLoss, TokenCounts
from engine.rewards.scorer import Scorer
from engine.settings import Settings

RESPONSES = ("00", "01", "10", "11")
_BITS = [[int(bit) for bit in response] for response in RESPONSES]
_SAMPLED_LOGPROB = math.log(0.5)
# A row for each decision, with the logits of 0 and of 1.
Logits = list[list[float]]


class LabTrainer:
    def __init__(self, settings: Settings, control: Control) -> None:
        self._settings, self._scorer = settings, Scorer(settings)
        self._logits: dict[str, Logits] = {name: [[0.0, 0.0], [0.0, 0.0]] for name in ("gspo", "grpo")}
        self._rows: list[Metrics] = []
        try:
            self._scorer.load(control)
        except RewardError as error:
            self.close()
            raise InputError(str(error)) from error

    def step(self, control: Control) -> StepResult:
        updates, rate = len(self._rows), self._settings.train.learning_rate
        group = self._scored(control)
        if updates:
            self._logits = {name: self._descended(name, group, rate) for name in self._logits}
        gspo, grpo = (self._measured(name, group) for name in ("gspo", "grpo"))
        row = {"updates": updates, **gspo, "grpo": grpo, "learning_rate": rate, "epsilon": _epsilon(self._settings)}
        row |= {"response_rewards": _rewards(group), "advantages": [each.advantage for each in group.rollouts]}
        self._rows = [*self._rows, row]
        for index, rollout in enumerate(group.rollouts):
            rollout.details = {"ratio": gspo["ratios"][index], "flat": gspo["flat"][index]}
            rollout.details |= {"grpo_ratios": grpo["ratios"][index], "grpo_flat": grpo["flat"][index]}
        return StepResult(row, [replace(group, columns=row)])

    def evaluate(self, control: Control) -> Metrics:
        measured = self._measured("gspo", self._scored(control))
        return {key: measured[key] for key in ("objective", "exact_expected_reward", "flat_fraction")}

    def state(self) -> State:
        """As JSON, which keeps every bit of a float64."""
        return State({}, {"logits": self._logits, "rows": self._rows})

    def restore(self, state: State) -> None:
        self._logits, self._rows = state.values["logits"], state.values["rows"]

    def configure(self, settings: Settings) -> None:
        self._scorer.configure(settings)
        self._settings = settings

    def export(self, folder: Path) -> Metrics:
        return self.export_state(self._settings, self.state(), folder, Control())

    @staticmethod
    def export_state(settings: Settings, state: State, folder: Path, control: Control) -> Metrics:
        if not (rows := state.values["rows"]):
            raise InputError("The lab has nothing to report before its first step. Export a later one.")
        document = settings.to_document()
        # A report is for other people, who have no use for a path on this machine.
        document.pop("session_folder", None)
        document["rewards"] = [
            each | {"file": Path(each["file"]).name} if "file" in each else each for each in document["rewards"]
        ]
        report = {"settings": document, "responses": RESPONSES, "rewards": rows[-1]["response_rewards"]}
        report |= {"advantages": rows[-1]["advantages"], "rows": rows}
        (folder / str(GspoLab.export_file)).write_text(json.dumps(report, indent=2) + "\n")
        return {"rows": len(rows)}

    def close(self) -> None:
        self._scorer.close()

    def _scored(self, control: Control) -> Group:
        rollouts = [
            Rollout(response, bits, [_SAMPLED_LOGPROB] * 2, "stop", reward=sum(bits) / 2)
            for response, bits in zip(RESPONSES, _BITS, strict=True)
        ]
        group = Group(len(self._rows) + 1, 0, "Choose two bits.", RESPONSES[-1], None, {}, rollouts)
        if self._settings.rewards:
            [group] = self._scorer.score([group], control)
        for rollout, advantage in zip(group.rollouts, group_advantages(_rewards(group)), strict=True):
            rollout.advantage = advantage
        return group

    def _descended(self, name: str, group: Group, rate: float) -> Logits:
        with double_precision():
            logits = _array(self._logits[name])
            moved = logits - _array(rate) * self._gradient(name, group, logits)
            if not mx.isfinite(moved).all():
                raise TillerError("The lab's logits are no longer finite. Lower train.learning_rate.")
            return [[float(logit) for logit in decision] for decision in moved]

    def _measured(self, name: str, group: Group) -> Metrics:
        """GSPO has a ratio for each response, and GRPO one for each token."""
        with double_precision():
            logits = _array(self._logits[name])
            loss, ratio_BT, flat_BT = self._loss(name, group, logits)
            chances_B = mx.exp(_logprobs(logits).sum(axis=1))
            return {
                "loss": float(loss),
                "grad_norm": float(self._gradient(name, group, logits).square().sum().sqrt()),
                "objective": 0.0 - float(loss),
                "exact_expected_reward": float((chances_B * _array(_rewards(group))).sum()),
                "ratios": (ratio_BT[:, 0] if name == "gspo" else ratio_BT).tolist(),
                "flat": (flat_BT[:, 0] if name == "gspo" else flat_BT).tolist(),
                "flat_fraction": int(flat_BT.sum()) / flat_BT.size,
            }

    def _gradient(self, name: str, group: Group, logits: mx.array) -> mx.array:
        gradient: mx.array = mx.grad(lambda given: self._loss(name, group, given).loss)(logits)
        return gradient

    def _loss(self, name: str, group: Group, logits: mx.array) -> GroupLoss:
        method = METHODS[name].model_validate({"name": name, "epsilon": _epsilon(self._settings), "beta": 0.0})
        logprobs_BT, advantages_B = _logprobs(logits), _array([each.advantage or 0.0 for each in group.rollouts])
        sampled_BT, mask_BT = _array([each.logprobs for each in group.rollouts]), mx.ones_like(logprobs_BT)
        inputs = GroupInputs(logprobs_BT, sampled_BT, None, advantages_B, mask_BT)
        loss: GroupLoss = resolve_name(method.objective)(method, inputs, TokenCounts(len(RESPONSES), mask_BT.size))
        return loss


def _logprobs(logits: mx.array) -> mx.array:
    """Of each response's two tokens."""
    by_decision = logits - mx.logaddexp(logits[:, :1], logits[:, 1:])
    return mx.where(mx.array(_BITS), by_decision[:, 1], by_decision[:, 0])


def _array(values: float | Sequence[float] | Sequence[Sequence[float]]) -> mx.array:
    return mx.array(values, mx.float64)  # type: ignore[arg-type]


def _rewards(group: Group) -> list[float]:
    return [rollout.reward or 0.0 for rollout in group.rollouts]


def _epsilon(settings: Settings) -> float:
    return cast(GspoLab, settings.method).epsilon
