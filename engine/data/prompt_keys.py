"""Tells whether two rows ask the same thing, so that a held-out prompt is never among the training rows."""

import hashlib
import json
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from engine.core.records import RawPrompt, as_turns
from engine.data.images import ImageSource
from engine.data.rows.messages import IMAGE_TAG, text_of
from engine.data.rows.shapes import Example

_ENCODER = json.JSONEncoder(sort_keys=True)


class LoggedKeys(NamedTuple):
    """Keys that follow from a group in a session's log, which has only previews of the images.

    `row` is for where the prompt says too little: plain text has none, and an environment's `reset` adds to it.
    """

    prompt: str
    row: str

    @classmethod
    def of(cls, prompt: RawPrompt, previews: list[str], columns: dict[str, Any]) -> "LoggedKeys":
        row = _digest([columns, previews])
        return cls(_digest([_wording(prompt), previews]) if prompt else row, row)

    @classmethod
    def of_logged(cls, group: dict[str, Any]) -> "LoggedKeys":
        return cls.of(group["prompt"], group.get("images", []), group["columns"])


def prompt_key(example: Example) -> str:
    """Spacing, the system prompt and the names of image files play no part. Plain text is its own prompt."""
    prompt = example.prompt or "".join(response.text for response in example.responses)
    return _digest([_wording(prompt), [_content(image, example) for image in example.images if not image.page]])


def row_key(example: Example) -> str:
    return _digest([example.columns, []])


def _wording(prompt: RawPrompt) -> list[str]:
    said = (turn for turn in as_turns(prompt) if turn["role"] not in ("system", "developer"))
    texts = (text_of(turn["content"]).replace(IMAGE_TAG, "") + str(turn.get("tool_calls") or "") for turn in said)
    return [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]


def _content(image: ImageSource, example: Example) -> str:
    if isinstance(image.content, Path):
        with image.content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(image.content, bytes):
        return hashlib.sha256(image.content).hexdigest()
    # A task draws its image from the row's answer.
    return repr([example.answer, *(response.text for response in example.responses)])


def _digest(value: Any) -> str:
    return hashlib.blake2b(_ENCODER.encode(value).encode(), digest_size=8).hexdigest()
