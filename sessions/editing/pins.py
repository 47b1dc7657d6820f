"""Checks that rewards still rank each pinned pair the way that the user asked."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from engine.core.control import Control
from engine.core.errors import rewards_as_input
from engine.core.events import Notice
from engine.core.records import Group, Metrics
from engine.methods.advantages import is_tied
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from sessions.store.pins import Pin, read_pins
from sessions.store.revisions import with_reward_folder
from sessions.store.reward_code import Code, as_folder
from sessions.store.session import Session

SENTENCES = ("Every pin holds ({count}).", "Pins that do not hold: {broken} of {count}.")


@dataclass(frozen=True)
class Verdict:
    """The total reward of each side. A tie does not hold, since it would teach nothing."""

    number: int
    pin: Pin
    better: float | None
    worse: float | None

    @property
    def holds(self) -> bool:
        if self.better is None or self.worse is None:
            return False
        return self.better > self.worse and not is_tied([self.better, self.worse])

    def to_json(self) -> Metrics:
        sides = {
            name: {"id": side.id, "prompt": side.group.prompt, "completion": side.rollout.completion}
            | ({"turns": side.rollout.turns} if side.rollout.turns else {})
            for name, side in zip(("better", "worse"), self.pin.sides, strict=True)
        }
        rewards = {"better_reward": self.better, "worse_reward": self.worse}
        return {"number": self.number, **sides, "note": self.pin.note, **rewards, "holds": self.holds}


def check_pins(session: Session, settings: Settings, code: Code, control: Control) -> list[Verdict]:
    """`code` holds those of the reward files that `settings` names in the session's working copy."""
    if not settings.method.scores_samples or not (pins := read_pins(session)):
        return []
    with (
        as_folder(code) as folder,
        closing(Scorer(with_reward_folder(session.with_verdicts(settings), folder), session.training_rows)) as scorer,
        rewards_as_input(),
    ):
        scored = [scorer.rescore(_as_groups(pin), control) for pin in pins]
    verdicts = []
    for number, (pin, groups) in enumerate(zip(pins, scored, strict=True), 1):
        better, worse = (rollout for group in groups for rollout in group.rollouts)
        if function := better.episode.get("diverged") or worse.episode.get("diverged"):
            control.emit(Notice(f"Pin {number} is left out: its replay differs from the stored turns in {function}."))
        else:
            verdicts.append(Verdict(number, pin, better.counted_reward, worse.counted_reward))
    return verdicts


def describe_pins(verdicts: list[Verdict], translate: Callable[[str], str] = str) -> list[str]:
    """One sentence, or none if there are no pins."""
    broken = sum(not verdict.holds for verdict in verdicts)
    return [translate(SENTENCES[bool(broken)]).format(broken=broken, count=len(verdicts))] if verdicts else []


def _as_groups(pin: Pin) -> list[Group]:
    better, worse = pin.sides
    if better.group.identity == worse.group.identity:
        return [replace(better.group, rollouts=[better.rollout, worse.rollout])]
    return [better.group, worse.group]
