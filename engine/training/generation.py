"""The sampling half of a step: from examples to groups of written completions."""

import time
from dataclasses import dataclass

from PIL import Image

from engine.data.examples import Examples
from engine.data.previews import preview
from engine.data.shapes import Example
from engine.events import GroupsUpdated, ImageShown, Progress
from engine.models.chat import Chat, EncodedPrompt
from engine.models.conversations import reply_weights
from engine.models.policy import Policy
from engine.models.sampling import Sample, decode
from engine.randomness import Key
from engine.records import Group, Rollout
from engine.trainer import Control

# Turning tokens into text for the screen after every token would slow a fast device.
_SECONDS_BETWEEN_UPDATES = 0.1


@dataclass(frozen=True)
class Task:
    """An example ready to be sampled. Sample `i` draws its randomness from `(*key, i)`."""

    example: Example
    prompt: EncodedPrompt
    key: Key
    images: tuple[Image.Image, ...] = ()


@dataclass(frozen=True)
class Generation:
    groups: list[Group]
    entropy: float


def prepare_task(policy: Policy, examples: Examples, index: int, key: Key) -> Task | None:
    """None if the prompt is too long, or has no tokens. Cutting it would change the question."""
    example = examples[index]
    with examples.naming_row(index):
        images = examples.load_images(example)
        prompt = policy.chat.encode(examples.model_input(example), images, example.tools)
    fits = 0 < len(prompt.token_ids) <= policy.settings.data.max_prompt_length
    return Task(example, prompt, key, tuple(images)) if fits else None


def generate(
    policy: Policy,
    tasks: list[Task],
    control: Control,
    *,
    step: int,
    copies: int,
    temperature: float,
    limit: int,
    streamed: bool,
) -> Generation:
    by_task = [[Sample((*task.key, index)) for index in range(copies)] for task in tasks]
    samples = [sample for group in by_task for sample in group]
    image_names = [show_images(task.images, control) if streamed else [] for task in tasks]
    # An image is slow to read, and can be on screen meanwhile.
    next_update = time.monotonic() + (0 if any(image_names) else _SECONDS_BETWEEN_UPDATES)

    def groups() -> list[Group]:
        parts = zip(tasks, by_task, image_names, strict=True)
        return [_group(policy, step, number, *each) for number, each in enumerate(parts)]

    def between_tokens() -> None:
        nonlocal next_update
        if streamed and time.monotonic() >= next_update:
            control.emit(Progress("sampling", max(len(sample.token_ids) for sample in samples), limit))
            control.emit(GroupsUpdated(groups()))
            next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        control.poll()

    decode(policy, [task.prompt.token_ids for task in tasks], samples, temperature, limit, between_tokens)
    tokens = sum(len(sample.token_ids) for sample in samples)
    return Generation(groups(), sum(sample.summed_entropy for sample in samples) / tokens)


def sampled_weights(chat: Chat, rollout: Rollout, modifiers: list[str]) -> list[float]:
    """Under `loss_scale`. The completion's text may begin with a tag that the template wrote, and its tokens do not."""
    if not modifiers:
        return [1.0] * len(rollout.token_ids)
    opened = rollout.completion.removesuffix(chat.decode(EncodedPrompt([], ""), rollout.token_ids))
    return reply_weights(chat, rollout.token_ids, modifiers, opened)


def spell_out(chat: Chat, group: Group, prompt: list[int]) -> None:
    """Adds to a group what it takes to inspect it with no tokenizer."""
    group.model_input = chat.as_seen(prompt)
    for rollout in group.rollouts:
        rollout.token_texts = chat.token_texts(rollout.token_ids)


def show_images(images: tuple[Image.Image, ...], control: Control) -> list[str]:
    """Hands over a copy of each, and gives their names."""
    shown = [ImageShown(*preview(image)) for image in images]
    for event in shown:
        control.emit(event)
    return [event.name for event in shown]


def _group(policy: Policy, step: int, number: int, task: Task, samples: list[Sample], images: list[str]) -> Group:
    rollouts = [
        Rollout(policy.chat.decode(task.prompt, each.token_ids), [*each.token_ids], [*each.logprobs], each.finish)
        for each in samples
    ]
    example = task.example
    return Group(step, number, example.prompt, example.answer, example.bucket, example.columns, rollouts, images=images)
