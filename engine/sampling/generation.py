"""Writes the completions of tasks, and streams them to the screen as they grow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.core.control import Control
from engine.core.events import GroupsUpdated
from engine.core.records import Finished, Group, Rollout
from engine.methods.base import Sampling
from engine.models.passes.decoding import Prefixes
from engine.models.policy import Policy
from engine.sampling.decoding import Sample, decode
from engine.sampling.showing import Showing
from engine.tokens.tasks import Task

OnFinished = Callable[[list[Finished]], None]


class Generated(NamedTuple):
    groups: list[Group]
    prefixes: Prefixes
    entropy: float


def generate(
    policy: Policy,
    tasks: list[Task],
    empty: list[Group],
    sampling: Sampling,
    control: Control,
    on_finished: OnFinished | None = None,
) -> Generated:
    """Fills a copy of each task's `empty` group. Each rank writes its own tasks', and is given the others'."""
    chat, copies, own = policy.chat, sampling.copies, control.ranks.own(list(range(len(tasks))))
    by_task = {number: [Sample((*tasks[number].key, index)) for index in range(copies)] for number in own}
    samples = [sample for group in by_task.values() for sample in group]
    unreported = {number * copies + index: each for number in own for index, each in enumerate(by_task[number])}

    def rollout(number: int, sample: Sample) -> Rollout:
        text = chat.decode(tasks[number].prompt, sample.token_ids)
        return Rollout(text, [*sample.token_ids], [*sample.logprobs], sample.finish)

    def groups() -> list[Group]:
        return [replace(empty[number], rollouts=[rollout(number, each) for each in by_task[number]]) for number in own]

    def report_finished() -> None:
        finished = []
        for place in [place for place, sample in unreported.items() if on_finished and sample.finish]:
            task, sample = tasks[place // copies], unreported.pop(place)
            finished.append(Finished(place, chat.decode(task.prompt, sample.token_ids), empty[place // copies]))
        if on_finished and finished:
            on_finished(finished)

    showing = Showing(control, groups, lambda: max(len(sample.token_ids) for sample in samples), sampling.max_length)

    def between_tokens() -> None:
        report_finished()
        showing.between_tokens()

    if any(group.images for group in empty):  # An image is slow to read, and can be on screen meanwhile.
        control.emit(GroupsUpdated(groups()))
    prompts = [tasks[number].prompt for number in own]
    prefixes = decode(policy, prompts, samples, sampling, between_tokens, showing.between_prompts) if own else {}
    report_finished()
    return gathered(groups(), prefixes, samples, control)


def gathered(own: list[Group], prefixes: Prefixes, samples: Sequence[Sample], control: Control) -> Generated:
    written = control.ranks.gather_groups(own)
    tokens = sum(rollout.length for group in written for rollout in group.rollouts)
    return Generated(written, prefixes, control.ranks.sum(sum(sample.summed_entropy for sample in samples)) / tokens)
