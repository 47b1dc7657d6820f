"""How other rewards would have ranked a run's stored groups. Nothing is written but a judge's new verdicts."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import fmean

from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.records import Group, Metrics
from engine.methods.advantages import group_advantages, is_tied
from engine.methods.metrics import mean_of_known
from engine.rewards.transitions import scorer_for
from engine.settings import Settings
from sessions.editing.edits import check_answers_are_there
from sessions.editing.pins import Verdict, check_pins, describe_pins
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import number
from sessions.store.pins import Pinned
from sessions.store.revisions import Edit, propose, with_reward_folder
from sessions.store.reward_code import Code, as_folder
from sessions.store.session import Session

SENTENCES = (
    "{best_changed} of {groups} groups change their best completion.",
    "{sign_flips} of {rollouts} advantages change sign.",
    "{ties_broken} ties break, and {ties_made} appear. Mean reward {old} → {new}.",
)
UNSCORED = "Completions with no score are left out of the means: {unscored_old} before, and {unscored_new} now."
DIVERGED = (
    "{left_out} episodes are left out, as their replay differs from the stored turns in {functions}. "
    "Its replies were edited, or it takes its chance from outside `random` and `numpy.random`."
)
STORED_TURNS = (
    "The stored turns are scored again as they were. New replies from the environment come only in new steps."
)
BROKEN_PIN = "Pin {number}: {better} should beat {worse}."
_LARGEST_KEPT, _LONGEST_PINNED = 20, 60
# An advantage that is 0 in exact arithmetic may be left this far from it, in deviations of its group.
_ROUNDING = 1e-9


@dataclass(frozen=True, order=True)
class Change:
    """`size` is how far the completions' standings in their group moved, in deviations, on average."""

    size: float
    place: tuple[int, int]
    old: Group = field(compare=False)
    new: Group = field(compare=False)

    def to_json(self) -> Metrics:
        pairs = zip(self.old.rollouts, self.new.rollouts, strict=True)
        rollouts = [
            {"completion": old.completion, "old": old.counted_reward, "new": new.counted_reward}
            | ({"turns": old.turns} if old.turns else {})
            for old, new in pairs
        ]
        return {"step": self.old.step, "group": self.old.group, "prompt": self.old.prompt, "rollouts": rollouts}


@dataclass
class Rescored:
    """A group's best has changed if none of its best completions is still among the best."""

    groups: int = 0
    rollouts: int = 0
    best_changed: int = 0
    sign_flips: int = 0
    ties_broken: int = 0
    ties_made: int = 0
    unscored_old: int = 0
    unscored_new: int = 0
    # Episodes whose replay differs from their stored turns, and those by the function that answered otherwise.
    left_out: int = 0
    diverged: Counter[str] = field(default_factory=Counter)
    # Each step's mean reward, as stored and as rescored. It is None where nothing has a score.
    means: dict[int, tuple[float | None, float | None]] = field(default_factory=dict)
    pins: list[Verdict] = field(default_factory=list)
    largest: list[Change] = field(default_factory=list)
    _sums: tuple[float, float] = (0.0, 0.0)

    @property
    def overall_means(self) -> list[float | None]:
        """Of the completions that have a score, as stored and as rescored."""
        counts = self.rollouts - self.unscored_old, self.rollouts - self.unscored_new
        return [total / count if count else None for total, count in zip(self._sums, counts, strict=True)]

    def to_json(self) -> Metrics:
        return {key: value for key, value in vars(self).items() if isinstance(value, int)} | {
            "diverged": self.diverged,
            "steps": [{"step": step, "old": old, "new": new} for step, (old, new) in self.means.items()],
            "largest": [change.to_json() for change in self.largest],
            "pins": [verdict.to_json() for verdict in self.pins],
        }

    def add_step(self, stored: list[Group], rescored: list[Group]) -> None:
        pairs = [self._comparable(*pair) for pair in zip(stored, rescored, strict=True)]
        before = [total for old, _ in pairs for total in totals(old)]
        after = [total for _, new in pairs for total in totals(new)]
        self.means[stored[0].step] = mean_of_known(before), mean_of_known(after)
        self.unscored_old += before.count(None)
        self.unscored_new += after.count(None)
        self._sums = self._sums[0] + sum(filter(None, before)), self._sums[1] + sum(filter(None, after))
        for old, new in pairs:
            if old.rollouts:
                self._add(old, new)

    def _comparable(self, old: Group, new: Group) -> tuple[Group, Group]:
        causes = [rollout.episode.get("diverged") for rollout in new.rollouts]
        self.diverged.update(filter(None, causes))
        self.left_out, kept = self.diverged.total(), [not cause for cause in causes]
        return (
            replace(old, rollouts=list(compress(old.rollouts, kept))),
            replace(new, rollouts=list(compress(new.rollouts, kept))),
        )

    def _add(self, old: Group, new: Group) -> None:
        before, after = totals(old), totals(new)
        standings = list(zip(group_advantages(before), group_advantages(after), strict=True))
        self.groups += 1
        self.rollouts += len(before)
        self.best_changed += best_of(before).isdisjoint(best_of(after))
        self.sign_flips += sum(min(pair) < -_ROUNDING and max(pair) > _ROUNDING for pair in standings)
        was_tied, is_now_tied = (not any(side) for side in zip(*standings, strict=True))
        self.ties_broken += was_tied and not is_now_tied
        self.ties_made += is_now_tied and not was_tied
        # One alone has only its reward.
        moves = standings if len(before) > 1 else [(before[0] or 0.0, after[0] or 0.0)]
        if (size := fmean(abs(first - second) for first, second in moves)) > 1e-6:
            change = Change(size, (old.step, old.group), old, new)
            self.largest = heapq.nlargest(_LARGEST_KEPT, [*self.largest, change])


