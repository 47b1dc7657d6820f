"""From a conversation to tokens and their weights. Problems are ValueErrors, for the caller to name the row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

from PIL import Image

from engine.core.records import Message, Rollout
from engine.data.examples import Examples
from engine.data.rows.shapes import Example, Response
from engine.data.rows.turns import weight_of
from engine.methods.base import Method
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt

_EMPTY_THINK = re.compile(r"\s*<think>\s*</think>\s*")
_TOOL_CALL = re.compile(r"<tool_call>.*?</tool_call>", re.DOTALL)
# Each marker's own weight, and that of the text up to the next marker.
_REACT = {
    "Action:": (2.0, 2.0),
    "Action Input:": (2.0, 2.0),
    "Observation:": (2.0, 0.0),
    "Thought:": (1.0, 1.0),
    "Final Answer:": (1.0, 1.0),
}
_REACT_MARKER = re.compile("|".join(_REACT))

Span = tuple[int, int, float]


@dataclass
class TokenSequence:
    """`prompt` is what the model has read when it begins the last reply, and `weights` covers both.

    The first `shared_length` tokens are run once for a whole group, and none of them is trained on.
    """

    prompt: Prompt
    reply: list[int]
    weights: list[float]
    shared_length: int
    # The stored record, which a learner writes its results on.
    rollout: Rollout
    # Values that a learner has worked out for each token, and that stay the same over a step's iterations.
    fixed: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def replying(cls, prompt: Prompt, reply: list[int], weights: list[float], rollout: Rollout) -> Self:
        """One that trains on its reply alone."""
        return cls(prompt, reply, [0.0] * len(prompt) + weights, len(prompt), rollout)

    @cached_property
    def targets(self) -> list[int]:
        """The tokens whose log-probabilities are computed."""
        return self.prompt.token_ids[self.shared_length :] + self.reply

    @property
    def reply_targets(self) -> slice:
        return slice(len(self.prompt) - self.shared_length, len(self.targets))

    @cached_property
    def written(self) -> list[int]:
        """For each token of a sampled reply, 1 if the model wrote it, and 0 if an environment did."""
        return self.rollout.mask or [1] * len(self.reply)

    @cached_property
    def trained_tokens(self) -> int:
        return sum(weight > 0 for weight in self.weights[self.shared_length :])


def encode_responses(
    chat: Chat, examples: Examples, example: Example, images: Sequence[Image.Image], method: Method
) -> list[TokenSequence]:
    sequences = []
    for response in example.responses:
        if example.prompt:
            prompt, reply, weights = _encode_conversation(chat, examples, example, response, images, method)
        else:
            first, *reply = chat.encode_text(response.text)
            prompt, weights = Prompt([first]), [0.0, *reply_weights(chat, reply, method.loss_modifiers)]
        first_trained = next((index for index, weight in enumerate(weights) if weight), len(prompt))
        rollout = Rollout(response.text, reply, [], "stop")
        sequences.append(TokenSequence(prompt, reply, weights, min(first_trained, len(prompt)), rollout))
    return sequences


def scored_tokens(chat: Chat, config: dict[str, Any], turns: list[Message], tools: list[dict[str, Any]]) -> list[int]:
    """Up to the token that Hugging Face reads a reward model's score from: the last that is not padding."""
    tokens = chat.encode_whole(turns, tools)
    while len(tokens) > 1 and tokens[-1] == config.get("pad_token_id"):
        tokens.pop()
    return tokens


def _encode_conversation(
    chat: Chat, examples: Examples, example: Example, response: Response, images: Sequence[Image.Image], method: Method
) -> tuple[Prompt, list[int], list[float]]:
    """The response is several turns if it is an episode."""
    turns, tools = examples.conversation(example, response.turns), example.tools
    (prompt, reply), modifiers = chat.encode_exchange(turns, images, tools), method.loss_modifiers
    earlier = prompt.token_ids
    weights = [float(method.loss_base == "all" and token not in chat.image_tokens) for token in earlier]
    first = {"last_round": len(turns) - 1, "response": len(turns) - len(response.turns)}.get(method.loss_base, 0)
    if first < len(turns) - 1:
        for index, span in chat.reply_spans(turns[:-1], earlier, len(images), tools).items():
            weight = weight_of(turns[index]) if index >= first else 0.0
            weights[span] = [weight * each for each in reply_weights(chat, earlier[span], modifiers)]
    weights += [weight_of(turns[-1]) * each for each in reply_weights(chat, reply, modifiers, prompt.opened)]
    # Nothing predicts the first token.
    return prompt, reply, [0.0, *weights[1:]]


def reply_weights(chat: Chat, reply: list[int], modifiers: list[str], opened: str = "") -> list[float]:
    """The end token always counts once."""
    if not modifiers:
        return [1.0] * len(reply)
    if reply and reply[-1] in chat.end_tokens:
        return [*modifier_weights(chat.pieces(reply[:-1]), modifiers, opened), 1.0]
    return modifier_weights(chat.pieces(reply), modifiers, opened)


def modifier_weights(pieces: list[str], modifiers: list[str], opened: str = "") -> list[float]:
    """One per token, given each one's text. `opened` is a tag that the template wrote before them."""
    text = opened + "".join(pieces)
    by_character = [1.0] * len(text)
    for modifier in modifiers:
        for start, end, weight in _spans(modifier, text):
            by_character[start:end] = [each * weight for each in by_character[start:end]]
    starts = accumulate(map(len, pieces), initial=len(opened))
    # A token that straddles a boundary goes with its first visible character.
    return [
        by_character[start + (len(piece) - len(piece.lstrip()) if piece.strip() else 0)] if piece else 1.0
        for start, piece in zip(starts, pieces, strict=False)
    ]


def _spans(modifier: str, text: str) -> Iterator[Span]:
    if modifier == "ignore_empty_think" and (empty_block := _EMPTY_THINK.match(text)):
        yield 0, empty_block.end(), 0.0
    elif modifier == "hermes":
        yield from ((*call.span(), 2.0) for call in _TOOL_CALL.finditer(text))
    elif modifier == "react":
        markers = list(_REACT_MARKER.finditer(text))
        for marker, end in zip(markers, [*(each.start() for each in markers[1:]), len(text)], strict=False):
            own, following = _REACT[marker[0]]
            yield *marker.span(), own
            yield marker.end(), end, following
