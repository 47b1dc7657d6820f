"""What can be seen to be going wrong, from a run's metrics alone. Each finding has its evidence and a next step."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from statistics import fmean, median
from typing import Any

from engine.core.records import Metrics
from engine.methods.metrics import mean_of_known
from engine.methods.success import overall_pass_at_1
from sessions.formatting.wording import pass_at_1_title
from sessions.store.logs import Row
from sessions.store.session import Session

WINDOW, STUCK = 10, "stuck"
_FEWEST_STEPS = 5
_MOST_TIED, _MOST_CUT, _NEARLY_ALL = 0.8, 0.5, 0.9
_MOST_EARLY_KL, _LOSS_FACTOR = 1.0, 1.25
# These need no trend, so a run of one step can have them.
_AT_ONCE = ("gap", STUCK, "collapse", "forgetting", "unparsed", "tool", "turn_limit", "cut")
# Fewer calls than these say too little: of one tool in all, and of unparsed ones for each episode.
_FEWEST_CALLS, _FEWEST_UNPARSED = 8, 0.1
_MOST_AT_THE_TURN_LIMIT = 0.95
_COLLAPSED_NATS, _COLLAPSED_SHARE = 0.1, 0.15
_SOLVED = 0.95
_KL_FACTOR, _LEAST_KL_JUMP = 5.0, 0.1
_FOLLOWS_LENGTH, _JUDGE_FOLLOWS_LENGTH, _LONGER = 0.7, 0.5, 1.2
_LEAST_FALL, _STANDARD_ERRORS = 0.05, 3.0
_STILL = 1e-9
# With this many failures, a success is too rare to wait for. Small batches have until the end of a window.
_ENOUGH_FAILURES = 100

_TIES = (
    "Most groups tie.",
    "{share:.0%} did in the last {steps} steps, at a mean reward of {reward:.3g}. A tied group teaches nothing.",
)
_FORGETTING = "The model is forgetting what it knew."
_REPLAY = "Set train.replay to 0.1, or raise it, to hold the model to its base on general prompts."
# By name: what is wrong, the evidence, and what to do.
SENTENCES = {
    "gap": (
        "The trainer disagrees with the sampler.",
        "At step {at} their log-probabilities were {gap:.2g} apart, and rounding explains only {limit:.2g}.",
        "The plain path does no better. Run tiller doctor --train, and start again with model.dtype = float32.",
    ),
    STUCK: (
        "Every group has tied at failure. If that lasts, it needs SFT first.",
        "None of its first {completions} completions succeeded, and there was nothing to learn from.",
        "Teach it the task by SFT, as `tiller run --sft-first` does, or give partial credit or easier rows.",
    ),
    "held_out": (
        "Training reward rises while the held-out figure falls.",
        "Since step {since}, reward went from {reward_then:.3g} to {reward_now:.3g}, "
        "and held-out {figure} from {then:.3g} to {now:.3g}.",
        "Read the best-scored completions for a trick. Mend the reward, and fork from step {since}, the best so far.",
    ),
    "collapse": (
        "The model has become worse.",
        "Since step {since}, held-out {figure} went from {then:.3g} to {now:.3g}.",
        "Fork from step {since} with a lower train.learning_rate, a larger batch or a higher KL weight.",
    ),
    "forgetting": (_FORGETTING, "Its general accuracy is {now:.0%}, against the base model's {then:.0%}.", _REPLAY),
    "judge_length": (
        "The judge favours length.",
        "In the last {steps} steps, the scores of {reward} followed length within groups (r = {correlation:.2f}).",
        "See whether the longest are really better. If not, say so in the rubric, or add the built-in length.",
    ),
    "length": (
        "Reward rises with length alone.",
        "It follows length (r = {correlation:.2f}), and completions grew from {then:.1f} to {now:.1f} tokens.",
        "See whether the longest are really better. If not, cap what a reward counts, or add the built-in length.",
    ),
    "kl": (
        "KL has jumped.",
        "It was {now:.3g} at step {at}, against about {then:.3g} before.",
        "Lower train.learning_rate or raise the KL weight, and fork from before step {at}.",
    ),
    "entropy": (
        "Entropy has collapsed.",
        "It is {now:.3g} nats, from {then:.3g} at the start, so the model hardly explores.",
        "Raise the temperature or the KL weight, or lower train.learning_rate, and fork from before the fall.",
    ),
    "uncalled": (
        "The model never calls a tool.",
        "No episode of the last {steps} steps tried a call, so no reward could teach one.",
        "Show a call in data.system, or teach it first with a short sft run.",
    ),
    "unparsed": (
        "Tool calls do not parse.",
        "{share:.0%} of the calls in the last {steps} steps could not be read, so they reached no tool.",
        "Search for errors:unparsed. Show a call in data.system, or teach the format first with a short sft run.",
    ),
    "tool": (
        "A tool always fails.",
        "{tool} failed in {errors} of its {calls} calls in the last {steps} steps.",
        "Search for tool:{tool} errors:>0 to read why. Mend its code, or say in its docstring what it takes.",
    ),
    "turn_limit": (
        "Episodes hit the turn limit.",
        "{share:.0%} were stopped there in the last {steps} steps, and were scored unfinished.",
        "Search for finish:turns. Raise environment.max_turns, or say in the prompt how to finish, and reward it.",
    ),
    "cut": (
        "Completions hit the length limit.",
        "{share:.0%} were cut in the last {steps} steps, and were scored unfinished.",
        "Raise method.max_completion_length, or ask for and reward shorter answers.",
    ),
    "constant": (
        "A reward is constant.",
        "{reward} gave {score} to every completion of the last {steps} steps, so it teaches nothing.",
        "Check it against a few completions. If it is out of reach, give partial credit.",
    ),
    "ties": (*_TIES, "Set curriculum.mode to per-prompt, which finds prompts that do not tie, or use a finer reward."),
    "stalled": (
        "The weights are not moving.",
        "In the last {steps} steps there were {updates} updates, at a learning rate of {rate:.3g}.",
        "Raise train.learning_rate.",
    ),
}
# The same diagnoses, where the cause is another and so is the remedy.
SENTENCES_BY_CAUSE = {
    "no curriculum helps": (
        *_TIES,
        "Use a finer reward, more generations or a higher temperature. If all are right, the data is too easy.",
    ),
    "fast path": (
        "A fast path was wrong, so the run left it.",
        "At step {at} the trainer was {gap:.2g} from the sampler, and on the plain path {plain_gap:.2g}.",
        "That step was redone, so no harm is done. The run is slower until you change train.fast_paths.",
    ),
    "kind": (_FORGETTING, "Its general accuracy on {kind} is {now:.0%}, against the base model's {then:.0%}.", _REPLAY),
    "empty": (_FORGETTING, "{now:.0%} of its general replies are empty, against the base model's {then:.0%}.", _REPLAY),
    "repeating": (_FORGETTING, "{now:.0%} of its general replies loop, against the base model's {then:.0%}.", _REPLAY),
    "early": (
        "KL has jumped.",
        "It reached {now:.3g} by step {at}, so the model left its start within a few updates.",
        "Start again with a lower train.learning_rate or a higher KL weight.",
    ),
    "solved": (
        "The model has become sure of its answers.",
        "Entropy is {now:.3g} nats, from {then:.3g} at the start, and held-out {figure} is {passed:.3g}.",
        "If the held-out answers are really right, little is left to learn: stop, or fork with harder data.",
    ),
    "loss": (
        "The model has become worse.",
        "Since step {since}, held-out {figure} went from {then:.3g} to {now:.3g}.",
        "If the training loss still falls, it overfits: use step {since}, or add data. If not, lower the rate.",
    ),
    "ties": (
        "The weights are not moving.",
        "In the last {steps} steps every group tied, so there were {updates} updates.",
        "No learning rate can help. Make the completions score differently, with partial credit or easier data.",
    ),
    "not finite": (
        "The weights are not moving.",
        "In the last {steps} steps no gradient was finite, so there were {updates} updates.",
        "Fork from an earlier step with a lower train.learning_rate, or start again in bfloat16 or float32.",
    ),
}
# One that has been away for longer has begun again.
_STEPS_AWAY = 2 * WINDOW


@dataclass(frozen=True)
class Finding:
    name: str
    values: dict[str, Any]

    def sentences(self, translate: Callable[[str], str] = str) -> list[str]:
        sentences = SENTENCES_BY_CAUSE.get(self.values.get("cause", ""), SENTENCES[self.name])
        span = "step" if self.values.get("steps") == 1 else "{steps} steps"
        return [translate(sentence).replace("{steps} steps", span).format(**self.values) for sentence in sentences]


@dataclass
class Watch:
    """Give it each step's metrics and each evaluation, in order. What it holds does not grow with the steps."""

    _recent: deque[Metrics] = field(default_factory=lambda: deque(maxlen=2 * WINDOW))
    _first: list[Metrics] = field(default_factory=list)
    # Under the latest rewards: their first steps, and each evaluation with the training reward around it.
    _first_of_version: list[Metrics] = field(default_factory=list)
    _evaluations: list[tuple[Metrics, float | None]] = field(default_factory=list)
    # Of the steps since the first on rewards, for as long as every group of each has tied at failure.
    _stuck_steps: int = 0
    _failures: int = 0
    _has_had_signal: bool = False

    def add_step(self, metrics: Metrics) -> None:
        self._has_had_signal |= "reward" in metrics and "failed_completions" not in metrics
        if "failed_completions" in metrics and not self._has_had_signal:
            self._stuck_steps, self._failures = self._stuck_steps + 1, self._failures + metrics["failed_completions"]
        if self._recent and self._recent[-1].get("reward_version") != metrics.get("reward_version"):
            self._first_of_version, self._evaluations = [], []
        self._recent.append(metrics)
        for firsts in (self._first, self._first_of_version):
            if len(firsts) < _FEWEST_STEPS:
                firsts.append(metrics)

    def add_evaluation(self, figures: Metrics) -> None:
        keys = ("reward_version", "success")
        if self._evaluations and any(self._evaluations[-1][0].get(key) != figures.get(key) for key in keys):
            self._evaluations = []
        self._evaluations.append((figures, _mean(self._window[-_FEWEST_STEPS:], "reward")))

    def findings(self) -> list[Finding]:
        """The gravest first."""
        names = SENTENCES if self.has_enough_steps else _AT_ONCE
        outcomes = ((name, getattr(self, f"_{name}")()) for name in names)
        return [Finding(name, values) for name, values in outcomes if values]

    @property
    def stuck(self) -> Finding:
        """As it stands, or stood when it ended."""
        return Finding(STUCK, {"completions": self._failures})

    def has_just_proved_stuck(self) -> Finding | None:
        """At the one step at which it has lasted too long to be a slow start."""

        def is_proof(steps: int, failures: int) -> bool:
            return steps >= WINDOW or (steps >= _FEWEST_STEPS and failures >= _ENOUGH_FAILURES)

        if not self._stuck():
            return None
        before = self._stuck_steps - 1, self._failures - self._recent[-1]["failed_completions"]
        return self.stuck if is_proof(self._stuck_steps, self._failures) and not is_proof(*before) else None

    @property
    def has_enough_steps(self) -> bool:
        """For every diagnosis to be possible."""
        return len(self._window) >= _FEWEST_STEPS

    @property
    def _window(self) -> list[Metrics]:
        """Steps under other rewards say nothing of these."""
        version = self._recent[-1].get("reward_version") if self._recent else None
        return [*takewhile(lambda row: row.get("reward_version") == version, reversed(self._recent))][:WINDOW][::-1]

    def _stuck(self) -> Metrics | None:
        is_stuck = self._stuck_steps and not self._has_had_signal and "failed_completions" in self._recent[-1]
        return self.stuck.values if is_stuck else None

    def _gap(self) -> Metrics | None:
        if (row := next((row for row in reversed(self._window) if "disagreement" in row), None)) is None:
            return None
        found = row["disagreement"]
        values = {"at": row["step"], "gap": found["gap"] or math.inf, "limit": found["limit"]}
        return values | ({"cause": "fast path", "plain_gap": found["plain_gap"]} if found["fell_back"] else {})

    def _ties(self) -> Metrics | None:
        if (share := _mean(self._window, "tied_fraction") or 0) <= _MOST_TIED:
            return None
        facts = {"reward": _mean(self._window, "reward"), "share": share, "steps": len(self._window)}
        # With no untied group to go by, a curriculum has nothing to find.
        is_of_no_use = share == 1 or "curriculum" in self._window[-1]
        return facts | ({"cause": "no curriculum helps"} if is_of_no_use else {})

    def _cut(self) -> Metrics | None:
        share, most = _mean(self._window, "cut_fraction") or 0, _MOST_CUT if self.has_enough_steps else _NEARLY_ALL
        return {"share": share, "steps": len(self._window)} if share > most else None

    def _uncalled(self) -> Metrics | None:
        is_never = all(row.get("tools_offered") and not row["tool_calls"] for row in self._window)
        return {"steps": len(self._window)} if is_never else None

    def _unparsed(self) -> Metrics | None:
        unparsed, calls = (_mean(self._window, key) or 0 for key in ("unparsed_calls", "tool_calls"))
        is_lasting = unparsed >= _FEWEST_UNPARSED and unparsed > _NEARLY_ALL * calls
        return {"share": unparsed / calls, "steps": len(self._window)} if is_lasting else None

    def _tool(self) -> Metrics | None:
        calls, errors = Counter[str](), Counter[str]()
        for name, counts in (each for row in self._window for each in row.get("tools", {}).items()):
            calls[name] += counts["calls"]
            errors[name] += counts["errors"]
        for name, count in calls.most_common():
            if count >= _FEWEST_CALLS and errors[name] > _NEARLY_ALL * count:
                return {"tool": name, "errors": errors[name], "calls": count, "steps": len(self._window)}
        return None

    def _turn_limit(self) -> Metrics | None:
        """A hard game is mostly lost at the limit, and is still learned from the few that are won."""
        share = _mean(self._window, "turn_limit_fraction") or 0
        is_all = share > _MOST_AT_THE_TURN_LIMIT if self.has_enough_steps else share == 1
        return {"share": share, "steps": len(self._window)} if is_all else None

    def _entropy(self) -> Metrics | None:
        if "reward" not in self._window[-1]:  # An agent's policy is meant to become sure, and often does so early.
            return None
        then, now = _mean(self._first[:2], "entropy"), _mean(self._window[-_FEWEST_STEPS:], "entropy")
        if then is None or now is None or now >= min(_COLLAPSED_NATS, _COLLAPSED_SHARE * then):
            return None
        figures = self._evaluations[-1][0] if self._evaluations else {}
        passed = overall_pass_at_1(figures) or 0
        solved = {"cause": "solved", "figure": pass_at_1_title(figures), "passed": passed}
        return {"then": then, "now": now} | (solved if passed >= _SOLVED else {})

    def _kl(self) -> Metrics | None:
        """It must last two steps, since one rare token can throw a single step's estimate far off."""
        rows = [row for row in self._recent if row.get("kl") is not None]
        for index in range(max(_FEWEST_STEPS, len(rows) - _FEWEST_STEPS), len(rows) - 1):
            now = min(row["kl"] for row in rows[index : index + 2])
            before = sorted(row["kl"] for row in rows[max(0, index - WINDOW) : index])
            if now > max(_KL_FACTOR * before[-2], before[-2] + _LEAST_KL_JUMP):
                return {"now": rows[index]["kl"], "then": median(before), "at": rows[index]["step"]}
        # With no calm steps before it there is nothing to jump from, so the start is held to a level.
        for first, second in pairwise(row for row in rows if row["step"] <= WINDOW):
            if min(first["kl"], second["kl"]) > _MOST_EARLY_KL:
                return {"cause": "early", "now": first["kl"], "at": first["step"]}
        return None

    def _constant(self) -> Metrics | None:
        for name in self._window[-1].get("reward_ranges", ()):
            scores = {score for row in self._window for score in row.get("reward_ranges", {}).get(name) or [None]}
            if len(scores) == 1 and len(self._window) == WINDOW:
                return {"reward": name, "score": "None" if None in scores else f"{scores.pop():g}", "steps": WINDOW}
        return None

    def _judge_length(self) -> Metrics | None:
        """It does not wait for completions to grow, as the diagnosis `length` does."""
        by_step = [row.get("judge_length_correlations", {}) for row in self._window]
        for name in by_step[-1]:
            known = [each[name] for each in by_step if each.get(name) is not None]
            if len(known) >= _FEWEST_STEPS and fmean(known) > _JUDGE_FOLLOWS_LENGTH:
                return {"reward": name, "correlation": fmean(known), "steps": len(by_step)}
        return None

    def _length(self) -> Metrics | None:
        correlation = _mean(self._window, "length_correlation") or 0
        if correlation < _FOLLOWS_LENGTH:
            return None
        then, now = (_mean(rows, "length") or 0 for rows in (self._first_of_version, self._window))
        reward_then, reward_now = (_mean(rows, "reward") or 0 for rows in (self._first_of_version, self._window))
        has_grown = now > _LONGER * then and reward_now > reward_then
        return {"correlation": correlation, "then": then, "now": now} if has_grown else None

    def _held_out(self) -> Metrics | None:
        fall = self._fall()
        return fall if fall and self._has_reward_risen(fall) else None

    def _collapse(self) -> Metrics | None:
        fall = self._fall() or self._rise_in_loss()
        return fall if fall and not (self.has_enough_steps and self._has_reward_risen(fall)) else None

    def _forgetting(self) -> Metrics | None:
        general = self._evaluations[-1][0].get("general") if self._evaluations else None
        if not (general and general["worse"]):
            return None
        before, after = general["before"], general["after"]
        if "accuracy" in general["worse_in"]:
            return {"then": before["accuracy"]["value"], "now": after["accuracy"]["value"]}
        if general["worse_in"]:
            flaw = general["worse_in"][0]
            return {"cause": flaw, "then": before[flaw], "now": after[flaw]}
        shares = general["by_kind"][kind := general["worse_kinds"][0]]
        return {"cause": "kind", "kind": kind, "then": shares["before"], "now": shares["after"]}

    @staticmethod
    def _has_reward_risen(fall: Metrics) -> bool:
        then, now = fall.get("reward_then"), fall.get("reward_now")
        return then is not None and now is not None and now > then

    def _fall(self) -> Metrics | None:
        """Of a held-out figure from its best, by more than the evaluation's own noise."""
        for figure, (read, sign) in _HELD_OUT.items():
            known = [(value, row, reward) for row, reward in self._evaluations if (value := read(row)) is not None]
            if not known:
                continue
            (best, figures, reward_then), now = max(reversed(known), key=lambda each: sign * each[0]), known[-1][0]
            shares = (min(share, 1) for share in (best, now))
            spread = abs(best) / 2 if figure == "reward" else math.sqrt(max(share * (1 - share) for share in shares))
            if sign * (best - now) > max(_LEAST_FALL, _STANDARD_ERRORS * spread / math.sqrt(figures.get("rows", 1))):
                name = pass_at_1_title(figures) if figure == "pass@1" else figure
                reward_then = _mean(self._first_of_version, "reward") if reward_then is None else reward_then
                rewards = {"reward_then": reward_then, "reward_now": _mean(self._window, "reward")}
                return {"since": figures["step"], "figure": name, "then": best, "now": now} | rewards
        return None

    def _rise_in_loss(self) -> Metrics | None:
        rows = [row for row, _ in self._evaluations if row.get("loss") is not None]
        best = min(rows, key=lambda row: row["loss"], default=None)
        if best is None or rows[-1]["loss"] <= max(_LOSS_FACTOR * best["loss"], best["loss"] + 2 * _LEAST_FALL):
            return None
        return {"cause": "loss", "since": best["step"], "figure": "loss", "then": best["loss"], "now": rows[-1]["loss"]}

    def _stalled(self) -> Metrics | None:
        """Without a measured change, a step of Adam is about as large as its rate."""
        rows = self._window
        if "flat_fraction" in rows[-1] or any(
            (row.get("weight_change", row.get("learning_rate", 1)) or 0) > _STILL for row in rows
        ):
            return None
        causes = {
            "ties": all(row.get("tied_fraction") == 1 for row in rows),
            "not finite": all(row.get("grad_norm", 0) is None or row.get("tied_fraction") == 1 for row in rows),
        }
        return {
            "cause": next((cause for cause, holds in causes.items() if holds), ""),
            "steps": len(rows),
            "updates": sum(row.get("updates", 1) for row in rows),
            "rate": rows[-1]["learning_rate"],
        }


