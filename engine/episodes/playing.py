"""Plays the episodes of tasks, and streams them to the screen as they grow."""

import time
from dataclasses import replace

from engine.core.control import Control
from engine.core.events import GroupsUpdated, Printed
from engine.core.records import Group
from engine.environments.calls import RESET
from engine.environments.pool import EnvironmentPool, record_of
from engine.episodes.episode import Context, Episode
from engine.episodes.starting import seed_of, start
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.sampling.generation import Generated, gathered
from engine.sampling.showing import Showing
from engine.sampling.turns import Turn, decode_turns
from engine.tokens.calls import CallReader
from engine.tokens.tasks import Task
from engine.workers.worker import POLL_SECONDS

# Replies that come this close together go on as one batch, which is faster, and the same from run to run.
_PATIENCE_SECONDS = 0.25


class _Answering:
    """The sampler's partner."""

    def __init__(self, context: Context, episodes: list[Episode], showing: Showing) -> None:
        self._context, self._episodes, self._showing = context, episodes, showing
        self.between_prompts = showing.between_prompts

    def between_tokens(self) -> None:
        self._advance(0.0)
        self._showing.between_tokens()

    def next_turns(self) -> list[Turn]:
        self._advance(0.0)
        waiting, since = -1, time.monotonic()
        while self._context.pool.is_busy:
            if waiting != (waiting := sum(each.is_answered and not each.finish for each in self._episodes)):
                since = time.monotonic()
            if time.monotonic() - since > _PATIENCE_SECONDS and any(each.is_ready for each in self._episodes):
                break
            self._showing.between_tokens("environment")
            self._advance(POLL_SECONDS)
        return [each.turns[-1] for each in self._episodes if each.is_ready]

    def _advance(self, seconds: float) -> None:
        for episode in self._episodes:
            if episode.turns[-1].finish and not episode.is_answered:
                episode.answer()
        self._context.pool.advance(self._context.control, seconds)


def play(
    policy: Policy, pool: EnvironmentPool, tasks: list[Task], empty: list[Group], sampling: Sampling, control: Control
) -> tuple[list[Task], Generated]:
    """As `generate`, with the tasks as `reset` has left them."""
    chat, interface, limit = policy.chat, pool.interface(control), sampling.max_length
    context = Context(pool, interface, chat, CallReader(chat, interface.tools), limit, control)
    with pool.calling(control):
        most_tokens = policy.budget.settings.data.max_prompt_length
        tasks, started = start(pool, chat, tasks, sampling.copies, most_tokens, control)
        own, by_task = control.ranks.own(list(zip(tasks, empty, strict=True))), []
        for (task, _), instances in zip(own, started, strict=True):
            by_task.append(list[Episode]())
            for sample, (instance, result) in enumerate(instances):
                by_task[-1].append(Episode(context, instance, task.prompt, task.key, seed_of(task), sample))
                by_task[-1][-1].note_printed(RESET, result.printed)
        episodes = [episode for group in by_task for episode in group]

        def groups() -> list[Group]:
            return [
                replace(
                    group,
                    prompt=task.example.prompt,
                    rollouts=[episode.rollout() for episode in played],
                    environment={"seed": seed_of(task), "tools": interface.tools},
                )
                for (task, group), played in zip(own, by_task, strict=True)
            ]

        control.emit(GroupsUpdated(groups()))
        partner = _Answering(
            context, episodes, Showing(control, groups, lambda: max(each.length for each in episodes), limit)
        )
        prompts, first_turns = [task.prompt for task, _ in own], [each.turns[0] for each in episodes]
        prefixes = decode_turns(policy, prompts, first_turns, sampling, partner) if own else {}
    finished = groups()
    records = (record_of(group, rollout) for group in finished for rollout in group.rollouts)
    pool.kept = dict(zip(records, (episode.instance for episode in episodes), strict=True))
    # The first episode's output stands for the others', each of which keeps its own.
    for name, text in {
        name: text for each in episodes[::-1] for name, text in each.details.get("printed", {}).items()
    }.items():
        control.emit(Printed(name, text))
    return tasks, gathered(finished, prefixes, [turn for each in episodes for turn in each.turns], control)
