"""The report itself, as plain data."""

import json
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean, median

from engine.checking.memory import Outline, outline_of, training_bytes, weight_bytes
from engine.checking.rows import MeasuredRow, measure_episodes, measure_rows, spans
from engine.core.control import Control
from engine.core.errors import InputError, rewards_as_input
from engine.core.records import Group, Metrics, Rollout
from engine.data.curriculum.feed import Feed
from engine.data.dataset import Dataset, load_dataset
from engine.data.rows.code_tests import is_of_tests, read_tests, solution_of
from engine.data.rows.shapes import Example
from engine.data.sources import encodings_of
from engine.episodes.written import play_written
from engine.host.device import memory_limit_bytes
from engine.methods.base import REWARD_MODEL
from engine.models.judge import judge_settings
from engine.models.load import naming, settings_for
from engine.models.weights.adapters import checked_adapter_config, chosen_layers
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from engine.settings.sizes import check_sizes
from engine.settings.sweeps import arms_of
from engine.tokens.tasks import TaskEncoder
from engine.trainer import build_trainer
from engine.training.scoring import check_rows_suffice

_ROWS_REWARDED = 16
# Characters. An id or a label is shorter, and a passage longer.
_LONG_TEXT = 80
_TRIED = ("the answer", "another row's", "nothing")


def check(settings: Settings, control: Control, samples: Sequence[str] = ()) -> Metrics:
    """`samples` are completions of the user's own, to score for the first row."""
    if samples and not settings.scores_held_out:
        raise InputError(f"--completion: {settings.method.name} has no rewards to score it with.")
    for each in [settings, *(arm.settings for arm in arms_of(settings))]:
        check_sizes(each)
    if arms := arms_of(settings):
        return check(arms[0].settings, control, samples) | {"sweep": [arm.name for arm in arms]}
    about: Metrics = {"method": settings.method.name, "subject": settings.subject}
    if not settings.method.needs.model:
        with closing(build_trainer(settings, control)) as trainer:
            step = trainer.step(control)
        return about | {"trial_step": {key: value for key, value in step.metrics.items() if type(value) is float}}
    dataset = load_dataset(settings.pinned_data, control, settings.method)
    Feed(dataset, settings.seed, settings.curriculum)
    check_rows_suffice(settings, dataset)
    if settings.model.adapter:
        checked_adapter_config(settings)
    outline, unused = outline_of(settings, dataset.has_images, control), dataset.train.examples.unused_columns
    roles = dataset.train.examples.roles
    for reward in settings.rewards:
        if reward.runs_code:  # The model is not meant to see the tests or the solution.
            roles["tests"] = read_tests(dataset.train.examples[dataset.train.indices[0]].columns, reward.tests).column
            unused = {name: size for name, size in unused.items() if not is_of_tests(name) and name != reward.tests}
    if settings.lora.rank:
        chosen_layers(outline.network, settings.lora)
    if settings.environment:
        rows, about["environment"] = measure_episodes(outline.chat, settings, dataset.train, control)
    else:
        rows = measure_rows(outline.chat, settings, dataset.train.examples, dataset.train.indices)
    return about | {
        "columns": roles,
        "unused_columns": list(unused),
        # A map leaves behind the columns that it made the prompt from.
        "unused_long_columns": [
            name for name, length in unused.items() if length >= _LONG_TEXT and not settings.data.map
        ],
        "encodings": sorted({name for part in settings.data.parts().values() for name in encodings_of(part)}),
        "rows": len(dataset.train.indices),
        "held_out_rows": len(dataset.held_out.indices),
        "buckets": dataset.bucket_order,
        "steps": settings.train.steps_for(len(dataset.train.indices)),
        "example": _example(outline, rows[0]),
        "thinking": _thinking(settings, outline),
        "tokens": _lengths(settings, rows),
        "rewards": _rewards(settings, dataset, rows, control) if settings.scores_held_out else {},
        **({"samples": _score_samples(settings, outline, dataset, rows[0], samples, control)} if samples else {}),
        "memory": _memory(settings, outline, dataset, rows, control),
    }


def _example(outline: Outline, row: MeasuredRow) -> Metrics:
    """A list of (text, weight) for each response. One that is yet to be sampled has no text."""
    sampled = [[(outline.chat.as_seen(row.prompt.token_ids), 0.0), (None, 1.0)]]
    return {"row": row.index + 1, "spans": [spans(outline.chat, each) for each in row.responses] or sampled}


def _thinking(settings: Settings, outline: Outline) -> Metrics | None:
    if (thinks := outline.chat.thinks()) is None:
        return None
    is_set = "enable_thinking" in (settings.data.template_options or {})
    return {"on": thinks, "chosen_by": "data.template_options" if is_set else "template"}


