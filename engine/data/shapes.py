"""Recognises which columns hold the prompt, the answer and the bucket, and reads a row by them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from engine.data.text_formats import Row
from engine.errors import InputError, nearest
from engine.records import Message, Prompt
from engine.settings import DataSettings

# Column names by role, likeliest first.
_USUAL_NAMES = {
    "prompt": ("prompt", "messages", "question", "problem", "instruction", "query", "input"),
    "answer": ("answer", "solution", "ground_truth", "completion", "output", "response", "target", "label"),
    "bucket": ("bucket",),
}


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    answer: Any
    bucket: str | None
    columns: Row


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    answer: str | None
    bucket: str | None
    system: str | None
    alpaca_input: str | None
    instruction: str | None

    def read(self, row: Row) -> Example:
        """Raises ValueError, saying what is wrong with the row."""
        prompt = row.get(self.prompt) if self.prompt else None
        answer = row.get(self.answer) if self.answer else None
        if isinstance(prompt, list):
            prompt = _messages(prompt)
            if prompt and prompt[-1]["role"] == "assistant":
                reply = prompt.pop()["content"]
                answer = reply if answer is None else answer
        else:
            parts = (self.instruction, prompt, row.get(self.alpaca_input) if self.alpaca_input else None)
            prompt = "\n\n".join(_text(part, "prompt") for part in parts if part not in (None, ""))
        if not prompt or (isinstance(prompt, str) and not prompt.strip()):
            raise ValueError(f"its prompt (column '{self.prompt}') is empty")
        bucket = None
        if self.bucket:
            if row.get(self.bucket) in (None, ""):
                raise ValueError(f"its bucket (column '{self.bucket}') is empty")
            bucket = _text(row[self.bucket], "bucket").strip()
        return Example(prompt, _answer(answer), bucket, row)


def recognise(names: list[str], data: DataSettings) -> Shape:
    plain = {_plain(name): name for name in reversed(names)}
    found: dict[str, str | None] = {}
    mapped = data.columns.model_dump(exclude_none=True)
    for role, usual in _USUAL_NAMES.items():
        if role not in mapped:
            free = (plain[name] for name in usual if name in plain and plain[name] not in mapped.values())
            found[role] = next(free, None)
        elif mapped[role] in names or _plain(mapped[role]) in plain:
            found[role] = mapped[role] if mapped[role] in names else plain[_plain(mapped[role])]
        else:
            raise InputError(
                f"data.columns.{role}: {data.source} has no column '{mapped[role]}'. "
                f"The nearest is '{nearest(mapped[role], names or [''])}', of {', '.join(names)}."
            )
    if found["prompt"] is None and data.instruction is None:
        raise InputError(
            f"{data.source}: found the columns {', '.join(names)}, but none that holds a prompt "
            f'({", ".join(_USUAL_NAMES["prompt"])}). Name it under [data.columns]: prompt = "…".'
        )
    is_alpaca = _plain(found["prompt"] or "") == "instruction"
    return Shape(
        **found,
        system=plain.get("system"),
        alpaca_input=plain.get("input") if is_alpaca else None,
        instruction=data.instruction,
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _text(value: Any, role: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"its {role} is a {type(value).__name__}, where text is needed")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _answer(value: Any) -> Any:
    """A single value becomes the text it was written as. A reply in messages becomes its content."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return _messages(value)[-1]["content"]
    return value if value is None or isinstance(value, list | dict) else _text(value, "answer")


def _messages(turns: list[Any]) -> list[Message]:
    messages = []
    for turn in turns:
        if not isinstance(turn, dict) or "role" not in turn:
            raise ValueError('each of its messages must look like {"role": "user", "content": "…"}')
        content = turn.get("content")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise ValueError("a message holds something other than text")
            content = "".join(part.get("text") or "" for part in content)
        # Parquet fills in with nulls the keys that only other turns have.
        present = {key: value for key, value in turn.items() if value is not None}
        messages.append(present | {"content": "" if content is None else _text(content, "message")})
    return messages
