"""Plays the episodes of tasks: what follows each of the model's turns, and the record of it, streamed as it grows."""

import re
import time
from collections.abc import Generator
from dataclasses import dataclass, field, replace

from engine.core.control import Control
from engine.core.events import GroupsUpdated, Notice, Printed
from engine.core.records import CallError, Finish, Group, Message, Metrics, Rollout
from engine.environments.calls import (
    RESET,
    RESPOND,
    Call,
    Result,
    Script,
    calls_of_turn,
    error_text,
    reward_call,
    tool_text,
)
from engine.environments.pool import EnvironmentPool, Instance, Interface, record_of
from engine.episodes.starting import seed_of, start
from engine.methods.base import Sampling
from engine.models.policy import Policy
from engine.sampling.generation import Generated, gathered
from engine.sampling.showing import Showing
from engine.sampling.turns import Turn, decode_turns
from engine.tokens.between_turns import between_turns
from engine.tokens.calls import CallReader
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt
from engine.tokens.tasks import Task
from engine.workers.user_files import MOST_KEPT
from engine.workers.worker import POLL_SECONDS

_UNNAMED = "unknown"
# Replies that come this close together go on as one batch, which is faster, and the same from run to run.
_PATIENCE_SECONDS = 0.25


@dataclass(frozen=True)
class Context:
    """What all of a batch's episodes share."""

    pool: EnvironmentPool
    interface: Interface
    chat: Chat
    reader: CallReader
    max_length: int
    control: Control
    _rendered: dict[str, Prompt] = field(default_factory=dict)

    def tokens_of(self, replies: list[Message], is_closed: bool) -> Prompt:
        """Many episodes get the same replies, and rendering them can take longer than a small model's turn."""
        if (key := repr((replies, is_closed))) not in self._rendered:
            self._rendered[key] = between_turns(self.chat, replies, is_closed)
        return self._rendered[key]


