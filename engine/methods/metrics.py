"""The metrics of finished groups that several methods report, and the curves that they are drawn as."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from statistics import fmean

import numpy as np

from engine.core.records import Group, Metrics, Rollout, finite

# Rounding alone can set the same weights this far apart in two passes.
_TIED_MARGIN = 1e-5
SAMPLE_CURVES = ("kl", "entropy", "length", "grad_norm", "clipped_fraction")
PREFERENCE_CURVES = (
    *("margin", "accuracy", "held_out_margin", "held_out_accuracy", "loss", "held_out_loss"),
    *("chosen_reward", "rejected_reward", "grad_norm"),
)


def rollout_metrics(groups: list[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    numbers = [
        {name: value for name, value in each.logged.items() if isinstance(value, int | float)} for each in rollouts
    ]
    logged = {name: mean_of_known(each.get(name) for each in numbers) for name in sorted({*chain(*numbers)})}
    return ({"logged": logged} if logged else {}) | {
        "reward": mean_of_known(rollout.counted_reward for rollout in rollouts),
        "rewards": {name: mean_of_known(each.rewards[name] for each in rollouts) for name in rollouts[0].rewards},
        "length": fmean(rollout.length for rollout in rollouts),
        "cut_fraction": fmean(rollout.finish == "length" for rollout in rollouts),
        "unscored_fraction": fmean(set(rollout.rewards.values()) == {None} for rollout in rollouts),
        **(episode_metrics(groups) if rollouts[0].turns else {}),
    }


def episode_metrics(groups: list[Group]) -> Metrics:
    """`turns` and the counts of calls are means for one episode. `tools` has the totals of each tool that exists."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    written = [turn for each in rollouts for turn in each.turns if turn["role"] == "assistant"]
    called = Counter(call["function"]["name"] for turn in written for call in turn.get("tool_calls", ()))
    errors = [error for each in rollouts for error in each.episode.get("errors", ())]
    unparsed = sum(error["kind"] == "unparsed" for error in errors)
    unknown = {error["tool"] for error in errors if error["kind"] == "unknown"}
    failed, calls = Counter(error["tool"] for error in errors), called.total() + unparsed
    return {
        "turns": len(written) / len(rollouts),
        "tools_offered": max(len(group.environment.get("tools") or ()) for group in groups),
        "tool_calls": calls / len(rollouts),
        "tool_errors": len(errors) / len(rollouts),
        "unparsed_calls": unparsed / len(rollouts),
        "valid_call_fraction": 1 - len(errors) / calls if calls else None,
        "turn_limit_fraction": fmean(each.finish == "turns" for each in rollouts),
        "tools": {name: {"calls": called[name], "errors": failed[name]} for name in sorted(called.keys() - unknown)},
    }


def spread_metrics(groups: list[Group]) -> Metrics:
    """Whether each reward varies, and how closely reward follows length among completions that compete."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    known = {
        name: [score for each in rollouts if (score := each.rewards[name]) is not None] for name in rollouts[0].rewards
    }
    return {
        "reward_ranges": {name: [min(scores), max(scores)] if scores else None for name, scores in known.items()},
        "length_correlation": _length_correlation(groups, lambda each: each.reward or 0.0),
    }


def judge_metrics(groups: list[Group], names: list[str]) -> Metrics:
    """How closely each judge's own score follows length."""
    correlations = {name: _length_correlation(groups, partial(_score_by, name)) for name in names}
    return {"judge_length_correlations": correlations} if names else {}


def _score_by(name: str, rollout: Rollout) -> float | None:
    return rollout.rewards[name]


def _length_correlation(groups: list[Group], score: Callable[[Rollout], float | None]) -> float | None:
    rivals = [group.rollouts for group in groups]
    rivals = rivals if len(rivals[0]) > 1 else [list(chain(*rivals))]
    known = ([(value, each.length) for each in group if (value := score(each)) is not None] for group in rivals)
    if not (pairs := [np.array(each, float) for each in known if each]):
        return None
    centred = np.concatenate([each - each.mean(axis=0) for each in pairs])
    rewards, lengths = (centred / np.maximum(np.abs(centred).max(axis=0), _TIED_MARGIN)).T
    varies = min(np.abs(rewards).max(), np.abs(lengths).max()) == 1
    return finite(float(np.corrcoef(rewards, lengths)[0, 1])) if varies else None


def agreement(margin: float | None) -> float | None:
    """A tie, such as every pair's before the first update, counts as half."""
    return None if margin is None else 0.5 if abs(margin) < _TIED_MARGIN else float(margin > 0)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def token_mean(groups: list[Group], name: str) -> float | None:
    """Over all trained tokens, of a detail that each group's one response has as its own mean."""
    details = [group.rollouts[0].details for group in groups]
    if any(each[name] is None for each in details):
        return None
    tokens = sum(each["trained_tokens"] for each in details)
    return float(sum(each[name] * each["trained_tokens"] for each in details) / max(1, tokens))