def totals(group: Group) -> list[float | None]:
    return [rollout.counted_reward for rollout in group.rollouts]


def best_of(rewards: list[float | None]) -> set[int]:
    """All of them, if none has a reward."""
    known = {index: reward for index, reward in enumerate(rewards) if reward is not None}
    highest = max(known.values(), default=0.0)
    return {index for index, reward in known.items() if is_tied([reward, highest])} or set(range(len(rewards)))


def rescore(session: Session, edit: Edit, steps: Iterable[int], control: Control) -> Iterator[Rescored]:
    """Under the latest rewards with `edit` on top. It gives its one result again after each step, as it grows."""
    settings, code = rewards_after(session, edit)
    if not settings.reward_names:
        raise InputError(f"{session.name} has no rewards to score with.")
    if not any(each.settings.method.needs.rewards for each in session.revisions):
        raise InputError(f"{settings.method.name} trains on no samples. Try other rewards with `tiller eval --set`.")
    result = Rescored(pins=check_pins(session, settings, code, control))
    if result.pins:
        yield result
    settings = session.with_verdicts(settings)
    with (
        as_folder(code) as folder,
        closing(scorer_for(with_reward_folder(settings, folder), session.training_rows)) as scorer,
        rewards_as_input(),
    ):
        scorer.load(control)
        for step in steps:
            control.poll()
            # A fork may begin with the steps of a method that samples nothing.
            if session.revision_at(step).settings.method.needs.rewards and (groups := session.groups(step)):
                check_answers_are_there(settings, groups)
                result.add_step(groups, scorer.rescore(groups, control))
                yield result


def rewards_after(session: Session, edit: Edit) -> tuple[Settings, Code]:
    latest = session.revision
    proposal = propose(latest, session.reward_code(), edit, latest.first_step)
    return (proposal.revision.settings, proposal.code) if proposal else (latest.settings, session.reward_code())


def pin_lines(verdicts: list[Verdict], translate: Callable[[str], str] = str) -> list[str]:
    """How many hold, and then each that does not."""

    def side(pinned: Pinned, reward: float | None) -> str:
        return f"‘{in_one_line(pinned.rollout, _LONGEST_PINNED)}’ {number(reward)}"

    broken = (
        translate(BROKEN_PIN).format(
            number=each.number, better=side(each.pin.better, each.better), worse=side(each.pin.worse, each.worse)
        )
        for each in verdicts
        if not each.holds
    )
    return [*describe_pins(verdicts, translate), *broken]


def describe_rescoring(result: Rescored, translate: Callable[[str], str] = str) -> list[str]:
    old, new = (number(mean, ".3g") for mean in result.overall_means)
    sentences = list(SENTENCES) if result.rollouts or not result.left_out else []
    if result.unscored_old or result.unscored_new:
        sentences.append(UNSCORED)
    if result.left_out:
        sentences.append(DIVERGED)
    functions = ", ".join(sorted(result.diverged))
    return [translate(each).format(**vars(result), old=old, new=new, functions=functions) for each in sentences]
