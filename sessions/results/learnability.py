"""Can it learn? The verdict of `tiller check --sample`, from groups that the real model writes, and its words."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

from engine.core.commands import assignment, command
from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.records import Group, Metrics
from engine.methods.advantages import is_tied
from engine.methods.metrics import mean_of_known, rollout_metrics
from engine.methods.success import PassRule
from engine.rewards.success import success_candidates
from engine.settings import Settings
from engine.settings.keys import Changes
from engine.settings.sweeps import arms_of
from presets import with_bundled_paths
from sessions.editing.partitions import with_partition
from sessions.editing.starting import sft_before
from sessions.formatting.transcripts import in_one_line
from sessions.formatting.wording import duration, interval, number, one_line, pass_at_1_title, question, shortened
from sessions.results.checking import Line
from sessions.store.session import Session

if TYPE_CHECKING:
    from engine.checking.trial import Responses, Trial

READY, NEEDS_SFT, ALREADY_SOLVED, TOO_SHORT = "ready", "needs_sft", "already_solved", "too_short"
# Twice as many are drawn before any verdict but `ready`.
_FEWEST_GROUPS, _FEWEST_COMPLETIONS = 8, 32
_MOST_TIED, _MOST_CUT, _SOLVED = 0.9, 0.5, 0.9
# Partial credit below this, with no success at all and half of the groups tied, is too faint a trail to follow.
_FAINT, _HALF = 0.25, 0.5
_LONGER, _LEAST_GAIN = 4, 0.1
_REPLIES, _LONGEST_PROMPT, _LONGEST_REPLY = 3, 100, 300

HEADING = "Can it learn?"
SENTENCES = {
    "drawn": "{completions} completions in {groups} groups, with a mean reward of {mean}.",
    "shares": "{tied_fraction:.0%} of the groups tied, and {cut_fraction:.0%} of the completions were cut.",
    "cut": "{cut_fraction:.0%} of the completions were cut.",
    "no_pass": "no pass@1: set train.success to the reward that means correct",
    "time": "The run would take about {time}, for {steps} steps at {step} each and its evaluations.",
    "next": "Next: {next}",
    # By the verdict's reason.
    "varies": "Ready. The rewards differ between completions, so there is something to learn from.",
    "given": "Ready. It learns from the rows' own responses.",
    "solved": "Already solved. Choose harder rows or a stricter reward, or first confirm it on the held-out rows.",
    "teachable": "It needs SFT first. The model hardly ever succeeds, and the rows' answers can teach it how.",
    "unteachable": "It needs SFT first, but the rows have no replies that would earn the reward. Add worked ones as "
    "`completion`, give partial credit, or choose a stronger model. Larger groups may yet find a success.",
    "responses": "Too short. The rows' own answers do not fit in the completion limit.",
    "gain": "Too short. The same completions scored better when they could go on.",
    "unfinished": "Too short. Most completions are cut before they come to an answer.",
}


@dataclass(frozen=True)
class Verdict:
    """`changes` are those that its next command makes."""

    name: str
    reason: str
    changes: Changes = field(default_factory=dict)
    can_sft: bool = False


def sample_run(
    settings: Settings,
    control: Control,
    source: str | None = None,
    changes: Changes | None = None,
    session: Session | None = None,
) -> Metrics:
    """`source` and `changes` are how a command would name these settings. A `session` is sampled where it stands."""
    from engine.checking.trial import Trial  # Loads MLX.

    if not settings.method.needs.model:
        raise InputError(f"--sample: {settings.method.name} has no language model to sample from.")
    arms = arms_of(settings)
    settings = with_bundled_paths(arms[0].settings if arms else settings)
    done = max(session.checkpoints.steps(), default=0) if session else 0
    state = session.checkpoints.load(done) if session and done else None
    settings = with_partition(session, settings) if session else settings
    with rewards_as_input(), closing(Trial(settings, control, state)) as trial:
        held_out, per_evaluation = trial.evaluate() if settings.train.eval_every or settings.rewards else ([], 0.0)
        if settings.method.scores_samples:
            verdict, groups = _verdict_on_rewards(settings, trial), trial.groups
        else:
            trial.draw(2 * settings.train.batch_size)
            groups = held_out if settings.scores_held_out else []
            verdict = solved(figures_of(settings, groups)) or Verdict(READY, "given")
    figures, train = figures_of(settings, groups), settings.train
    train = train.model_copy(update={"steps": train.steps_for(trial.rows)})
    # Under dynamic sampling, a step samples until it has enough groups that do not tie.
    rounds = min(settings.method.most_rounds, 1 / max(1 - (figures["tied_fraction"] or 0), 1e-3))
    steps, per_step = max(0, train.steps - done), trial.seconds_per_step * rounds
    evaluations = train.evaluations_from(done + 1) + (not done and train.evaluates_after(0))
    return {
        "verdict": verdict.name,
        "reason": verdict.reason,
        "next": source and _next_command(verdict, source, changes or {}, session),
        "changes": verdict.changes,
        "can_sft": verdict.can_sft,
        **figures,
        "replies": _replies(groups),
        "steps": steps * max(1, len(arms)),
        "seconds_per_step": per_step,
        "expected_seconds": (steps * per_step + evaluations * per_evaluation) * max(1, len(arms)),
    }


def figures_of(settings: Settings, groups: list[Group]) -> Metrics:
    """`credit` is the mean score, from 0 to 1, of the reward behind pass@1."""
    rule = success_candidates(settings).among(groups) if groups else None
    scores = rollout_metrics(groups) if groups else {}
    rivals = [[each.counted_reward for each in group.rollouts] for group in groups]
    competes = settings.method.scores_samples and all(len(each) > 1 for each in rivals)
    return {
        "groups": len(groups),
        "completions": sum(map(len, rivals)),
        "pass_at_1": rule.figures(groups)["overall_pass_at_1"] if rule else None,
        "success": rule.name if rule else None,
        "credit": _credit(rule, groups) if rule else None,
        "tied_fraction": fmean(map(is_tied, rivals)) if competes else None,
        **{key: scores.get(key) for key in ("cut_fraction", "reward", "rewards", "length")},
    }


def _credit(rule: PassRule, groups: list[Group]) -> float:
    return mean_of_known(measure.mean(group) for measure in rule.measures for group in groups) or 0.0


def _verdict_on_rewards(settings: Settings, trial: "Trial") -> Verdict:
    sampling = settings.method.sampling
    assert sampling
    count = max(_FEWEST_GROUPS, math.ceil(_FEWEST_COMPLETIONS / sampling.copies))
    for wanted in (count, 2 * count):
        trial.draw(wanted)
        figures = figures_of(settings, trial.groups)
        # With one completion a prompt, as under PPO, those of different prompts are compared.
        is_flat = is_tied([each.counted_reward for group in trial.groups for each in group.rollouts])
        passed, tied = figures["pass_at_1"], figures["tied_fraction"] or 0
        has_signal = not is_flat and tied <= _MOST_TIED
        is_faint = bool(passed) and not passed["value"] and figures["credit"] < _FAINT and tied >= _HALF
        # A model that often succeeds within the limit can learn to keep to it.
        is_cut = figures["cut_fraction"] > _MOST_CUT and not (has_signal and passed and passed["value"] >= _FAINT)
        if has_signal and not (is_faint or is_cut or solved(figures)):
            return Verdict(READY, "varies")
    if verdict := solved(figures, settings.full_marks):
        return verdict
    responses = _responses(settings, trial)
    can_sft = responses.reward is not None and responses.reward > (figures["reward"] or 0)
    if can_sft and fmean(length >= sampling.max_length for length in responses.lengths) > _HALF:
        return _too_short("responses", 3 * max(responses.lengths) // 2, can_sft)
    if is_cut:
        longer = trial.draw_again(count // 2, limit := _LONGER * sampling.max_length)
        if _has_gained(figures_of(settings, trial.groups[: len(longer)]), figures_of(settings, longer)):
            return _too_short("gain", limit, can_sft)
        if _is_still_thinking(trial.groups) or not (has_signal or can_sft or _mostly_ends(longer)):
            return _too_short("unfinished", limit, can_sft)
    if has_signal and not (is_faint and can_sft):
        return Verdict(READY, "varies", can_sft=can_sft)
    if can_sft:
        return Verdict(NEEDS_SFT, "teachable", can_sft=True)
    return Verdict(NEEDS_SFT, "unteachable", {"method.num_generations": 4 * sampling.copies})


def solved(figures: Metrics, full_marks: float = math.inf) -> Verdict | None:
    """Where other rewards still tell the right completions apart, there is yet something to learn."""
    tied = figures["tied_fraction"]
    if passed := figures["pass_at_1"]:
        is_solved = passed["value"] >= _SOLVED and (tied is None or tied >= _HALF)
    else:
        is_solved = tied == 1 and (figures["reward"] or 0) >= full_marks > 0
    return Verdict(ALREADY_SOLVED, "solved", {"train.steps": 1}) if is_solved else None


def _too_short(reason: str, limit: int, can_sft: bool) -> Verdict:
    return Verdict(TOO_SHORT, reason, {"method.max_completion_length": 8 * math.ceil(limit / 8)}, can_sft)


def _responses(settings: Settings, trial: "Trial") -> "Responses":
    from engine.checking.trial import Responses

    with suppress(InputError):
        return trial.responses(sft_before(settings))
    return Responses()


def _has_gained(before: Metrics, after: Metrics) -> bool:
    if not (before["pass_at_1"] and after["pass_at_1"]):
        return bool((after["reward"] or 0) - (before["reward"] or 0) >= _LEAST_GAIN)
    finds_a_first = not before["pass_at_1"]["value"] and after["pass_at_1"]["value"] > 0
    return bool(finds_a_first or after["credit"] - before["credit"] >= _LEAST_GAIN)


def _is_still_thinking(groups: list[Group]) -> bool:
    texts = [each.completion for group in groups for each in group.rollouts]
    return fmean("<think>" in text and "</think>" not in text for text in texts) > _MOST_CUT


def _mostly_ends(groups: list[Group]) -> bool:
    return bool(rollout_metrics(groups)["cut_fraction"] <= _MOST_CUT)


def _next_command(verdict: Verdict, source: str, changes: Changes, session: Session | None) -> str:
    if verdict.name == READY:
        words = ["resume", str(session.folder)] if session else ["run", source]
    elif verdict.name == ALREADY_SOLVED and session:
        return command("tiller", "eval", session.folder)
    elif verdict.name == ALREADY_SOLVED:
        words = ["run", source]
    elif verdict.name == NEEDS_SFT and verdict.can_sft:
        words = ["run", str(session.folder) if session else source, "--sft-first"]
    else:
        words = ["check", source, "--sample"]
    assigned = (word for each in (changes | verdict.changes).items() for word in ("--set", assignment(*each)))
    return command("tiller", *words, *assigned)


def _replies(groups: list[Group]) -> list[Metrics]:
    """The best, the worst and one between, each to a prompt of its own."""
    ranked = sorted(groups, key=lambda group: -max(each.reward or 0.0 for each in group.rollouts))
    places = sorted({place * (len(ranked) - 1) // (_REPLIES - 1) for place in range(_REPLIES)}) if ranked else []
    replies = []
    for place in places:
        group, choose = ranked[place], min if place == places[-1] > 0 else max
        reply = choose(group.rollouts, key=lambda each: each.reward or 0.0)
        text = in_one_line(reply, _LONGEST_REPLY) if reply.turns else reply.completion
        about = {"reward": reply.reward, "rewards": reply.rewards, "finish": reply.finish}
        replies.append({"prompt": question(group.prompt), "answer": group.answer, "completion": text} | about)
    return replies


def describe_sampled(sampled: Metrics, translate: Callable[[str], str] = str, with_command: bool = True) -> list[Line]:
    """The verdict comes last, where a terminal leaves it in sight."""

    def line(key: str, is_warning: bool = False, **more: object) -> Line:
        return Line(one_line(translate(SENTENCES[key]).format(**sampled, **more)), is_warning)

    lines = []
    for reply in sampled["replies"]:
        lines.append(Line(one_line(shortened(reply["prompt"], _LONGEST_PROMPT))))
        lines.append(Line(one_line(f"  {number(reply['reward'])}  {shortened(reply['completion'], _LONGEST_REPLY)}")))
    if sampled["groups"]:
        lines.append(line("drawn", mean=number(sampled["reward"])))
        passed = sampled["pass_at_1"] and f"{pass_at_1_title(sampled)} {interval(sampled['pass_at_1'], '.2f')}"
        lines.append(Line(one_line(passed)) if passed else line("no_pass"))
        lines.append(line("cut" if sampled["tied_fraction"] is None else "shares", sampled["cut_fraction"] > _MOST_CUT))
    lines.append(line("time", time=duration(sampled["expected_seconds"]), step=f"{sampled['seconds_per_step']:.3g} s"))
    lines.append(line(sampled["reason"], sampled["verdict"] != READY))
    return lines + ([line("next")] if with_command and sampled["next"] else [])
