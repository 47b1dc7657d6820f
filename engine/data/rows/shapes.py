"""Reads a row by the roles of its columns. Problems are raised as ValueError, for the caller to name the row."""

import json
import re
from dataclasses import dataclass, field, replace
from itertools import chain, takewhile
from pathlib import Path
from string import ascii_letters, digits
from typing import Any

from engine.core.control import Control
from engine.core.prefixes import common_length
from engine.core.records import Message, RawPrompt, as_turns
from engine.data.column_names import CONVERSATION_NAMES, cell, plain
from engine.data.formats.archives import unpacked
from engine.data.formats.text_formats import Row
from engine.data.images import ImageSource, image_source
from engine.data.rows.cells import as_list, parsed
from engine.data.rows.columns import check_roles, find_roles, read_label
from engine.data.rows.image_columns import image_columns
from engine.data.rows.messages import (
    IMAGE_TAG,
    as_text,
    has_image_tags,
    image_parts,
    read_history,
    read_messages,
    with_image_places,
    with_instruction,
    with_places_repeated,
    with_text_after,
)
from engine.data.rows.questions import QuestionParts, find_parts
from engine.data.rows.turns import is_turn, read_tools, reply_text, weight_of, with_text_before, without_padding
from engine.methods.base import Method, RowKind
from engine.settings.data import OneSource

DEFAULT_IMAGE_INSTRUCTION = "Transcribe the text in this image."
_NUMBERED_TAG = re.compile(r"<image[ _]?(\d+)>")


@dataclass(frozen=True)
class Response:
    """The turns that follow the prompt, of which the last is a reply. A pair's are True and False."""

    turns: list[Message]
    is_desirable: bool = True

    @property
    def text(self) -> str:
        return "\n\n".join(reply_text(turn) for turn in self.turns if turn["role"] == "assistant")


