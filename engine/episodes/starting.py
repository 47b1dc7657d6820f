"""Resets an instance for each episode, and puts what `reset` says into the prompt."""

from dataclasses import replace

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Progress
from engine.core.randomness import derive_seed
from engine.core.records import Message, RawPrompt
from engine.environments.calls import RESET, Result, reset_call
from engine.environments.pool import EnvironmentPool, Instance
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.tasks import Task

# JSON readers hold a larger whole number inexactly.
_SEEDS = 2**53


def check_takes_turns(settings: Settings, chat: Chat) -> None:
    if settings.environment and not chat.has_turns:
        raise InputError(
            f"environment: {settings.model.name} has no chat template, which an episode's turns need. "
            "Choose an instruction-tuned model."
        )


def seed_of(task: Task) -> int:
    """One for all of a group, so that its episodes start from one state."""
    return derive_seed(*task.key, RESET) % _SEEDS


def start(
    pool: EnvironmentPool, chat: Chat, tasks: list[Task], copies: int, most_tokens: int, control: Control
) -> tuple[list[Task], list[dict[Instance, Result]]]:
    """Every task as it is after `reset`, and for each of this rank's own, what `reset` gave on each instance."""
    control.emit(Progress("environment"))
    pool.forget()
    calls = [reset_call(seed_of(task), task.example.columns) for task in control.ranks.own(tasks)]
    groups = [[Instance() for _ in range(copies)] for _ in calls]
    results = pool.call_each({each: call for call, group in zip(calls, groups, strict=True) for each in group}, control)
    if any(len({results[instance].value for instance in group}) > 1 for group in groups):
        raise pool.fault(
            RESET,
            "it said different things to the episodes of one group, which must start alike. Draw its randomness "
            "from `random` or `numpy.random`, and not from the clock, `uuid` or a counter",
        )
    said = control.ranks.gather([results[group[0]].value for group in groups])
    tasks = [_after(pool, chat, task, text, most_tokens) for task, text in zip(tasks, said, strict=True)]
    return tasks, [{instance: results[instance] for instance in group} for group in groups]


def _after(pool: EnvironmentPool, chat: Chat, task: Task, text: str | None, most_tokens: int) -> Task:
    if not text:
        return task
    turns = _with_text(task.turns, chat.as_text(text))
    prompt = chat.encode(turns, task.images, task.example.tools)
    if len(prompt) > most_tokens or len(text) >= pool.most_characters:
        raise pool.fault(
            RESET,
            f"with its text the prompt is past data.max_prompt_length ({most_tokens}). Return less, or raise that",
        )
    written: RawPrompt = task.example.prompt
    example = replace(task.example, prompt=written + text if isinstance(written, str) else _with_text(written, text))
    return replace(task, example=example, prompt=prompt, turns=turns)


def _with_text(turns: list[Message], text: str) -> list[Message]:
    """At the end of the last user message, or as one if there is none."""
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None:
        return [*turns, {"role": "user", "content": text}]
    content = turns[last]["content"]
    longer = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*turns[:last], turns[last] | {"content": longer}, *turns[last + 1 :]]
