"""Plays completions that the user wrote, as if the model had."""

from collections.abc import Sequence

from engine.core.control import Control
from engine.core.records import Group, Rollout
from engine.environments.pool import EnvironmentPool, record_of
from engine.episodes.playing import Context, Episode
from engine.episodes.starting import seed_of, start
from engine.settings import Settings
from engine.tokens.calls import CallReader
from engine.tokens.chat import Chat
from engine.tokens.tasks import Task


def play_written(
    pool: EnvironmentPool, chat: Chat, settings: Settings, task: Task, texts: Sequence[str], control: Control
) -> Group:
    """A text's calls are the first turn, and what follows them is the second."""
    interface, sampling = pool.interface(control), settings.method.sampling
    assert sampling
    context = Context(pool, interface, chat, CallReader(chat, interface.tools), sampling.max_length, control)
    with pool.calling(control):
        [task], [resets] = start(pool, chat, [task], len(texts), settings.data.max_prompt_length, control)
        episodes = [Episode(context, task, sample, *reset) for sample, reset in enumerate(resets.items())]
        rollouts = [_play(episode, text) for episode, text in zip(episodes, texts, strict=True)]
    row, environment = task.example, {"seed": seed_of(task), "tools": interface.tools}
    group = Group(1, 0, row.prompt, row.answer, row.bucket, row.columns, rollouts, environment=environment)
    played = zip(rollouts, episodes, strict=True)
    pool.kept = {record_of(group, rollout): episode.instance for rollout, episode in played}
    return group


def _play(episode: Episode, text: str) -> Rollout:
    context, token_ids = episode.context, episode.context.chat.encode_text(text)
    message = context.reader.read(text, token_ids).message
    if "tool_calls" not in message:
        _say(episode, text)
        return episode.rollout() if episode.finish else Rollout(text, token_ids, [], "stop")
    calls = text.rstrip().removesuffix(message["content"])
    _say(episode, calls)
    if not episode.finish:
        _say(episode, text.removeprefix(calls).strip())
    return episode.rollout()


def _say(episode: Episode, text: str) -> None:
    """The environment is not told of an empty turn, as it is not of one that was cut off."""
    chat, turn = episode.context.chat, episode.turns[-1]
    turn.token_ids, turn.finish = [*chat.tokens_going_on(text), min(chat.end_tokens)], "stop" if text else "length"
    episode.answer()
    episode.context.pool.finish(episode.context.control)
