"""Words and figures that the app and the command line both show."""

import re
from typing import Any

from engine.core.records import Metrics, RawPrompt, Rollout

# Control codes, marks that reorder or break lines, and lone surrogates. Line feeds pass.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_OWN_FIGURES = {
    **{"cer": "CER", "wer": "WER", "exact_match": "exact", "value_loss": "value loss"},
    **{name: name for name in ("accuracy", "margin", "perplexity", "divergence")},
    **{"episode_return": "return", "objective": "objective", "exact_expected_reward": "expected reward"},
    "flat_fraction": "flat",
}
_DETAILS = {
    "margin": "margin",
    "logprob": "log p",
    "nll": "NLL",
    "divergence": "divergence",
    "kl": "KL",
    "value": "value",
    "ratio": "ratio",
    "episode_return": "return so far",
}


def printable(text: object) -> str:
    """Text from a model, data or user code, with whatever a terminal would obey spelled out instead."""
    return _UNPRINTABLE.sub(lambda match: "  " if match[0] == "\t" else ascii(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "↵")


def number(value: float | None, spec: str = ".2f") -> str:
    if value is None:
        return "n/a"
    return format(value, spec if abs(value) < 1e5 else ".2g")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def question(prompt: RawPrompt) -> str:
    """The turn that a completion replies to."""
    return prompt if isinstance(prompt, str) else content_text(prompt[-1]["content"])


def content_text(content: Any) -> str:
    """A message's text, with a mark in each image's place."""
    return "".join(part.get("text", "[image] ") for part in content) if isinstance(content, list) else str(content)


def named_figures(figures: dict[str, Any]) -> str:
    return "  ".join(f"{one_line(name)} {number(value)}" for name, value in figures.items())


def own_figures(figures: Metrics) -> str:
    """Those that only some methods have."""
    return "".join(f"  {name} {number(figures[key], '.3f')}" for key, name in _OWN_FIGURES.items() if key in figures)


def describe_evaluation(figures: Metrics) -> str:
    if "reward" not in figures:
        loss = f"held-out loss {number(figures['loss'], '.4f')}" if "loss" in figures else "evaluation"
        episodes = f" over {figures['episodes']} episodes" if "episodes" in figures else ""
        return f"{loss}{own_figures(figures)}{episodes}"
    return (
        f"held-out reward {number(figures['reward'], '.3f')} ({named_figures(figures['rewards'])})"
        f"{own_figures(figures)}  pass@1: {named_figures(figures['pass_at_1']) or 'n/a'}"
    )


def remark_on_step(metrics: Metrics) -> str:
    """Why a step's loss reads 0 or its weights stood still, and whether that matters."""
    if metrics["grad_norm"] is None:
        return "The gradient was not finite, so the update was skipped."
    if metrics.get("unscored_fraction"):
        return "Some completions got None from every reward, and are left out of their groups."
    if metrics.get("tied_fraction") == 1:
        return "Every group tied, so the rewards taught nothing. If that lasts, change them."
    if "tied_fraction" in metrics and abs(metrics["loss"]) < 1e-4 < metrics["grad_norm"]:
        return "Loss ≈ 0 is normal: advantages cancel in it, but not in the gradient."
    return ""


def standing(rollout: Rollout) -> str:
    """What a response is to its method, if it is not simply one of a group."""
    details = rollout.details
    if "label" in details:
        return "desirable" if details["label"] else "undesirable"
    return str(details.get("role") or details.get("source") or "")


def rollout_scores(rollout: Rollout) -> dict[str, float | None]:
    """Each reward's, and then its method's own."""
    return rollout.rewards | {name: rollout.details[key] for key, name in _DETAILS.items() if key in rollout.details}
