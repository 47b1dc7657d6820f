"""How much better is it, and was that skill or format? Both are answered from the held-out rows."""

from statistics import fmean

from engine.core.control import Control
from engine.core.intervals import direction
from engine.core.records import Metrics, Rollout
from engine.data.dataset import Dataset
from engine.host.secrets import without_secrets
from engine.methods.success import PassRule
from engine.rewards.success import rewards_of_form, success_candidates
from engine.settings import Settings
from sessions.compare.figures import Figure, Measurement, ks_for, own_figure, pass_at, prompts_of, total_reward
from sessions.editing.partitions import count_trained
from sessions.formatting.transcripts import in_lines
from sessions.formatting.wording import question
from sessions.report.division import SortedRow, divide, sort_replies
from sessions.report.measuring import Measurer
from sessions.report.stages import Stage, stages_of
from sessions.store.session import Session

DEFAULT_SAMPLES = 8
_EXAMPLES, _LONGEST_TEXT = 5, 2000
_NO_DIVISION: Metrics = {"verdict": None}


def held_out_answers(
    session: Session, step: int, settings: Settings, dataset: Dataset, samples: int | None, control: Control
) -> tuple[Metrics, Metrics]:
    """The gain, and its division. Each has a `problem` instead if it cannot be told."""
    too_few = {"verdict": None, "problem": "no rows"}
    if len(dataset.held_out.indices) < 2:
        return too_few, too_few
    stages = stages_of(session, step)
    if settings.method.needs.reference and not settings.scores_held_out:
        stages = [stage for stage in stages if stage.owner is session]  # Its figure is relative to where it began.
    with_range = settings.model_copy(update={"curriculum": settings.curriculum or session.settings.curriculum})
    candidates = success_candidates(with_range)
    terms = _terms(settings, samples) if candidates.likeliest else [settings]
    measured = Measurer(session, dataset, control).measure(stages, terms)
    own, wide = measured[0], measured[-1]
    if len(set(prompts_of(own))) < 2:
        return too_few, too_few

    rule = candidates.among(own[0].groups + own[-1].groups)
    reward = total_reward(own) if settings.scores_held_out else None
    figure = pass_at(1, rule, own) if rule else reward or own_figure(settings.method, own)
    ks = ks_for(terms[-1].train.eval_samples) if rule else []
    by_k = {k: pass_at(k, rule, wide) if k > 1 else figure for k in ks if rule}
    change = figure.change()
    gain = {
        "verdict": {1: "better", 0: "not shown", -1: "worse"}[direction(change) * figure.sign],
        "figure": figure.name,
        "success": rule and rule.name,
        "change": change,
        "rows": len(figure.prompts),
        "rows_needed": None if direction(change) else figure.rows_to_show(),
        "skipped_rows": own[0].skipped_rows,
        "trained_rows": count_trained(session, step, own[-1].groups),
        "sampling": [_sampling(each) for each in terms] if reward else [],
        "stages": [_of_stage(place, stage, figure, by_k) for place, stage in enumerate(stages)],
        "reward": reward and {"before": reward.level(0), "after": reward.level(-1), "change": reward.change()},
    }
    if reward is None:
        return gain, _NO_DIVISION | {"problem": "no reward"}
    if rule is None and set(settings.reward_names) != set(rewards_of_form(settings)):
        return gain, _NO_DIVISION | {"problem": "no success"}
    before, after = (sort_replies(settings, rule, each.groups, control) for each in (own[0], own[-1]))
    # Where no more replies pass, the reward may still have risen, for brevity or for partial credit.
    divided = reward if gain["verdict"] == "not shown" and direction(reward.change()) > 0 else figure
    examples = _examples(rule, (own[0], own[-1]), (before, after)) if rule else {}
    return gain | examples, divide(divided, before, after)


def _terms(settings: Settings, samples: int | None) -> list[Settings]:
    """Those of pass@1, and last those of pass@k. They are two only if the run evaluates greedily."""

    def sampling(count: int, temperature: float | None) -> Settings:
        train = settings.train.model_copy(update={"eval_samples": count, "eval_temperature": temperature})
        return settings.model_copy(update={"train": train})

    samples = samples or max(DEFAULT_SAMPLES, settings.train.eval_samples)
    if settings.evaluation_temperature:
        return [sampling(samples, settings.evaluation_temperature)]
    warm = sampling(samples, sampling(samples, None).evaluation_temperature or 1.0)
    return [settings, warm] if samples > 1 else [settings]


def _sampling(settings: Settings) -> Metrics:
    return {"samples": settings.train.eval_samples, "temperature": settings.evaluation_temperature}


def _of_stage(place: int, stage: Stage, figure: Figure, by_k: dict[int, Figure]) -> Metrics:
    found = stage.to_json() | {
        "figure": figure.level(place),
        "pass_at_k": {str(k): each.level(place) for k, each in by_k.items()},
    }
    if place:
        found["change"], found["change_from_previous"] = figure.change(0, place), figure.change(place - 1, place)
        found["gain_at_k"] = {str(k): each.change(0, place) for k, each in by_k.items()}
    return found


def _examples(
    rule: PassRule, ends: tuple[Measurement, Measurement], kinds: tuple[list[SortedRow], list[SortedRow]]
) -> Metrics:
    """The rows that changed most. A row is right if more than half of its samples are."""
    changed: dict[bool, list[tuple[float, Metrics]]] = {True: [], False: []}
    for then, now, old, new in zip(ends[0].groups, ends[1].groups, *kinds, strict=True):
        before, after = rule.passes(then), rule.passes(now)
        if (is_right := fmean(after) > 0.5) == (fmean(before) > 0.5):
            continue
        # Two that drew the same random numbers.
        index = list(zip(before, after, strict=True)).index((not is_right, is_right))
        example = {
            "prompt": _clipped(question(now.prompt)),
            "images": now.images,
            "answer": None if now.answer is None else _clipped(str(now.answer)),
            "before": _reply(then.rollouts[index]),
            "after": _reply(now.rollouts[index]),
            "kinds": [old.kinds[index], new.kinds[index]],
        }
        changed[is_right].append((-abs(fmean(after) - fmean(before)), example))
    found: Metrics = {}
    for name, rows in (("became_right", changed[True]), ("became_wrong", changed[False])):
        largest = sorted(rows, key=lambda row: row[0])[:_EXAMPLES]
        found[name] = {"rows": len(rows), "examples": [example for _, example in largest]}
    return found


def _reply(rollout: Rollout) -> str:
    return _clipped(in_lines(rollout) if rollout.turns else rollout.completion)


def _clipped(text: str) -> str:
    text, half = without_secrets(text), _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}\n…\n{text[-half:]}"
