"""From a conversation to tokens and their weights. Problems are ValueErrors, for the caller to name the row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from engine.core.records import Message
from engine.data.examples import Examples
from engine.data.messages import image_parts
from engine.data.shapes import Example
from engine.tokens.chat import Chat
from engine.tokens.loss_scale import modifier_weights


@dataclass(frozen=True)
class Conversation:
    """`context` is what the model has read when it begins the last reply. `weights` covers both."""

    context: list[int]
    reply: list[int]
    weights: list[float]

    @property
    def first_trained(self) -> int:
        return next(index for index, weight in enumerate(self.weights) if weight)


def encode_responses(
    chat: Chat, examples: Examples, example: Example, images: Sequence[Image.Image], base: str, modifiers: list[str]
) -> list[Conversation]:
    return [
        encode_conversation(
            chat, examples.conversation(example, response.turns), images, example.tools, base, modifiers
        )
        if example.prompt
        else encode_plain_text(chat, response.text, modifiers)
        for response in example.responses
    ]


def encode_conversation(
    chat: Chat,
    turns: list[Message],
    images: Sequence[Image.Image],
    tools: list[dict[str, Any]],
    base: str,
    modifiers: list[str],
) -> Conversation:
    context = chat.encode(turns[:-1], images, tools)
    earlier, reply = context.token_ids, chat.encode_reply(turns, len(images), tools)
    weights = [float(base == "all" and token not in chat.image_tokens) for token in earlier]
    if base != "last_round":
        for start, end in _earlier_replies(chat, turns[:-1], earlier, images, tools):
            weights[start:end] = reply_weights(chat, earlier[start:end], modifiers)
    weights = [0.0, *weights[1:], *reply_weights(chat, reply, modifiers, context.opened)]  # Nothing predicts the first.
    return Conversation(earlier, reply, weights)


def encode_plain_text(chat: Chat, text: str, modifiers: list[str]) -> Conversation:
    first, *rest = chat.encode_text(text)
    return Conversation([first], rest, [0.0, *reply_weights(chat, rest, modifiers)])


def reply_weights(chat: Chat, reply: list[int], modifiers: list[str], opened: str = "") -> list[float]:
    """The end token always counts once."""
    if not modifiers:
        return [1.0] * len(reply)
    has_ended = bool(reply) and reply[-1] in chat.end_tokens
    return modifier_weights(chat.pieces(reply[: len(reply) - has_ended]), modifiers, opened) + [1.0] * has_ended


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


def _earlier_replies(
    chat: Chat, turns: list[Message], tokens: list[int], images: Sequence[Image.Image], tools: list[dict[str, Any]]
) -> list[tuple[int, int]]:
    """Where each reply lies in `tokens`: from where the model would begin it, through its end token."""

    def read_by(index: int) -> int:
        shown = images[: len(image_parts(turns[:index]))]
        return shared_length(chat.encode(turns[:index], shown, tools).token_ids, tokens)

    spans: list[tuple[int, int]] = []
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant" or index == 0:
            continue
        start = read_by(index)
        if spans and start < spans[-1][1]:
            raise ValueError(
                "the chat template rewrites its earlier turns as the conversation grows, so their replies cannot "
                "be found (method.loss_scale = 'last_round' needs only the last)"
            )
        ends = (position + 1 for position in range(start, len(tokens)) if tokens[position] in chat.end_tokens)
        spans.append((start, next(ends, None) or read_by(index + 1)))
    return spans
