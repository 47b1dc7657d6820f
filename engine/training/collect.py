"""The sampling half of a step: from examples to groups of written completions."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from engine.core.control import Control
from engine.core.events import GroupsUpdated, ImageShown, Progress
from engine.core.randomness import Key
from engine.core.records import Group, Rollout
from engine.data.examples import Examples
from engine.data.previews import preview
from engine.data.shapes import Example
from engine.models.policy import Policy
from engine.rewards.early import Finished
from engine.sampling.decoding import Sample, decode
from engine.tokens.chat import Chat, EncodedPrompt
from engine.tokens.sequences import reply_weights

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
    on_finished: Callable[[list[Finished]], None] | None = None,
) -> Generation:
    """Each rank writes its own tasks' completions, and is given the others'."""
    image_names = [show_images(task.images, control) if streamed else [] for task in tasks]
    own = control.ranks.own(list(range(len(tasks))))
    by_task = {number: [Sample((*tasks[number].key, index)) for index in range(copies)] for number in own}
    samples = [sample for group in by_task.values() for sample in group]
    unreported = {number * copies + index: each for number in own for index, each in enumerate(by_task[number])}
    next_update, is_decoding = time.monotonic() + _SECONDS_BETWEEN_UPDATES, False

    def groups() -> list[Group]:
        return [_group(policy, step, each, tasks[each], by_task[each], image_names[each]) for each in own]

    def report_finished() -> None:
        finished = []
        for place in [place for place, sample in unreported.items() if on_finished and sample.finish]:
            task, sample = tasks[place // copies], unreported.pop(place)
            finished.append(Finished(place, policy.chat.decode(task.prompt, sample.token_ids), task.example.answer))
        if on_finished and finished:
            on_finished(finished)

    def between_prompts() -> None:
        nonlocal is_decoding
        is_decoding = False
        if streamed:
            control.emit(Progress("prompt"))
        control.poll()

    def between_tokens() -> None:
        nonlocal next_update, is_decoding
        report_finished()
        is_due = time.monotonic() >= next_update
        if streamed and (is_due or not is_decoding):
            control.emit(Progress("sampling", max(len(sample.token_ids) for sample in samples), limit))
        if streamed and is_due:
            control.emit(GroupsUpdated(groups()))
            next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        is_decoding = True
        control.poll()

    if any(image_names):  # An image is slow to read, and can be on screen meanwhile.
        control.emit(GroupsUpdated(groups()))
    if own:
        prompts = [tasks[number].prompt.token_ids for number in own]
        decode(policy, prompts, samples, temperature, limit, between_tokens, between_prompts)
    report_finished()
    written = control.ranks.gather_groups(groups())
    tokens = sum(len(rollout.token_ids) for group in written for rollout in group.rollouts)
    return Generation(written, control.ranks.sum(sum(sample.summed_entropy for sample in samples)) / tokens)


def sampled_weights(chat: Chat, rollout: Rollout, modifiers: list[str]) -> list[float]:
    """Under `loss_scale`. The completion's text may begin with a tag that the template wrote, and its tokens do not."""
    if not modifiers:
        return [1.0] * len(rollout.token_ids)
    opened = rollout.completion.removesuffix(chat.decode(EncodedPrompt([], ""), rollout.token_ids))
    return reply_weights(chat, rollout.token_ids, modifiers, opened)


def add_token_texts(chat: Chat, group: Group, prompt: list[int]) -> None:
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