@dataclass(frozen=True)
class Example:
    """An empty prompt means plain text, which is its one response."""

    prompt: RawPrompt
    answer: Any
    bucket: str | None
    columns: Row
    images: tuple[ImageSource, ...] = ()
    responses: tuple[Response, ...] = ()
    tools: list[dict[str, Any]] = field(default_factory=list)
    # Whether a response goes on from the prompt's own last words, instead of being a new turn.
    is_continued: bool = False

    @property
    def is_question(self) -> bool:
        """Whether a reply to it can be scored. Plain text asks nothing, and a response labelled false is no answer."""
        return not self.responses or (bool(self.prompt) and self.answer is not None)


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    answer: str | None
    bucket: str | None
    system: str | None
    instruction: str | None
    image: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    text: str | None = None
    tools: str | None = None
    history: str | None = None
    context: str | None = None
    question: QuestionParts = field(default_factory=QuestionParts)
    # All the columns that hold images, of which `image` is one.
    images: tuple[str, ...] = ()
    # Whether the prompts mark the places of their images, so that one with no mark is of text alone.
    has_image_tags: bool = False
    is_padded: bool = False
    reads_images: bool = True
    folder: Path | None = None
    # None reads prompts alone. With `RowKind.PROMPTS`, responses are read where there are any.
    need: RowKind | None = None

    def read(self, row: Row) -> Example:
        if self.text:
            if not (text := as_text(cell(row, self.text) or "", "text")).strip():
                raise ValueError(f"its text (column '{self.text}') is empty")
            return Example("", None, self._bucket(row), row, responses=(Response(self._turns(text, "text")),))
        has_prompt = bool(self.prompt or self.image or self.instruction)
        written = self._value(row, self.prompt if has_prompt else self.chosen)
        if not has_prompt and isinstance(written, str):
            return self._with_implicit_prompt(row, written)
        images = self._images(row, written) if self.reads_images and (self.images or isinstance(written, list)) else ()
        prompt, reply = self._prompt_and_reply(row, written, bool(images))
        if reply and not prompt and self.need is RowKind.RESPONSES and reply["content"].strip():
            return Example("", None, self._bucket(row), row, responses=(Response([reply]),))  # ms-swift's plain text.
        if is_prefill := bool(reply and prompt and self._has_prefill(row, reply)):
            prompt, reply = [*as_turns(prompt), *filter(None, [reply])], None
        answer = cell(row, self.answer)
        answer = _answer(reply_text(reply) if answer is None and reply else answer)
        example = Example(prompt, answer, self._bucket(row), row, images, (), self._tools(row), is_prefill)
        if self.need:
            example = self._with_responses(example, reply)
        if not example.prompt or (isinstance(example.prompt, str) and not example.prompt.strip()):
            raise ValueError(f"its prompt (column '{self.prompt or self.chosen}') is empty")
        if images:
            example = self._with_images_placed(example)
        elif self.image and has_image_tags(example.prompt):
            raise ValueError(f"its prompt has an {IMAGE_TAG} tag, but its image (column '{self.image}') is missing")
        return example

    def _with_images_placed(self, example: Example) -> Example:
        prompt, images = example.prompt, list(example.images)
        if isinstance(prompt, str) and IMAGE_TAG not in prompt and _NUMBERED_TAG.search(prompt):
            prompt, images = _in_order_of_tags(prompt, images)
        with_image_places(prompt, len(images))
        pages = [image.pages() for image in images]
        if any(len(each) > 1 for each in pages):
            prompt = with_places_repeated(prompt, [len(each) for each in pages])
        return replace(example, prompt=prompt, images=tuple(chain(*pages)))

    def _value(self, row: Row, column: str | None) -> Any:
        return _without_padded_calls(cell(row, column)) if self.is_padded else cell(row, column)

    def _has_prefill(self, row: Row, reply: Message) -> bool:
        """In a column of prompts, a last reply is the start of one if the row has its answer or response elsewhere."""
        if not self.prompt or plain(self.prompt) in CONVERSATION_NAMES or reply.get("tool_calls"):
            return False
        columns = (self.completion, self.chosen) if self.need else (self.answer,)
        return any(cell(row, column) not in (None, "", []) for column in columns)

    def _with_implicit_prompt(self, row: Row, chosen: str) -> Example:
        prompt, *texts = _after_shared_text(chosen, as_text(cell(row, self.rejected) or "", "rejected response"))
        responses = [Response(self._turns(text, "response"), not index) for index, text in enumerate(texts)]
        given = responses if self.need in (RowKind.PAIRS, RowKind.LABELS) else responses[:1]
        answer = texts[0] if self.need else None
        return Example(prompt, answer, self._bucket(row), row, responses=tuple(given), is_continued=True)

    def _prompt_and_reply(self, row: Row, written: Any, has_images: bool) -> tuple[RawPrompt, Message | None]:
        contexts = [cell(row, name) for name in (*self.question.passages, self.context) if name]
        passages = [each for context in contexts for each in as_list(context) if each not in (None, "")]
        if isinstance(written, list):
            if cell(row, self.history):
                raise ValueError("its prompt is a list of messages, and a history goes only with text")
            turns = read_messages(written, self.reads_images)
            reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
            users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
            if users and passages:
                turns[users[0]] = with_text_before(turns[users[0]], "\n\n".join(map(str, passages)))
            if users and (choices := self.question.text_of_choices(row)):
                turns = with_text_after(turns, f"\n\n{choices}", users[-1])
            instruction = self.instruction or DEFAULT_IMAGE_INSTRUCTION
            return with_instruction(turns, instruction) if turns and has_images else turns, reply
        # An instruction speaks of what follows it, and a question of what came before.
        asked = [written, *passages] if plain(self.prompt or "") == "instruction" else [*passages, written]
        parts = (self.instruction, *asked, cell(row, self.question.input), self.question.text_of_choices(row))
        text = "\n\n".join(as_text(part, "prompt") for part in parts if part not in (None, ""))
        text = DEFAULT_IMAGE_INSTRUCTION if has_images and not text.strip() else text
        earlier = read_history(cell(row, self.history)) if self.history else []
        if earlier and not text.strip() and plain(self.prompt or "") != "instruction":
            raise ValueError(f"its prompt (column '{self.prompt}') is empty")
        return [*earlier, {"role": "user", "content": text}] if earlier else text, None

    def _with_responses(self, example: Example, reply: Message | None) -> Example:
        row = example.columns
        sources = [self._value(row, self.chosen), self._value(row, self.completion), reply, cell(row, self.answer)]
        first = next((each for each in sources if each not in (None, "", [])), None)
        if first is None:
            if self.need is RowKind.PROMPTS:
                return example
            column = self.chosen or self.completion or self.answer or self.prompt
            raise ValueError(f"it has no response (column '{column}')")
        response = _as_written(self.answer, first) if first == sources[-1] else first
        written, label = [self._turns(response, "response")], read_label(cell(row, self.label))
        if self.need is RowKind.PAIRS or (self.need is RowKind.LABELS and self.rejected and label is None):
            if cell(row, self.rejected) in (None, []):
                raise ValueError(f"its rejected response (column '{self.rejected}') is missing")
            written.append(self._turns(self._value(row, self.rejected), "rejected response"))
        elif self.label and label is None and self.need is not RowKind.PROMPTS:
            raise ValueError(f"its label (column '{self.label}') is {cell(row, self.label)!r:.40}, not true or false")
        prompt, continuations = _after_shared_turns(example.prompt, written)
        for turns in continuations:
            if not any(weight_of(turn) for turn in [*as_turns(prompt), *turns] if turn["role"] == "assistant"):
                raise ValueError("all of its replies have weight 0, so it has nothing to train on")
        labels = [True, False] if len(written) == 2 else [label is not False]
        responses = tuple(map(Response, continuations, labels))
        # Rewards score held-out samples against the row's answer, or else against the response that it should give.
        if cell(row, self.answer) in (None, response):
            example = replace(example, answer=responses[0].text if labels[0] else None)
        return replace(example, prompt=prompt, responses=responses)

    def _turns(self, value: Any, role: str) -> list[Message]:
        listed = [value] if isinstance(value, dict) else value
        if not isinstance(listed, list):
            return [{"role": "assistant", "content": as_text(value, role)}]
        if not all(map(is_turn, listed)):
            raise ValueError(f"its {role} is a {type(value).__name__}, where text or messages are needed")
        turns = read_messages(listed, self.reads_images)
        if turns[-1]["role"] != "assistant":
            raise ValueError(f"its {role} ends with a {turns[-1]['role']} message, not with a reply")
        return turns

    def _bucket(self, row: Row) -> str | None:
        if not self.bucket:
            return None
        value = cell(row, self.bucket)
        if value is None or not (name := as_text(value, "bucket").strip()):
            raise ValueError(f"its bucket (column '{self.bucket}') is empty")
        return name

    def _tools(self, row: Row) -> list[dict[str, Any]]:
        """Beside a text prompt, a column of this name may hold anything."""
        if not (self.tools and isinstance(cell(row, self.prompt or self.chosen), list)):
            return []
        tools = parsed(cell(row, self.tools))
        return read_tools(without_padding(tools) if self.is_padded else tools)

    def _images(self, row: Row, prompt: Any) -> tuple[ImageSource, ...]:
        """An image part holds its own image, or takes the column's next."""
        parts, cells = image_parts(prompt), [cell(row, name) for name in self.images]
        listed = [each for given in cells if given not in (None, "") for each in as_list(given)]
        if not parts:
            # A blank cell beside a plain question is more likely a mistake than a null or an empty list is.
            may_be_text = self.has_image_tags or isinstance(prompt, list) or "" not in cells
            if self.image and not listed and not (prompt and may_be_text):
                raise ValueError(
                    f"its image (column '{self.image}') is missing. A row of text alone has a prompt, and [] there"
                )
            return tuple(image_source(value, self.folder) for value in listed)
        waiting = iter(listed)
        values = [part if _holds_image(part) else next(waiting, None) for part in parts]
        if not any(map(_holds_image, parts)) and len(listed) > len(parts):
            raise ValueError(f"its prompt has places for {len(parts)} images, but it has {len(listed)}")
        return tuple(image_source(value, self.folder) for value in values)


