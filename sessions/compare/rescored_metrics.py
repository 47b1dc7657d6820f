"""Restates a session's figures under one set of rewards, so that steps and runs can be compared."""

from dataclasses import dataclass
from functools import cache

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.records import Group, Metrics
from engine.methods.base import REWARD_MODEL
from engine.methods.metrics import rollout_metrics
from engine.rewards.process import Outcome
from engine.rewards.scorer import Known, Scorer
from engine.settings import Settings
from sessions.store.logs import Row, StepLog
from sessions.store.reward_code import has_been_run
from sessions.store.session import Session

_HELD_OUT_KEYS = ("subset", "split", "limit", "holdout", "eval_split", "eval_limit")


@dataclass(frozen=True)
class Rewards:
    """One version of a session's rewards. Two `definitions` are equal only if they give the same scores."""

    settings: Settings
    definitions: dict[str, object]

    @classmethod
    def of(cls, session: Session, version: int | None) -> "Rewards":
        return cls(session.revision_with(version).settings, session.reward_definitions(version))

    @property
    def counted(self) -> dict[str, object]:
        """What the total depends on."""
        return {name: (self.definitions[name], weight) for name, weight in self.settings.reward_weights if weight}


class RescoredMetrics:
    """Under the latest rewards of `owner`. Their code runs only for a reward that a completion was not scored by.

    Unless that `is_asked_for`, looking at someone else's session must not run its code, nor looking at any ask a judge.
    """

    def __init__(self, owner: Session, control: Control, is_asked_for: bool) -> None:
        self.owner, self.rewards, self.error = owner, Rewards.of(owner, None), ""
        self._may_run_code, self._may_judge = is_asked_for or has_been_run(owner.reward_code()), is_asked_for
        self._control, self._candidates = control, owner.success_candidates()
        self._scorer = Scorer(owner.engine_settings(owner.revision), owner.training_rows)
        self._rewards_of = cache(Rewards.of)
        self.name = f"{owner.name} v{owner.revision.reward_version}"

    def close(self) -> None:
        self._scorer.close()

    def agrees_on_total(self, session: Session, row: Row) -> bool:
        return self._scored_by(session, row).counted == self.rewards.counted

    def training_reward(self, session: Session, row: Row) -> float | None:
        groups = self._rescored(session, session.rollouts, row)
        return rollout_metrics(groups)["reward"] if groups else None

    def evaluation(self, session: Session, row: Row) -> Metrics:
        """Less the figures that it cannot restate."""
        stored, names = self._scored_by(session, row), (row.get("success") or "").split(", ")
        likeliest = {each.reward for each in self._candidates.likeliest}
        counts_alike = likeliest and likeliest <= set(names) and all(self._has_same(stored, name) for name in names)
        unlike = dict.fromkeys(("pass_at_1", "overall_pass_at_1"), not counts_alike)
        unlike["reward"] = not self.agrees_on_total(session, row)
        kept = {key: value for key, value in row.items() if not unlike.get(key)}
        if any(unlike.values()) and (groups := self._rescored(session, session.held_out, row)):
            passed = self._candidates.figures(groups, row.get("rows_by_bucket"))
            return kept | passed | {"reward": rollout_metrics(groups)["reward"]}
        return kept

    def held_out(self, session: Session, row: Row) -> list[Group]:
        """The groups of that evaluation. It is empty if they cannot be put under these rewards."""
        if self._scored_by(session, row).definitions == self.rewards.definitions and self.agrees_on_total(session, row):
            return session.held_out_groups(row["step"])
        return self._rescored(session, session.held_out, row)

    def _scored_by(self, session: Session, row: Row) -> Rewards:
        return self._rewards_of(session, row.get("reward_version"))

    def _has_same(self, stored: Rewards, name: str) -> bool:
        return stored.definitions.get(name) == self.rewards.definitions.get(name)

    def _rescored(self, session: Session, log: StepLog, row: Row) -> list[Group]:
        """Empty if they are not stored, or would need a model."""
        stored, names = self._scored_by(session, row), self.rewards.settings.reward_names
        if self.error or (REWARD_MODEL in names and not self._has_same(stored, REWARD_MODEL)):
            return []
        self._control.poll()
        if not (groups := [Group.from_json(each) for each in log.at(row["step"])]):
            return []
        kept, owner = [name for name in names if self._has_same(stored, name)], self.owner.name
        needs_code = any(each.file and each.name not in kept for each in self.rewards.settings.rewards)
        if needs_code and not self._may_run_code:
            self.error = f"you have never run the reward code of {owner}. To allow it: --under {owner}"
            return []
        if not self._may_judge and any(judge.name not in kept for judge in self.rewards.settings.judges):
            self.error = f"the judge of {owner} would be asked. To allow it: --under {owner}"
            return []
        try:
            groups = self._scorer.rescore(groups, self._control, _known(groups, kept))
        except RewardError as error:
            self.error = str(error)
            return []
        if any("diverged" in each.episode for group in groups for each in group.rollouts):
            self.error = f"the environment of {owner} does not replay the stored episodes as they went"
            return []
        return groups


def with_newest_rewards(sessions: list[Session]) -> Session:
    """Of equals, the last."""

    def made(session: Session) -> tuple[str, int]:
        version = session.revision.reward_version
        return next(entry["time"] for entry in session.entries if entry.get("reward_version") == version), version

    return max(reversed(sessions), key=made)


def share_held_out_rows(first: Session, second: Session) -> bool:
    """Digests outlast a file's move, but a run has them only once it has begun."""

    def chosen(session: Session) -> object:
        return session.settings.method.subject, [getattr(session.settings.data, key) for key in _HELD_OUT_KEYS]

    def named(session: Session) -> object:
        return session.settings.data.model_dump(include={"source", "eval_source", "map"})

    digests = [session.digests.get("data.source") for session in (first, second)]
    is_same_data = digests[0] == digests[1] if all(digests) else named(first) == named(second)
    return is_same_data and chosen(first) == chosen(second) and _were_evaluated_alike(first, second)


def _were_evaluated_alike(first: Session, second: Session) -> bool:
    """What a run had trained on is never held out, so the same data and settings can still give other rows."""
    groups = (session.held_out_groups(session.held_out.last_step() or 0) for session in (first, second))
    one, other = ({repr([group.images, group.columns]) for group in each} for each in groups)
    return not (one and other) or one == other


def _known(groups: list[Group], names: list[str]) -> Known:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {name: {at: Outcome(each.rewards.get(name), "", {}) for at, each in enumerate(rollouts)} for name in names}
