"""Answers a typed prompt with the policy as it is, and as it began. No state of the run changes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.core.control import Control, Unshown
from engine.core.errors import InputError
from engine.core.records import Question, Rollout, as_turns
from engine.data.dataset import Dataset
from engine.data.images import image_source
from engine.data.pixels import bounded
from engine.data.rows.messages import with_image_places
from engine.data.rows.shapes import DEFAULT_IMAGE_INSTRUCTION, Example
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.tokens.chat import Tools
from engine.tokens.tasks import Task, TaskEncoder
from engine.training.collect import collect
from engine.training.scoring import Scoring

# For a method that samples nothing itself.
_GREEDY = Sampling(temperature=0.0, max_length=128)


def answer_both_ways(
    policy: Policy, dataset: Dataset, scoring: Scoring, question: Question, control: Control
) -> list[Rollout]:
    """Both draw the same random numbers, so they differ by what was learned and not by luck."""
    sampling, control = replace(policy.settings.method.sampling or _GREEDY, copies=1), Unshown(control)
    with scoring.apart() as scorer:
        if pool := scorer.pool:
            task = _episode_task(policy, question, dataset, pool.interface(control).tools)
        else:
            task = _task(policy, question)
        current = collect(policy, [task], 0, sampling, control, pool=pool)
        with policy.as_reference():
            first = collect(policy, [task], 0, sampling, control, pool=pool)
        both = replace(current.groups[0], rollouts=[*current.groups[0].rollouts, *first.groups[0].rollouts])
        for rollout in both.rollouts if pool else ():
            rollout.episode["prompt"] = both.prompt
        [both] = scorer.judges.show([both], [task.images])
        return scoring.score_apart(both, current.tasks[0].turns, scorer, control).rollouts


def _episode_task(policy: Policy, question: Question, dataset: Dataset, tools: list[dict[str, Any]]) -> Task:
    """A held-out row gives `reset` its columns, and the prompt too unless one is typed."""
    settings, rows = policy.settings, dataset.held_out if dataset.held_out.indices else dataset.train
    index = rows.indices[question.attempt % len(rows.indices)]
    if question.text.strip() or question.image:
        task = _task(policy, replace(question, history=[]), tools)
        return replace(task, example=replace(task.example, columns=rows.examples[index].columns, tools=tools))
    encoder = TaskEncoder(policy.chat, policy.config, settings, tools)
    if not (drawn := encoder.encode(rows.examples, index, (settings.seed, "try", question.attempt), to_sample=True)):
        raise InputError(
            f"{rows.examples.describe_row(index)} is past data.max_prompt_length. Try again, or type a prompt."
        )
    return drawn


def _task(policy: Policy, question: Question, tools: Tools = ()) -> Task:
    data = policy.settings.data
    text = question.text or (data.instruction or DEFAULT_IMAGE_INSTRUCTION if question.image else "")
    if data.instruction and text.strip() and not text.startswith(data.instruction):
        text = f"{data.instruction}\n\n{text}"
    # A model with no chat template knows no earlier turns.
    history = question.history if policy.chat.has_turns else []
    asked = [*history, *as_turns(text)] if history else text
    try:
        sources = image_source(str(Path(question.image).expanduser()), Path.cwd()).pages() if question.image else []
        images = [bounded(source.load(), data.max_pixels) for source in sources]
        system = [{"role": "system", "content": data.system}] if data.system else []
        turns = [*system, *as_turns(with_image_places(asked, len(images)) if images else asked)]
        prompt = policy.chat.encode(turns, images, tools)
    except ValueError as error:
        raise InputError(f"That prompt cannot be tried: {error}.") from error
    if not (text.strip() and 0 < len(prompt) <= data.max_prompt_length):
        raise InputError(
            f"A prompt needs some text, and at most {data.max_prompt_length} tokens with the conversation before it."
        )
    example = Example(asked, question.answer or None, None, {})
    return Task(example, prompt, (policy.settings.seed, "try", question.attempt), tuple(images), turns=turns)