def recognise(
    names: list[str], data: OneSource, sample: list[Row], method: Method | None, is_padded: bool, made_by_map: set[str]
) -> Shape:
    roles = find_roles(names, data, sample, method.needs.rows if method else RowKind.PROMPTS)
    check_roles(roles, names, data, sample, method)
    prompt, image, source = roles["prompt"], roles["image"], unpacked(data.source, Control())
    free = [name for name in names if name not in roles.values()]
    # A map leaves behind the columns that it made its own from.
    images = [image] if image else []
    if image and image not in made_by_map:
        images = image_columns([image, *free], sample, data, image if data.columns.image else None)
    question = QuestionParts()
    if prompt or image or data.instruction:
        question = find_parts(free, sample, roles, bool(data.map))
    if prompt in made_by_map:
        question = replace(question, passages=(), input=None)
    if plain(prompt or "") == "instruction":
        question = replace(question, input=next((name for name in names if plain(name) == "input"), question.input))
    return Shape(
        **roles,
        question=question,
        images=tuple(images),
        has_image_tags=bool(image) and any(has_image_tags(cell(row, prompt)) for row in sample),
        is_padded=is_padded,
        instruction=data.instruction,
        reads_images=data.images,
        folder=(source if source.is_dir() else source.parent) if source.is_absolute() else None,
        need=None if method is None or method.scores_samples else method.needs.rows,
    )


