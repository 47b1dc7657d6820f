"""Follows each held-out prompt through a run's evaluations."""

from dataclasses import dataclass, field
from statistics import fmean

from engine.core.control import Control
from engine.core.records import Group
from engine.methods.metrics import agreement
from engine.methods.success import PassRule
from sessions.store.session import Session

CHANGES = ("became right", "became wrong", "stayed wrong", "stayed right", "not judged")
BECAME_RIGHT, BECAME_WRONG, STAYED_WRONG, STAYED_RIGHT, UNJUDGED = CHANGES


@dataclass
class Trail:
    """One prompt. By step: the share of its samples that were right, and where its group is in the log."""

    first: Group
    shares: dict[int, float | None] = field(default_factory=dict)
    offsets: dict[int, int] = field(default_factory=dict)

    def change(self, before: int, after: int) -> str:
        """A prompt is right if more than half of its samples are."""
        then, now = self.shares.get(before), self.shares.get(after)
        if then is None or now is None:
            return UNJUDGED
        if then > 0.5:
            return STAYED_RIGHT if now > 0.5 else BECAME_WRONG
        return BECAME_RIGHT if now > 0.5 else STAYED_WRONG


def pass_rule_of(session: Session) -> PassRule | None:
    """Among its latest rewards, as its last evaluation shows them."""
    return session.success_candidates().among(session.held_out_groups(session.held_out.last_step() or 0))


def trails_of(session: Session, control: Control) -> list[Trail]:
    rule, trails = pass_rule_of(session), dict[tuple[int, str], Trail]()
    for line, offset in session.held_out.lines_between(None, None, poll=control.poll):
        group = Group.from_json(session.held_out.parse(line))
        # A fork may bring other rows, under the same numbers.
        trail = trails.setdefault((group.group, repr(group.identity)), Trail(group))
        trail.shares[group.step], trail.offsets[group.step] = _share_right(group, rule), offset
    return list(trails.values())


def _share_right(group: Group, rule: PassRule | None) -> float | None:
    """A pair is right if its chosen response is preferred. A group from before the rule's reward is not judged."""
    if rule and any(measure.reward in group.rollouts[0].rewards for measure in rule.measures):
        return fmean(rule.passes(group))
    return agreement(group.rollouts[0].details.get("margin"))