class Episode:
    def __init__(self, context: Context, task: Task, sample: int, instance: Instance, reset: Result) -> None:
        self.context, self.instance, self.sample = context, instance, sample
        self.key, self.seed = task.key, seed_of(task)
        # The last thing that the model read, which may have opened its reasoning.
        self.asked = task.prompt
        self.turns = [Turn((*self.key, sample), limit=context.max_length)]
        self.messages: list[Message] = []
        self.finish: Finish | None = None
        self.details: Metrics = {"sample": sample, "errors": [], "played": True}
        self._texts: list[str] = []
        self._note_printed(RESET, reset.printed)

    @property
    def is_answered(self) -> bool:
        """Whether the environment has been told of the newest turn."""
        return len(self._texts) == len(self.turns)

    @property
    def is_ready(self) -> bool:
        """Whether the model has a later turn to begin."""
        return bool(self.turns[-1].unread) and not self.turns[-1].token_ids

    @property
    def length(self) -> int:
        return sum(len(turn.unread) + len(turn.token_ids) for turn in self.turns)

    def answer(self) -> None:
        """Once the model has ended a turn. The pool carries it on from here."""
        self._texts.append(self.context.chat.decode(self.asked, self.turns[-1].token_ids))
        self.context.pool.run(self.instance, self._answering())

    def _note_printed(self, function: str, text: str) -> None:
        if text:
            printed, name = self.details.setdefault("printed", {}), self.context.pool.name_of(function)
            printed[name] = (printed.get(name, "") + text)[:MOST_KEPT]

    def rollout(self) -> Rollout:
        """As it stands."""
        token_ids, logprobs, mask = list[int](), list[float](), list[int]()
        for turn in self.turns:
            token_ids += turn.unread + turn.token_ids
            logprobs += [0.0] * len(turn.unread) + turn.logprobs
            mask += [0] * len(turn.unread) + [1] * len(turn.token_ids)
        text = self._texts[-1] if self.is_answered else self.context.chat.decode(self.asked, self.turns[-1].token_ids)
        turns = [*self.messages] if self.is_answered else [*self.messages, {"role": "assistant", "content": text}]
        details = self.details | {"errors": [*self.details["errors"]]}
        details |= {"printed": dict(details["printed"])} if "printed" in details else {}
        return Rollout(text, token_ids, logprobs, self.finish, turns=turns, mask=mask, episode=details)

    def _answering(self) -> Script:
        turn, text = self.turns[-1], self._texts[-1]
        if turn.finish == "length":
            self.messages.append({"role": "assistant", "content": text})
            finish: Finish | None = "length"
            self.details["played"] = False
        else:
            replies = yield from self._replies(text, turn)
            is_last = len(self.turns) == self.context.pool.settings.max_turns
            finish = "stop" if not replies else "turns" if is_last else self._go_on(replies)
        turn.memory = None
        if finish and self.context.interface.rewards:
            self.details["reward"] = (yield from self._call(reward_call(self.seed, self.sample))).value
        self.finish = finish

    def _replies(self, text: str, turn: Turn) -> Generator[Call, Result, list[Message]]:
        (message, unparsed), interface = self.context.reader.read(text, turn.token_ids), self.context.interface
        self.messages.append(message)
        calls = calls_of_turn(self.seed, self.sample, len(self.turns) - 1, message)
        if not ("tool_calls" in message or unparsed):
            said = (yield from self._call(calls[0])).value if interface.responds else None
            return [] if said is None else [{"role": "user", "content": said}]
        replies: list[Message] = []
        for call in calls if "tool_calls" in message else ():
            if call.function not in interface.tool_names:
                why = f"There is no tool '{call.function:.60}'. Use {', '.join(interface.tool_names)}."
                replies.append(self._error(len(replies), call.function, "unknown", error_text(why)))
            elif (result := (yield from self._call(call))).failure:
                assert result.failure != "unusable"
                replies.append(self._error(len(replies), call.function, result.failure, tool_text(call, result)))
            else:
                replies.append({"role": "tool", "name": call.function, "content": result.value})
        for reason in unparsed:
            text = error_text(f"The call cannot be read: {reason}")
            replies.append(self._error(len(replies), _UNNAMED, "unparsed", text))
        return replies

    def _call(self, call: Call) -> Generator[Call, Result, Result]:
        result = yield call
        self._note_printed(call.function, f"{result.printed}{result.cause}\n" if result.failure else result.printed)
        return result

    def _error(self, place: int, tool: str, kind: CallError, text: str) -> Message:
        self.details["errors"].append({"turn": len(self.turns) - 1, "call": place, "tool": tool, "kind": kind})
        # A name that the model made up may not hold control tokens, since templates write it.
        name = tool if re.fullmatch(r"[\w.-]{1,64}", tool) else _UNNAMED
        return {"role": "tool", "name": name, "content": text}

    def _go_on(self, replies: list[Message]) -> Finish | None:
        """Replies that would leave the model no room are left out, and end the episode."""
        context, turn, longest = self.context, self.turns[-1], max(replies, key=lambda reply: len(reply["content"]))
        is_cut = len(longest["content"]) >= context.pool.most_characters
        asked = None if is_cut else context.tokens_of(replies, turn.token_ids[-1] in context.chat.end_tokens)
        if asked is None or len(asked) >= context.max_length:
            name = context.pool.name_of(longest.get("name", RESPOND))
            context.control.emit(
                Notice(
                    f"A reply from '{name}' is longer than method.max_completion_length allows a whole episode, "
                    "so it is left out and the episode ends. Return less, or raise the limit."
                )
            )
        if asked is None or (room := context.max_length - self.length - len(asked)) < 1:
            return "length"
        self.messages += replies
        self.asked, key = asked, (*self.key, self.sample, len(self.turns))
        self.turns.append(Turn(key, limit=room, unread=asked.token_ids, memory=turn.memory))
        return None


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
        own = control.ranks.own(list(zip(tasks, empty, strict=True)))
        by_task = [
            [Episode(context, task, sample, *reset) for sample, reset in enumerate(resets.items())]
            for (task, _), resets in zip(own, started, strict=True)
        ]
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
    printed = {name: text for each in episodes[::-1] for name, text in each.details.get("printed", {}).items()}
    for name, text in printed.items():
        control.emit(Printed(name, text))
    return tasks, gathered(finished, prefixes, [turn for each in episodes for turn in each.turns], control)
