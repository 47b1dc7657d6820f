"""A row of the data, made ready for a step. One that is too long gives None, since cutting would change it."""

from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from engine.core.prefixes import common_length
from engine.core.randomness import Key
from engine.core.records import Message, Rollout, as_turns
from engine.data.examples import Examples
from engine.data.rows.messages import text_length
from engine.data.rows.shapes import Example
from engine.methods.reward import SCORE_HEAD
from engine.settings import Settings
from engine.tokens.chat import Chat
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence, encode_responses, scored_tokens

# A prompt that is past its limit even at this rate is not worth tokenising.
_MOST_CHARACTERS_PER_TOKEN, _ROOM_FOR_ROLES = 128, 100_000


@dataclass(frozen=True)
class Task:
    """With no `given` sequences it is to be sampled, and sample `i` draws its randomness from `(*key, i)`."""

    example: Example
    prompt: Prompt
    key: Key
    images: tuple[Image.Image, ...] = ()
    given: list[TokenSequence] = field(default_factory=list)
    # What `prompt` was made from, if it is to be sampled.
    turns: list[Message] = field(default_factory=list)


@dataclass(frozen=True)
class TaskEncoder:
    chat: Chat
    config: dict[str, Any]
    settings: Settings
    # An environment's, which take the place of a row's own.
    tools: list[dict[str, Any]] = field(default_factory=list)

    def encode(self, examples: Examples, index: int, key: Key, to_sample: bool = False) -> Task | None:
        """A row with no response is always one to sample."""
        example, data, method = examples[index], self.settings.data, self.settings.method
        if text_length(example.prompt) > _MOST_CHARACTERS_PER_TOKEN * data.max_prompt_length + _ROOM_FOR_ROLES:
            return None
        with examples.naming_row(index):
            images = tuple(examples.load_images(example))
            if to_sample or not example.responses:
                example = replace(example, tools=self.tools or example.tools)
                turns = as_turns(examples.model_input(example))
                prompt = self.chat.encode(turns, images, example.tools)
                fits = 0 < len(prompt) <= data.max_prompt_length
                return Task(example, prompt, key, images, turns=turns) if fits else None
            is_scored = method.needs.head == SCORE_HEAD
            given = self._to_score(examples, example) if is_scored else self._to_learn(examples, example, images)
        # A scored conversation has one more target than it has tokens.
        most = data.max_length + 1 if is_scored else data.max_length
        if not all(0 < len(each.prompt) <= data.max_prompt_length and len(each.weights) <= most for each in given):
            return None
        for number, (sequence, response) in enumerate(zip(given, example.responses, strict=True)):
            sequence.rollout.details = method.response_details(number, response.is_desirable)
        return Task(example, given[0].prompt, key, images, given)

    def _to_learn(self, examples: Examples, example: Example, images: tuple[Image.Image, ...]) -> list[TokenSequence]:
        sequences = encode_responses(self.chat, examples, example, images, self.settings.method)
        first = sequences[0].prompt
        if first.image_inputs and any(each.prompt.token_ids != first.token_ids for each in sequences):
            raise ValueError("with an image, its conversations may differ only in their last reply")
        if not all(each.prompt and each.reply for each in sequences):
            raise ValueError("its prompt or its text has no tokens")
        shared = min(
            min(each.shared_length, common_length(first.token_ids, each.prompt.token_ids)) for each in sequences
        )
        return [replace(each, shared_length=shared) for each in sequences]

    def _to_score(self, examples: Examples, example: Example) -> list[TokenSequence]:
        """A head's output at one more token is its score of all before it."""
        conversations = (examples.conversation(example, response.turns) for response in example.responses)
        wholes = [scored_tokens(self.chat, self.config, turns, example.tools) for turns in conversations]
        shared = common_length(*wholes)
        return [
            TokenSequence(
                Prompt(whole[:shared]),
                [*whole[shared:], 0],
                [0.0] * len(whole) + [1.0],
                shared,
                Rollout(each.text, whole[shared:], [], "stop"),
            )
            for whole, each in zip(wholes, example.responses, strict=True)
        ]
