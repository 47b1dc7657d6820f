"""Notices a judge that pays for length, from the correlation that each step's metrics hold."""

from statistics import fmean

from engine.core.records import Metrics

SENTENCES = (
    "The judge favours length.",
    "In the last {steps} steps, the scores of {reward} followed length within groups (r = {correlation:.2f}).",
    "See whether the longest are really better. If not, say so in the rubric, or add the built-in length.",
)
_FEWEST_STEPS, _FOLLOWS_LENGTH = 5, 0.5


def favoured_length(window: list[Metrics]) -> Metrics | None:
    """It does not wait for completions to grow, as the diagnosis `length` does."""
    by_step = [row.get("judge_length_correlations", {}) for row in window]
    for name in by_step[-1] if by_step else ():
        known = [each[name] for each in by_step if each.get(name) is not None]
        if len(known) >= _FEWEST_STEPS and fmean(known) > _FOLLOWS_LENGTH:
            return {"reward": name, "correlation": fmean(known), "steps": len(window)}
    return None