def _lengths(settings: Settings, rows: list[MeasuredRow]) -> Metrics:
    data, limit = settings.data, settings.method.sampling and settings.method.sampling.max_length
    counted = {
        "prompt": ([len(row.prompt) for row in rows], "data.max_prompt_length", data.max_prompt_length),
        "whole": (
            [max(len(each.weights) for each in row.responses) for row in rows if row.responses],
            "data.max_length",
            data.max_length,
        ),
        "answer": ([len(row.answer) for row in rows if row.answer], "method.max_completion_length", limit),
    }
    return {
        part: {"rows": len(lengths), "least": min(lengths), "median": median(lengths), "most": max(lengths)}
        | {"setting": key, "limit": most, "over": sum(length > most for length in lengths)}
        for part, (lengths, key, most) in counted.items()
        if lengths and most
    }


def _rewards(settings: Settings, dataset: Dataset, rows: list[MeasuredRow], control: Control) -> Metrics:
    """Each reward's mean score for a row's own answer, for a different one, and for an empty completion."""
    examples = [dataset.train.examples[row.index] for row in rows[:: max(1, len(rows) // _ROWS_REWARDED)]]
    texts, groups = [_right_reply(settings, example) for example in examples], []
    for number, right in enumerate(texts):
        wrong = next((text for text in texts[number + 1 :] + texts if text != right), "?")
        groups.append(_group(number, examples[number], [Rollout(text, [], [], "stop") for text in (right, wrong, "")]))
    with closing(Scorer(settings, len(dataset.train.indices))) as scorer, rewards_as_input():
        scored = scorer.score(scorer.judges.show(groups, map(dataset.train.examples.load_images, examples)), control)

    def of_reward(name: str, weight: float) -> Metrics:
        scores = [[rollout.rewards[name] for rollout in group.rollouts] for group in scored]
        known = ([score for score in column if score is not None] for column in zip(*scores, strict=True))
        means = {tried: fmean(column) if column else None for tried, column in zip(_TRIED, known, strict=True)}
        beaten = (
            sum(weight * (wrong or 0) > weight * (right or 0) for right, wrong, _ in scores) if any(texts) else None
        )
        return {"weight": weight, "means": means, "rows": len(scores), "wrong_wins": beaten}

    return {name: of_reward(name, weight) for name, weight in settings.reward_weights if name != REWARD_MODEL}


def _right_reply(settings: Settings, example: Example) -> str:
    if any(reward.runs_code for reward in settings.rewards) and (solution := solution_of(example.columns)):
        return solution
    answer, callees = example.answer, [reward.callee for reward in settings.rewards]
    if "json_match" in callees and isinstance(answer, dict | list):
        return json.dumps(answer, ensure_ascii=False)
    answer = answer[0] if isinstance(answer, list) and answer else answer
    return "" if answer is None else str(answer)


def _score_samples(
    settings: Settings, outline: Outline, dataset: Dataset, row: MeasuredRow, samples: Sequence[str], control: Control
) -> list[Metrics]:
    chat, examples, example = outline.chat, dataset.train.examples, dataset.train.examples[row.index]
    with closing(Scorer(settings, len(dataset.train.indices))) as scorer, rewards_as_input():
        group = _group(0, example, [Rollout(text, chat.encode_text(text), [], "stop") for text in samples])
        if pool := scorer.pool:
            encoder = TaskEncoder(chat, {}, settings, pool.interface(control).tools)
            if task := encoder.encode(examples, row.index, (settings.seed, "sample", 1, 0), True):
                group = play_written(pool, chat, settings, task, samples, control)
        [group] = scorer.score(scorer.judges.show([group], [examples.load_images(example)]), control)
    of_row = {"row": row.index + 1, "answer": example.answer}
    return [
        of_row
        | {"completion": text, "rewards": each.rewards, "reward": each.reward}
        | {"turns": each.turns, "printed": each.printed}
        for text, each in zip(samples, group.rollouts, strict=True)
    ]


def _group(number: int, example: Example, rollouts: list[Rollout]) -> Group:
    return Group(1, number, example.prompt, example.answer, example.bucket, example.columns, rollouts)


def _memory(
    settings: Settings, outline: Outline, dataset: Dataset, rows: list[MeasuredRow], control: Control
) -> Metrics:
    parts = training_bytes(outline, settings, rows)
    method, train = settings.method, settings.train
    is_own_reference = method.has_reference and "ref_model" not in method.other_models
    # Under a LoRA, the reference and the base are the same network with another adapter.
    if not settings.lora.rank and (copies := is_own_reference + bool(train.general_check or train.replay)):
        parts["starting weights"] = copies * parts["weights"]
    for key in method.other_models:
        with naming(key):
            own = settings_for(settings, key)
            other = outline_of(own, dataset.has_images and key == "ref_model", control, trains=False)
        parts[key.replace("_", " ")] = weight_bytes(other, own, trains=False)
    for model in {settings.judge_model(judge) for judge in settings.judges if not judge.url}:
        own = judge_settings(model)
        parts["judge"] = parts.get("judge", 0) + weight_bytes(outline_of(own, False, control, False), own, trains=False)
    return {"parts": parts, "estimate": sum(parts.values()), "available": memory_limit_bytes()}