def _in_order_of_tags(prompt: str, images: list[ImageSource]) -> tuple[str, list[ImageSource]]:
    """Each is shown where its `<image 1>` first stands. Those that no tag names come first."""
    first = 0 if re.search(r"<image[ _]?0>", prompt) else 1
    named = list(dict.fromkeys(int(number) - first for number in _NUMBERED_TAG.findall(prompt)))
    if max(named) >= len(images):
        raise ValueError(f"its prompt speaks of <image {max(named) + first}>, but it has {len(images)}")
    others = [index for index in range(len(images)) if index not in named]
    for index in named:
        # A later mention needs the number to have been said.
        tag = rf"<image[ _]?0*{index + first}>"
        shown = f"<image {index + first}>: {IMAGE_TAG}" if len(re.findall(tag, prompt)) > 1 else IMAGE_TAG
        prompt = re.sub(tag, shown, prompt, count=1)
    return IMAGE_TAG * len(others) + prompt, [images[index] for index in others + named]


def _without_padded_calls(turns: Any) -> Any:
    """An image keeps its nulls, since `datasets` embeds one with both `bytes` and `path`."""
    if not isinstance(turns, list):
        return turns
    return [without_padding(turn) if is_turn(turn) and not image_parts([turn]) else turn for turn in turns]


def _after_shared_text(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt that both begin with, and the rest of each. As in TRL, a space goes with the responses."""
    shared = chosen[: common_length(chosen, rejected)]
    splits_a_word = any(re.match(r"\w", text[len(shared) :], re.ASCII) for text in (chosen, rejected))
    prompt = (shared.rstrip(ascii_letters + digits) if splits_a_word else shared).removesuffix(" ")
    if not prompt.strip():
        raise ValueError("it has no prompt column, and its chosen and rejected texts do not begin with the same prompt")
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def _after_shared_turns(prompt: RawPrompt, responses: list[list[Message]]) -> tuple[RawPrompt, list[list[Message]]]:
    """A response may be a whole conversation. The prompt is then what all of them begin with."""
    if all(turns[0]["role"] == "assistant" for turns in responses):
        return prompt, responses
    wholes = [as_turns(prompt) + turns if turns[0]["role"] == "assistant" else turns for turns in responses]
    columns = zip(*(whole[:-1] for whole in wholes), strict=False)
    shared = [alike[0] for alike in takewhile(lambda alike: alike[0] == alike[-1], columns)]
    if not any(turn["role"] == "user" for turn in shared):
        raise ValueError("its chosen and rejected conversations do not begin with the same prompt")
    return shared, [whole[len(shared) :] for whole in wholes]


def _holds_image(part: dict[str, Any]) -> bool:
    return any(part.get(key) for key in ("image", "image_url", "path", "url"))


def are_alternatives(column: str | None, answer: Any) -> bool:
    """Whether it lists answers that would each do, as opposed to being a list that the model is to write."""
    is_flat = isinstance(answer, list) and not any(isinstance(each, dict | list) for each in answer)
    return is_flat and bool(re.search("answer|alias|ground_truth", plain(column or "")))


def _as_written(column: str | None, answer: Any) -> Any:
    """The response that an answer stands for: the first of several, or the JSON of a record."""
    if are_alternatives(column, answer):
        return answer[0]
    is_record = isinstance(answer, dict | list) and not any(map(_is_message, as_list(answer)))
    return json.dumps(answer, ensure_ascii=False, default=str) if is_record else answer


def _is_message(value: Any) -> bool:
    """A record may have a `role` or a `from` too."""
    return is_turn(value) and bool(value.keys() & {"content", "value", "tool_calls", "function_call"})


def _answer(value: Any) -> Any:
    """A single value becomes the text it was written as. A reply in messages becomes its content."""
    if isinstance(value, list) and value and all(map(_is_message, value)):
        return read_messages(value)[-1]["content"]
    return value if value is None or isinstance(value, list | dict) else as_text(value, "answer")
