"""Was it skill or format? Sorts the replies that failed by why they did, and divides a gain among those causes."""

import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from statistics import fmean

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.intervals import direction
from engine.core.records import Group, Metrics, Rollout
from engine.library.catalogue import offers
from engine.methods.success import PassRule
from engine.rewards.scorer import Scorer, blaming
from engine.rewards.success import rewards_of_form
from engine.settings import Settings
from sessions.compare.figures import Figure
from sessions.formatting.wording import question
from sessions.report.forms import gives_answer, unwrapped

# A reply passed; or it had the right answer in a form that the reward refused; or it was cut; or it was wrong.
RIGHT, REFUSED, CUT, WRONG = KINDS = "right", "refused", "cut", "wrong"
# The part of a gain in reward that is not for the answer.
STYLE = "style"
# Between this share and its complement, the larger part is named only if an interval shows it to be the larger.
_CLEARLY_MOST = 2 / 3


@dataclass(frozen=True)
class SortedRow:
    """A row's replies by kind. `style` is their mean reward for form alone, and `withheld` what their form lost."""

    kinds: list[str]
    style: float
    withheld: float


def sort_replies(settings: Settings, rule: PassRule | None, groups: list[Group], control: Control) -> list[SortedRow]:
    """With no rule, no reward says what is right, and so no reply has a kind."""
    weights, of_form = dict(settings.reward_weights), rewards_of_form(settings)
    answers = {group.answer for group in groups if isinstance(group.answer, str)}
    labels = sorted(answers) if 2 * len(answers) <= len(groups) else []
    rows = []
    for group, bare in zip(groups, _scored_unwrapped(settings, rule, groups, control), strict=True):
        control.poll()
        style = fmean(
            sum(weights[name] * (each.rewards.get(name) or 0.0) for name in of_form) for each in group.rollouts
        )
        if rule is None:
            rows.append(SortedRow([], style, 0.0))
            continue
        checks_only_form, kinds, withheld = all(each.reward in of_form for each in rule.measures), [], 0.0
        for own, other, passes, would_pass in zip(
            group.rollouts, bare.rollouts, rule.passes(group), rule.passes(bare), strict=True
        ):
            is_refused = not passes and (would_pass or checks_only_form or _gives_answer(group, own, labels))
            kinds.append(RIGHT if passes else REFUSED if is_refused else CUT if own.finish == "length" else WRONG)
            for name in {each.reward for each in rule.measures}.difference(of_form):
                withheld += weights[name] * max(0.0, (other.rewards.get(name) or 0.0) - (own.rewards.get(name) or 0.0))
        rows.append(SortedRow(kinds, style, withheld / len(kinds)))
    return rows


def divide(figure: Figure, before: list[SortedRow], after: list[SortedRow]) -> Metrics:
    """The `parts` add up to the figure's gain from the first stage to the last. All but `wrong` are format."""
    gains = figure.differences()
    rows = [_divide_row(*each, is_reward=not figure.is_share) for each in zip(gains, before, after, strict=False)]
    skill = [row.get(WRONG, 0.0) for row in rows] + [0.0] * (len(gains) - len(rows))
    form = [gain - each for gain, each in zip(gains, skill, strict=True)]
    share, verdict = None, None
    if direction(figure.change()) > 0:
        share = min(1.0, max(0.0, sum(form) / sum(gains)))
        lead = direction(figure.interval([own - other for own, other in zip(form, skill, strict=True)]))
        is_clear = lead or max(share, 1 - share) >= _CLEARLY_MOST
        verdict = "both" if not is_clear else "format" if share > 0.5 else "skill"
    causes = (REFUSED, CUT, WRONG) if figure.is_share else (STYLE, REFUSED, CUT, WRONG)
    return {
        "verdict": verdict,
        "figure": figure.name,
        "gain": figure.change(),
        "format": figure.interval(form),
        "skill": figure.interval(skill),
        "format_share": share,
        "parts": {cause: sum(row.get(cause, 0.0) for row in rows) / len(gains) for cause in causes},
        "before": _shares(before),
        "after": _shares(after),
    }


def _divide_row(gain: float, before: SortedRow, after: SortedRow, is_reward: bool) -> dict[str, float]:
    """A gain goes to the kinds of failure that became rarer in the row, and a loss to those that became commoner."""
    parts = {STYLE: after.style - before.style, REFUSED: before.withheld - after.withheld} if is_reward else {}
    rest = gain - sum(parts.values())
    worse, better = (before, after) if rest > 0 else (after, before)
    failures = Counter(kind for kind in worse.kinds if kind != RIGHT)
    # Partial credit can change where no reply changes its kind, and even among replies that are all right.
    causes = failures - Counter(better.kinds) or failures or Counter([STYLE])
    return parts | {cause: parts.get(cause, 0.0) + rest * count / causes.total() for cause, count in causes.items()}


def _shares(rows: list[SortedRow]) -> dict[str, float]:
    kinds = Counter(kind for row in rows for kind in row.kinds)
    return {kind: kinds[kind] / kinds.total() for kind in KINDS if kinds}


def _gives_answer(group: Group, rollout: Rollout, labels: list[str]) -> bool:
    if (offer := offers().get(str(group.columns.get("task")))) and offer.is_reduced:
        return re.search(rf"(?<![\d/]){re.escape(str(group.answer))}\W*\Z", rollout.completion) is not None
    return gives_answer(rollout.completion, group.answer, question(group.prompt), labels)


def _scored_unwrapped(settings: Settings, rule: PassRule | None, groups: list[Group], control: Control) -> list[Group]:
    """As the rule's rewards score each bare result. An episode is more than its last reply, and a judge costs."""
    counted = [each.reward for each in rule.measures] if rule and not settings.environment else []
    bare = [
        replace(
            group,
            rollouts=[
                replace(each, completion=unwrapped(each.completion), rewards=dict(each.rewards))
                for each in group.rollouts
            ],
        )
        for group in groups
    ]
    with closing(Scorer(settings)) as scorer:
        for reward in (each for each in settings.rewards if each.name in counted and not each.is_judge):
            for group, copy, passes in zip(groups, bare, map(rule.passes, groups) if rule else (), strict=True):
                if all(passes) or _texts(group) == _texts(copy):
                    continue
                with suppress(RewardError), blaming(reward):  # It may expect the very wrapping that is gone.
                    for rollout, score in zip(copy.rollouts, scorer.scores_by(reward, [copy], control), strict=True):
                        rollout.rewards[reward.name] = score
    return bare


def _texts(group: Group) -> list[str]:
    return [each.completion for each in group.rollouts]
