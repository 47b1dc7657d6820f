"""How a sample of the rows comes out as tokens, and in an environment as its `reset` leaves them."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby

from engine.core.control import Control
from engine.core.errors import rewards_as_input
from engine.core.records import Metrics
from engine.data.examples import Examples
from engine.data.holdout import Selection
from engine.episodes.starting import check_takes_turns, start
from engine.rewards.scorer import Scorer
from engine.settings import Settings
from engine.tokens.chat import Chat, Tools
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence, encode_responses
from engine.tokens.tasks import TaskEncoder

_ROWS_MEASURED, _ROWS_WITH_IMAGES_MEASURED = 500, 12
# Each is reset twice, which shows whether a group would start alike.
_ROWS_RESET, _COPIES = 4, 2


@dataclass(frozen=True)
class MeasuredRow:
    """`responses` are those that the row gives, and `answer` is what a completion would have to be as long as."""

    index: int
    prompt: Prompt
    responses: list[TokenSequence]
    answer: list[int] | None


def measure_rows(
    chat: Chat, settings: Settings, examples: Examples, indices: list[int], tools: Tools = ()
) -> list[MeasuredRow]:
    """Evenly spread, since data is often sorted."""
    count = min(len(indices), _ROWS_WITH_IMAGES_MEASURED if examples.has_images else _ROWS_MEASURED)
    return [_measure(chat, settings, examples, indices[place * len(indices) // count], tools) for place in range(count)]


def spans(chat: Chat, sequence: TokenSequence) -> list[tuple[str, float]]:
    """Its text, in stretches of equal weight."""
    tokens = zip([*sequence.prompt.token_ids, *sequence.reply], sequence.weights, strict=True)
    return [
        (chat.as_seen([token for token, _ in run]), weight) for weight, run in groupby(tokens, lambda each: each[1])
    ]


def _measure(chat: Chat, settings: Settings, examples: Examples, index: int, tools: Tools) -> MeasuredRow:
    example, method = examples[index], settings.method
    with examples.naming_row(index):
        images = examples.load_images(example)
        if responses := encode_responses(chat, examples, example, images, method):
            return MeasuredRow(index, responses[0].prompt, responses, None)
        prompt = chat.encode(examples.model_input(example), images, tools or example.tools)
        turns = examples.conversation(example, [{"role": "assistant", "content": example.answer}])
        is_measured = isinstance(example.answer, str) and len(example.answer) <= settings.data.max_characters
        answer = chat.encode_reply(turns, len(images), example.tools) if is_measured else None
    return MeasuredRow(index, prompt, [], answer)


def measure_episodes(
    chat: Chat, settings: Settings, rows: Selection, control: Control
) -> tuple[list[MeasuredRow], Metrics]:
    check_takes_turns(settings, chat)
    with closing(Scorer(settings)) as scorer, rewards_as_input():
        scorer.check_environment(control)
        pool = scorer.pool
        assert pool
        interface = pool.interface(control)
        measured = measure_rows(chat, settings, rows.examples, rows.indices, interface.tools)
        encoder, tasks = TaskEncoder(chat, {}, settings, interface.tools), {}
        for place, row in enumerate(measured[:_ROWS_RESET]):
            if task := encoder.encode(rows.examples, row.index, (settings.seed, "sample", 1, place), True):
                tasks[place] = task
        with pool.calling(control):
            reset = start(pool, chat, list(tasks.values()), _COPIES, settings.data.max_prompt_length, control)[0]
    after = [replace(measured[place], prompt=task.prompt) for place, task in zip(tasks, reset, strict=True)]
    # Where `reset` writes the prompt, the rows that were not reset would understate it.
    is_written = any(len(row.prompt) != len(measured[place].prompt) for place, row in zip(tasks, after, strict=True))
    about = {"tools": interface.tools, "responds": interface.responds, "max_turns": pool.settings.max_turns}
    return after if is_written else measured, about
