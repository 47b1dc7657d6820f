"""Chat messages, whose content is text or a list of text and image parts."""

import json
import re
from typing import Any

from engine.core.records import Message, RawPrompt, as_turns
from engine.data.rows.cells import parsed
from engine.data.rows.turns import in_standard_form, with_calls_gathered, with_rounds_split

IMAGE_TAG = "<image>"
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_TYPES = ("text", "input_text", "output_text")


def as_text(value: Any, role: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"its {role} is a {type(value).__name__}, where text is needed")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def image_parts(turns: Any) -> list[dict[str, Any]]:
    """Those of a row's messages as they are written, in order. Anything but messages has none."""
    contents = [turn.get("content") for turn in turns if isinstance(turn, dict)] if isinstance(turns, list) else []
    return [part for content in contents if isinstance(content, list) for part in content if _is(part, _IMAGE_TYPES)]


def read_messages(turns: list[Any], keep_images: bool = False) -> list[Message]:
    """Content becomes text, unless it has an image part. That part is kept as a bare marker."""
    messages = []
    for turn in map(in_standard_form, with_rounds_split(turns)):
        content = turn.get("content")
        if content is None and turn["role"] == "user":
            raise ValueError("a user's message has no `content`")
        if turn["role"] in ("tool", "tool_call") and isinstance(content, dict | list) and not _has_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        elif isinstance(content, list):
            content = _read_parts(content, keep_images)
        else:
            content = "" if content is None else as_text(content, "message")
        if isinstance(content, list) and turn["role"] != "user":
            raise ValueError(f"its {turn['role']} message holds an image, and only a user's may")
        messages.append(turn | {"content": content})
    return with_calls_gathered(messages)


def read_history(rounds: Any) -> list[Message]:
    """The rounds or messages before a text prompt. A CSV cell holds them as text."""
    rounds = parsed(rounds)
    if rounds and not isinstance(rounds, list):
        raise ValueError(f"its history is {rounds!r:.40}, where a list of [question, reply] is needed")
    return read_messages(rounds or [])


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def text_length(value: Any) -> int:
    """Of all the text in a value, however it is nested."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(text_length, value.values()))
    return sum(map(text_length, value)) if value and isinstance(value, list) else 0


def with_instruction(turns: list[Message], instruction: str) -> list[Message]:
    """Added to a last message that shows an image and asks nothing."""
    if any(text_of(turn["content"]).replace(IMAGE_TAG, "").strip() for turn in turns if turn["role"] == "user"):
        return turns
    return with_text_after(turns, instruction, len(turns) - 1)


def with_text_after(turns: list[Message], text: str, index: int) -> list[Message]:
    content = turns[index]["content"]
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*turns[:index], turns[index] | {"content": content}, *turns[index + 1 :]]


def has_image_tags(prompt: Any) -> bool:
    turns = prompt if isinstance(prompt, list) else [prompt]
    texts = (turn.get("content", turn.get("value")) if isinstance(turn, dict) else turn for turn in turns)
    return any(isinstance(text, str) and IMAGE_TAG in text for text in texts)


def with_places_repeated(prompt: RawPrompt, counts: list[int]) -> RawPrompt:
    """Each image's tag or part becomes that many, one for each of its pages."""
    left, has_parts = iter(counts), bool(image_parts(prompt))

    def repeated(content: Any) -> Any:
        if isinstance(content, list):
            return [each for part in content for each in [part] * (next(left, 1) if part["type"] == "image" else 1)]
        return content if has_parts else re.sub(IMAGE_TAG, lambda _: IMAGE_TAG * next(left, 1), content)

    if isinstance(prompt, str):
        return str(repeated(prompt))
    return [turn | {"content": repeated(turn["content"])} if turn["role"] == "user" else turn for turn in prompt]


def with_image_places(prompt: RawPrompt, count: int) -> list[Message]:
    """Messages with `<image>` tags turned into parts. Images that have no place go with the first user turn."""
    turns = as_turns(prompt)
    are_tags_places = not image_parts(turns)
    turns = [_with_tags_read(turn, are_tags_places) if turn["role"] == "user" else turn for turn in turns]
    places = len(image_parts(turns))
    if places not in (0, count):
        raise ValueError(f"its prompt has places for {places} images, but it has {count}")
    users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not users:
        raise ValueError("it has an image, but no user message to show it in")
    if not places and len(users) > 1:  # In a single turn, mlx-vlm knows where the model expects them.
        first = turns[users[0]]
        parts = [*({"type": "image"} for _ in range(count)), {"type": "text", "text": first["content"]}]
        turns[users[0]] = first | {"content": parts}
    return turns


def _with_tags_read(turn: Message, are_tags_places: bool) -> Message:
    content = turn["content"]
    if not are_tags_places:
        # Data converted from tags to parts often keeps both.
        if isinstance(content, str):
            return turn | {"content": content.replace(IMAGE_TAG, "")}
        parts = [part | {"text": part["text"].replace(IMAGE_TAG, "")} if "text" in part else part for part in content]
        return turn | {"content": parts}
    if IMAGE_TAG not in content:
        return turn
    pieces = filter(None, re.split(f"({IMAGE_TAG})", content))
    parts = [{"type": "image"} if piece == IMAGE_TAG else {"type": "text", "text": piece} for piece in pieces]
    return turn | {"content": parts}


def _read_parts(parts: list[Any], keep_images: bool) -> str | list[dict[str, Any]]:
    read = []
    for part in parts:
        if _is(part, _TEXT_TYPES):
            read.append({"type": "text", "text": as_text(part.get("text") or "", "message")})
        elif not _is(part, _IMAGE_TYPES):
            raise ValueError("a message holds something other than text and images")
        elif keep_images:
            read.append({"type": "image"})
    return read if {"type": "image"} in read else text_of(read)


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(_is(part, _TEXT_TYPES + _IMAGE_TYPES) for part in content)


def _is(part: Any, types: tuple[str, ...]) -> bool:
    return isinstance(part, dict) and part.get("type") in types
