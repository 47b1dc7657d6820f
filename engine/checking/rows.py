"""How a sample of the rows comes out as tokens."""

from dataclasses import dataclass
from itertools import groupby

from engine.data.examples import Examples
from engine.settings import Settings
from engine.tokens.chat import Chat, Tools
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence, encode_responses

_ROWS_MEASURED, _ROWS_WITH_IMAGES_MEASURED = 500, 12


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
