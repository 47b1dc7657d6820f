"""Reads a row by the roles of its columns. Problems are raised as ValueError, for the caller to name the row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from engine.core.records import Message, RawPrompt, as_turns
from engine.data.columns import check_roles, find_roles, plain, read_label
from engine.data.formats.text_formats import Row
from engine.data.images import ImageSource, image_source
from engine.data.messages import as_text, image_parts, read_messages, with_image_places, with_instruction
from engine.data.turns import is_turn, read_tools, reply_text
from engine.methods.base import Method, RowKind
from engine.settings import DataSettings

DEFAULT_IMAGE_INSTRUCTION = "Transcribe the text in this image."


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


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    answer: str | None
    bucket: str | None
    system: str | None
    alpaca_input: str | None
    instruction: str | None
    image: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None
    text: str | None = None
    tools: str | None = None
    history: str | None = None
    reads_images: bool = True
    folder: Path | None = None
    # None reads prompts alone. With `RowKind.PROMPTS`, responses are read where there are any.
    need: RowKind | None = None

    def read(self, row: Row) -> Example:
        if self.text:
            if not (text := as_text(_cell(row, self.text) or "", "text")).strip():
                raise ValueError(f"its text (column '{self.text}') is empty")
            return Example("", None, self._bucket(row), row, responses=(Response(self._turns(text, "text")),))
        written = _cell(row, self.prompt if self.prompt or self.image or self.instruction else self.chosen)
        images = self._images(row, written) if self.reads_images else ()
        prompt, reply = self._prompt_and_reply(row, written, bool(images))
        answer = _cell(row, self.answer)
        example = Example(prompt, _answer(reply_text(reply) if answer is None and reply else answer), None, row, images)
        if self.need:
            example = self._with_responses(example, reply)
        if not example.prompt or (isinstance(example.prompt, str) and not example.prompt.strip()):
            raise ValueError(f"its prompt (column '{self.prompt or self.chosen}') is empty")
        if images:
            with_image_places(example.prompt, len(images))
        return replace(example, bucket=self._bucket(row), tools=self._tools(row))

    def _prompt_and_reply(self, row: Row, written: Any, has_images: bool) -> tuple[RawPrompt, Message | None]:
        if isinstance(written, list):
            turns = read_messages(written, self.reads_images)
            reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
            instruction = self.instruction or DEFAULT_IMAGE_INSTRUCTION
            return with_instruction(turns, instruction) if turns and has_images else turns, reply
        parts = (self.instruction, written, _cell(row, self.alpaca_input))
        text = "\n\n".join(as_text(part, "prompt") for part in parts if part not in (None, ""))
        text = DEFAULT_IMAGE_INSTRUCTION if has_images and not text.strip() else text
        earlier = _history(_cell(row, self.history))
        return [*earlier, {"role": "user", "content": text}] if earlier else text, None

    def _with_responses(self, example: Example, reply: Message | None) -> Example:
        row = example.columns
        sources = [_cell(row, self.chosen), _cell(row, self.completion), reply, _cell(row, self.answer)]
        first = next((each for each in sources if each not in (None, "", [])), None)
        if first is None:
            if self.need is RowKind.PROMPTS:
                return example
            column = self.chosen or self.completion or self.answer or self.prompt
            raise ValueError(f"it has no response (column '{column}')")
        written, label = [self._turns(first, "response")], read_label(_cell(row, self.label))
        if self.need is RowKind.PAIRS or (self.need is RowKind.LABELS and self.rejected and label is None):
            if _cell(row, self.rejected) in (None, []):
                raise ValueError(f"its rejected response (column '{self.rejected}') is missing")
            written.append(self._turns(row[self.rejected or ""], "rejected response"))
        elif self.label and label is None and self.need is not RowKind.PROMPTS:
            raise ValueError(f"its label (column '{self.label}') is {_cell(row, self.label)!r:.40}, not true or false")
        prompt, continuations = _after_shared_turns(example.prompt, written)
        labels = [True, False] if len(written) == 2 else [label is not False]
        return replace(example, prompt=prompt, responses=tuple(map(Response, continuations, labels)))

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
        if self.bucket and row.get(self.bucket) in (None, ""):
            raise ValueError(f"its bucket (column '{self.bucket}') is empty")
        return as_text(row[self.bucket], "bucket").strip() if self.bucket else None

    def _tools(self, row: Row) -> list[dict[str, Any]]:
        """Beside a text prompt, a column of this name may hold anything."""
        is_conversation = isinstance(_cell(row, self.prompt or self.chosen), list)
        return read_tools(_cell(row, self.tools)) if is_conversation else []

    def _images(self, row: Row, prompt: Any) -> tuple[ImageSource, ...]:
        """An image part holds its own image, or takes the column's next."""
        parts, cell = image_parts(prompt), row.get(self.image) if self.image else []
        listed = cell if isinstance(cell, list) else [cell]
        if not parts:
            # A list of images may be empty, for a row of text alone. An empty cell is more likely a mistake.
            listed = [] if cell is None and plain(self.image or "").endswith("s") else listed
            if self.image and (listed in ([None], [""]) or not (listed or prompt)):
                raise ValueError(f"its image (column '{self.image}') is missing")
            return tuple(image_source(value, self.folder) for value in listed)
        waiting = iter(listed)
        values = [part if _holds_image(part) else next(waiting, None) for part in parts]
        if not any(map(_holds_image, parts)) and len(listed) > len(parts):
            raise ValueError(f"its prompt has places for {len(parts)} images, but it has {len(listed)}")
        return tuple(image_source(value, self.folder) for value in values)


def recognise(names: list[str], data: DataSettings, sample: Sequence[Row] = (), method: Method | None = None) -> Shape:
    found = find_roles(names, data, sample, method.needs.rows if method else RowKind.PROMPTS)
    check_roles(found, names, data, sample, method)
    by_plain_name, source = {plain(name): name for name in reversed(names)}, Path(data.source)
    is_alpaca = plain(found["prompt"] or "") == "instruction"
    return Shape(
        **found,
        alpaca_input=by_plain_name.get("input") if is_alpaca else None,
        history=by_plain_name.get("history") if is_alpaca else None,
        instruction=data.instruction,
        reads_images=data.images,
        folder=(source if source.is_dir() else source.parent) if source.is_absolute() else None,
        need=None if method is None or method.scores_samples else method.needs.rows,
    )


def _cell(row: Row, column: str | None) -> Any:
    return row.get(column) if column else None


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


def _history(rounds: Any) -> list[Message]:
    """Alpaca's earlier rounds, each an instruction and its reply."""
    if not isinstance(rounds, list) or not all(isinstance(each, list) and len(each) == 2 for each in rounds):
        return []
    roles = ("user", "assistant")
    return [{"role": roles[side], "content": as_text(each[side], "history")} for each in rounds for side in (0, 1)]


def _holds_image(part: dict[str, Any]) -> bool:
    return any(part.get(key) for key in ("image", "image_url", "path", "url"))


def _answer(value: Any) -> Any:
    """A single value becomes the text it was written as. A reply in messages becomes its content."""
    if isinstance(value, list) and value and all(map(is_turn, value)):
        return read_messages(value)[-1]["content"]
    return value if value is None or isinstance(value, list | dict) else as_text(value, "answer")
