"""From tasks to a batch: their responses, given or sampled, and the sequences to train on."""

from dataclasses import replace
from itertools import groupby, repeat
from operator import itemgetter

from PIL import Image

from engine.core.control import Control
from engine.core.events import GroupsUpdated, ImageShown
from engine.core.records import Group, Rollout
from engine.data.previews import preview
from engine.environments.pool import EnvironmentPool
from engine.episodes.playing import play
from engine.learners.batch import Batch
from engine.methods.base import Method, Sampling
from engine.models.policy import Policy
from engine.sampling.generation import OnFinished, generate
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.sequences import TokenSequence, reply_weights
from engine.tokens.tasks import Task


def collect(
    policy: Policy,
    tasks: list[Task],
    step: int,
    sampling: Sampling | None,
    control: Control,
    on_finished: OnFinished | None = None,
    pool: EnvironmentPool | None = None,
) -> Batch:
    """The tasks whose responses are given come first. With a `pool`, the others are played as episodes."""
    method, tasks = policy.settings.method, sorted(tasks, key=lambda task: not task.given)
    batch = Batch(tasks, [_group(task, step, number, policy.settings, control) for number, task in enumerate(tasks)])
    given = sum(bool(task.given) for task in tasks)
    if sampling and tasks[given:]:
        if pool:
            tasks[given:], generated = play(policy, pool, tasks[given:], batch.groups[given:], sampling, control)
        else:
            generated = generate(policy, tasks[given:], batch.groups[given:], sampling, control, on_finished)
        batch.groups[given:], batch.prefixes, batch.entropy = generated
        for rollout in (rollout for group in generated.groups for rollout in group.rollouts):
            rollout.details = method.sample_details()
    if control.is_shown:
        for task, group in zip(tasks, batch.groups, strict=True):
            add_token_texts(policy.chat, task, group)
        control.emit(GroupsUpdated(batch.groups))
    return batch


def with_sequences(batch: Batch, chat: Chat, method: Method) -> Batch:
    """On copies of the rollouts, since the screen has the originals and a learner writes on these."""
    groups = [
        replace(group, rollouts=[replace(each, details=dict(each.details)) for each in group.rollouts])
        for group in batch.groups
    ]
    sequences = [
        [_to_sequence(task, index, rollout, chat, method) for index, rollout in enumerate(group.rollouts)]
        for task, group in zip(batch.tasks, groups, strict=True)
    ]
    return replace(batch, groups=groups, sequences=sequences)


def add_token_texts(chat: Chat, task: Task, group: Group) -> None:
    """What it takes to inspect the group with no tokenizer."""
    group.model_input = chat.as_seen(task.prompt.token_ids)
    for rollout in group.rollouts:
        rollout.token_texts = chat.token_texts(rollout.token_ids)


def _to_sequence(task: Task, index: int, rollout: Rollout, chat: Chat, method: Method) -> TokenSequence:
    if task.given:
        return replace(task.given[index], rollout=rollout)
    weights, opened = list[float](), task.prompt.opened
    for is_written, run in groupby(zip(rollout.token_ids, rollout.mask or repeat(1), strict=False), itemgetter(1)):
        tokens = [token for token, _ in run]
        weights += reply_weights(chat, tokens, method.loss_modifiers, opened) if is_written else [0.0] * len(tokens)
        opened = "" if is_written else chat.tags.opened_by(chat.as_seen(tokens))
    weights = weights if method.trains_on(rollout) else [0.0] * len(weights)
    return TokenSequence.replying(task.prompt, rollout.token_ids, weights, rollout)


def _group(task: Task, step: int, number: int, settings: Settings, control: Control) -> Group:
    example, rollouts = task.example, [sequence.rollout for sequence in task.given]
    images = _show(task.images, control) if control.is_shown else []
    answer = example.answer if settings.scores_held_out and not task.given else None
    return Group(step, number, example.prompt, answer, example.bucket, example.columns, rollouts, images=images)


def _show(images: tuple[Image.Image, ...], control: Control) -> list[str]:
    """Hands over a copy of each, and gives their names."""
    shown = [ImageShown(*preview(image)) for image in images]
    for event in shown:
        control.emit(event)
    return [event.name for event in shown]


def has_signal(group: Group) -> bool:
    return any(rollout.advantage for rollout in group.rollouts)


def best_of_rounds(rounds: list[Batch], size: int) -> Batch:
    """DAPO's dynamic sampling: the first groups that did not tie. If those are too few, tied ones fill the batch."""
    pairs = [pair for batch in rounds for pair in zip(batch.tasks, batch.groups, strict=True)]
    chosen = sorted(sorted(range(len(pairs)), key=lambda index: not has_signal(pairs[index][1]))[:size])
    groups = [replace(pairs[index][1], group=number) for number, index in enumerate(chosen)]
    tokens = [sum(rollout.length for group in batch.groups for rollout in group.rollouts) for batch in rounds]
    entropy = sum((batch.entropy or 0.0) * count for batch, count in zip(rounds, tokens, strict=True)) / sum(tokens)
    return Batch([pairs[index][0] for index in chosen], groups, prefixes=rounds[-1].prefixes, entropy=entropy)