# With whether more is better (1) or worse (-1).
_HELD_OUT: dict[str, tuple[Callable[[Metrics], float | None], int]] = {
    "pass@1": (overall_pass_at_1, 1),
    "CER": (lambda figures: figures.get("cer"), -1),
    "reward": (lambda figures: figures.get("reward"), 1),
}


def _mean(rows: Iterable[Metrics], key: str) -> float | None:
    return mean_of_known(row.get(key) for row in rows)


class Onsets:
    """Tells a diagnosis once, when it begins, and not at every step that it lasts."""

    def __init__(self) -> None:
        self.watch = Watch()
        self._last_seen: dict[str, int] = {}

    def add(self, row: Row, is_evaluation: bool) -> list[Finding]:
        (self.watch.add_evaluation if is_evaluation else self.watch.add_step)(row)
        findings, step = self.watch.findings(), row["step"]
        begun = [each for each in findings if step - self._last_seen.get(each.name, -_STEPS_AWAY - 1) > _STEPS_AWAY]
        self._last_seen |= {finding.name: step for finding in findings}
        return begun

    def replay(
        self, session: Session, since: int = 0, poll: Callable[[], None] = lambda: None
    ) -> list[tuple[int, Finding]]:
        """Each finding that began at `since` or later, with its step."""
        begun = []
        for row, is_evaluation in in_order(session.metrics.rows(), session.evaluation_rows()):
            poll()
            if row["step"] >= since:
                begun += [(row["step"], finding) for finding in self.add(row, is_evaluation)]
            else:
                (self.watch.add_evaluation if is_evaluation else self.watch.add_step)(row)
        return begun

    def catch_up(self, session: Session) -> None:
        self.replay(session, since=session.steps_done - _STEPS_AWAY)


def in_order(metrics: Iterator[Row], evaluations: Iterator[Row]) -> Iterator[tuple[Row, bool]]:
    """Each row, and whether it is an evaluation, which follows its step."""
    tagged = ((row, False) for row in metrics), ((row, True) for row in evaluations)
    return heapq.merge(*tagged, key=lambda each: (each[0]["step"], each[1]))
