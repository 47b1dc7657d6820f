"""Recognises which columns hold the prompt, the images, the answer and the bucket, and reads a row by them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.data.images import ImageSource, image_source, looks_like_image
from engine.data.messages import as_text, image_parts, read_messages, with_image_places, with_instruction
from engine.data.text_formats import Row
from engine.errors import InputError, nearest
from engine.records import Prompt
from engine.settings import DataSettings

DEFAULT_IMAGE_INSTRUCTION = "Transcribe the text in this image."
# Column names by role, likeliest first.
_USUAL_NAMES = {
    "image": (
        *("image", "images", "file_name", "file_names", "image_path", "image_paths", "image_file", "image_url"),
        *("img", "picture", "filename", "path", "file"),
    ),
    "prompt": ("prompt", "messages", "question", "problem", "instruction", "query", "input"),
    "answer": ("answer", "solution", "ground_truth", "completion", "output", "response", "target", "label"),
    "bucket": ("bucket",),
}
_ANSWERS_BESIDE_AN_IMAGE = ("text", "transcription", "latex", "formula", "latex_formula", "caption")


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    answer: Any
    bucket: str | None
    columns: Row
    images: tuple[ImageSource, ...] = ()


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    answer: str | None
    bucket: str | None
    system: str | None
    alpaca_input: str | None
    instruction: str | None
    image: str | None = None
    reads_images: bool = True
    folder: Path | None = None

    def read(self, row: Row) -> Example:
        """Raises ValueError, saying what is wrong with the row."""
        prompt = row.get(self.prompt) if self.prompt else None
        answer = row.get(self.answer) if self.answer else None
        images = self._images(row, prompt) if self.reads_images else ()
        if isinstance(prompt, list):
            prompt = read_messages(prompt, self.reads_images)
            if prompt and prompt[-1]["role"] == "assistant":
                reply = prompt.pop()["content"]
                answer = reply if answer is None else answer
            if prompt and images:
                prompt = with_instruction(prompt, self.instruction or DEFAULT_IMAGE_INSTRUCTION)
        else:
            parts = (self.instruction, prompt, row.get(self.alpaca_input) if self.alpaca_input else None)
            prompt = "\n\n".join(as_text(part, "prompt") for part in parts if part not in (None, ""))
            prompt = DEFAULT_IMAGE_INSTRUCTION if images and not prompt.strip() else prompt
        if not prompt or (isinstance(prompt, str) and not prompt.strip()):
            raise ValueError(f"its prompt (column '{self.prompt}') is empty")
        if images:
            with_image_places(prompt, len(images))
        bucket = None
        if self.bucket:
            if row.get(self.bucket) in (None, ""):
                raise ValueError(f"its bucket (column '{self.bucket}') is empty")
            bucket = as_text(row[self.bucket], "bucket").strip()
        return Example(prompt, _answer(answer), bucket, row, images)

    def _images(self, row: Row, prompt: Any) -> tuple[ImageSource, ...]:
        """An image part holds its own image, or takes the column's next."""
        parts, cell = image_parts(prompt), row.get(self.image) if self.image else []
        listed = cell if isinstance(cell, list) else [cell]
        if not parts:
            # A list of images may be empty, for a row of text alone. An empty cell is more likely a mistake.
            listed = [] if cell is None and _plain(self.image or "").endswith("s") else listed
            if self.image and (listed in ([None], [""]) or not (listed or prompt)):
                raise ValueError(f"its image (column '{self.image}') is missing")
            return tuple(image_source(value, self.folder) for value in listed)
        waiting = iter(listed)
        values = [part if _holds_image(part) else next(waiting, None) for part in parts]
        if not any(map(_holds_image, parts)) and len(listed) > len(parts):
            raise ValueError(f"its prompt has places for {len(parts)} images, but it has {len(listed)}")
        return tuple(image_source(value, self.folder) for value in values)


def recognise(names: list[str], data: DataSettings, sample: Sequence[Row] = ()) -> Shape:
    """`sample` holds the first rows. Their values tell an image column from one that is only named like it."""
    plain = {_plain(name): name for name in reversed(names)}
    found: dict[str, str | None] = {}
    mapped = data.columns.model_dump(exclude_none=True)
    for role, usual in _USUAL_NAMES.items():
        if role not in mapped:
            usual += _ANSWERS_BESIDE_AN_IMAGE if role == "answer" and found["image"] else ()
            free = [plain[name] for name in usual if name in plain and plain[name] not in mapped.values()]
            found[role] = _image_column(free, names, sample) if role == "image" else next(iter(free), None)
        elif mapped[role] in names or _plain(mapped[role]) in plain:
            found[role] = mapped[role] if mapped[role] in names else plain[_plain(mapped[role])]
        else:
            raise InputError(
                f"data.columns.{role}: {data.source} has no column '{mapped[role]}'. "
                f"The nearest is '{nearest(mapped[role], names or [''])}', of {', '.join(names)}."
            )
        if not data.images:
            found["image"] = None
    if found["prompt"] is None and found["image"] is None and data.instruction is None:
        raise InputError(
            f"{data.source}: found the columns {', '.join(names)}, but none that holds a prompt "
            f'({", ".join(_USUAL_NAMES["prompt"])}) or an image. Name it under [data.columns]: prompt = "…".'
        )
    is_alpaca = _plain(found["prompt"] or "") == "instruction"
    source = Path(data.source)
    return Shape(
        **found,
        system=plain.get("system"),
        alpaca_input=plain.get("input") if is_alpaca else None,
        instruction=data.instruction,
        reads_images=data.images,
        folder=(source if source.is_dir() else source.parent) if source.is_absolute() else None,
    )


def _image_column(usually_named: list[str], names: list[str], sample: Sequence[Row]) -> str | None:
    """Failing a usual name, any column of images as `datasets` embeds them."""
    for name in usually_named:
        if any(looks_like_image(row.get(name)) for row in sample):
            return name
    embedding = (name for name in names for row in sample if _is_embedded(row.get(name)))
    return next(embedding, None)


def _is_embedded(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_embedded, value))
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and looks_like_image(value)


def _holds_image(part: dict[str, Any]) -> bool:
    return any(part.get(key) for key in ("image", "image_url", "path", "url"))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _answer(value: Any) -> Any:
    """A single value becomes the text it was written as. A reply in messages becomes its content."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return read_messages(value)[-1]["content"]
    return value if value is None or isinstance(value, list | dict) else as_text(value, "answer")
