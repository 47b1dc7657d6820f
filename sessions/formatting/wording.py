"""Words and figures that the app and the command line both show."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from engine.core.records import Metrics, RawPrompt, Rollout

# Control codes, marks that reorder or break lines, and lone surrogates. Line feeds pass.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = "▁▂▃▄▅▆▇█"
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


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def number(value: float | None, spec: str = ".2f") -> str:
    if value is None:
        return "n/a"
    return format(value, spec if abs(value) < 1e5 else ".2g")


def brief(score: float | None) -> str:
    return re.sub(r"\.00$|(?<=\.\d)0$", "", number(score))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return "<1m"


def describe_size(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


def sparkline(values: Sequence[float | None], low: float | None = None, high: float | None = None) -> str:
    """From `low` to `high`, or else on a scale of its own. None leaves a gap."""
    known = [value for value in values if value is not None]
    low, high = min(known, default=0) if low is None else low, max(known, default=0) if high is None else high
    scale = (len(_LEVELS) - 1) / (high - low) if high - low > 1e-6 else 0
    return "".join(" " if value is None else _LEVELS[round((value - low) * scale)] for value in values)


def question(prompt: RawPrompt) -> str:
    """The turn that a completion replies to."""
    return prompt if isinstance(prompt, str) else content_text(prompt[-1]["content"])


def content_text(content: Any) -> str:
    """A message's text, with a mark in each image's place."""
    return "".join(part.get("text", "[image] ") for part in content) if isinstance(content, list) else str(content)


def describe_changes(changes: dict[str, Any]) -> str:
    return ", ".join(f"{key} unset" if value is None else f"{key} = {value}" for key, value in changes.items())


def named_figures(figures: dict[str, Any]) -> str:
    return "  ".join(f"{one_line(name)} {number(value)}" for name, value in figures.items())


def own_figures(figures: Metrics, translate: Callable[[str], str] = str) -> str:
    """Those that only some methods have."""
    return "".join(
        f"  {translate(name)} {number(figures[key], '.3f')}" for key, name in _OWN_FIGURES.items() if key in figures
    )


def episode_figures(figures: Metrics, translate: Callable[[str], str] = str) -> str:
    """Means for one episode. Errors are left out where there were no calls to have them."""
    names = {"turns": "turns"} | ({"tool_calls": "calls", "tool_errors": "errors"} if figures.get("tool_calls") else {})
    return "".join(f"  {translate(name)} {number(figures[key])}" for key, name in names.items() if key in figures)


def pass_at_1_title(figures: Metrics) -> str:
    """With the reward that it counts."""
    return f"pass@1 ({figures['success']})" if figures.get("success") else "pass@1"


def describe_evaluation(figures: Metrics, translate: Callable[[str], str] = str) -> str:
    described = _describe_held_out(figures, translate)
    if "general_accuracy" in figures:
        described += f"  {translate('general accuracy')} {figures['general_accuracy']:.2f}"
    return described


def _describe_held_out(figures: Metrics, translate: Callable[[str], str]) -> str:
    by_source = figures.get("sources", {}).items()
    own = own_figures(figures, translate) + "".join(
        f"  [{one_line(name)}: {_of_source(each, translate)}]" for name, each in by_source
    )
    loss = f"{translate('held-out loss')} {number(figures['loss'], '.4f')}" if "loss" in figures else ""
    if "reward" not in figures:
        episodes = translate(" over {episodes} episodes").format(**figures) if "episodes" in figures else ""
        return f"{loss or translate('evaluation')}{own}{episodes}"
    own += episode_figures(figures, translate)
    return (
        f"{translate('held-out reward')} {number(figures['reward'], '.3f')} ({named_figures(figures['rewards'])})"
        f"{loss and '  '}{loss}{own}  {_describe_pass_at_1(figures, translate)}"
    )


def interval(figure: Metrics, spec: str = ".3f") -> str:
    return f"{figure['value']:{spec}} [{figure['low']:{spec}}, {figure['high']:{spec}}]"


def _describe_pass_at_1(figures: Metrics, translate: Callable[[str], str]) -> str:
    if not figures.get("success"):
        return translate("no pass@1: set train.success to the reward that means correct")
    by_bucket, overall = figures["pass_at_1"], figures.get("overall_pass_at_1")
    parts = [f"all {interval(overall, '.2f')}"] if overall else []
    if not overall or by_bucket.keys() != {"all"}:
        parts.append(named_figures(by_bucket) or "n/a")
    if overall and figures["skipped_rows"]:
        parts.append(translate("(rows too long for the model, counted as failed: {skipped_rows})").format(**figures))
    return f"{pass_at_1_title(figures)}: {'  '.join(parts)}"


def _of_source(figures: Metrics, translate: Callable[[str], str]) -> str:
    return number(figures["reward"], ".3f") if "reward" in figures else own_figures(figures, translate).strip()


def describe_pass_at_k(result: Metrics) -> list[str]:
    """Of `tiller eval`: a line for each k, with 95% intervals."""
    start, gain = result["start"].get("pass_at_k", {}), result.get("gain", {})
    return [
        f"pass@{k} ({one_line(result['success'])}) {interval(figure)}, "
        f"from {interval(start[k])}: {interval(gain[k], '+z.3f')}"
        for k, figure in result.get("pass_at_k", {}).items()
        if k in gain
    ]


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


def describe_scores(reply: Rollout) -> list[str]:
    """Of a reply to a typed prompt, and why any reward could not score it."""
    total = "" if reply.reward is None else f"{number(reply.reward)} = "
    scores = [total + named_figures(reply.rewards)] if reply.rewards else []
    return [*scores, *map(one_line, reply.printed.values())]


def rollout_scores(rollout: Rollout) -> dict[str, float | None]:
    """Each reward's, and then its method's own."""
    return rollout.rewards | {name: rollout.details[key] for key, name in _DETAILS.items() if key in rollout.details}
