"""The rows of one split, as examples."""

import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.limits import check_nesting
from engine.core.progress import watched
from engine.core.records import Message, RawPrompt, as_turns
from engine.data.column_names import cell
from engine.data.formats.json_rows import WrittenNumber
from engine.data.formats.text_formats import Row, Rows
from engine.data.images import image_source, looks_like_image, without_pixels
from engine.data.mapping import mapped
from engine.data.pixels import bounded
from engine.data.prompt_keys import prompt_key
from engine.data.rows.cells import restored
from engine.data.rows.columns import may_have_a_role, unignored
from engine.data.rows.image_columns import may_name_images
from engine.data.rows.messages import text_length, with_image_places
from engine.data.rows.shapes import Example, recognise
from engine.data.rows.turns import CONTINUED
from engine.methods.base import Method, RowKind
from engine.settings.data import OneSource

_ROWS_THAT_SHOW_THE_SHAPE = 100
# Decoding every image of a large data set would take minutes. Of the later ones only the header is checked.
_ROWS_WITH_IMAGES_DECODED = 500
# Images have a digest of their own.
_DIGESTED = json.JSONEncoder(
    sort_keys=True, default=lambda value: None if without_pixels(value) is None else str(value)
)


class Examples:
    """The rows of one split. All are checked at once, and each is read when it is drawn."""

    def __init__(
        self, rows: Rows, data: OneSource, limit: int | None, split: str, control: Control, method: Method | None
    ) -> None:
        # Only Arrow's rows state their columns, and only there are objects padded with nulls.
        is_padded = hasattr(rows, "column_names")
        rows, given_names = mapped(rows, data, limit, control) if data.map else (rows, set[str]())
        self._rows, self._data, self.has_levels = rows, data, bool(data.task)
        self.label = data.source if split == "train" else f"{data.source} ({split})"
        if data.map:
            self.label += " after data.map"
        self.size = min(len(rows), limit or len(rows))
        if not self.size:
            raise InputError(f"{data.source}: there are no rows. Check the file and data.split.")
        self.column_names, sample = _columns_and_sample(rows, self.size, control)
        self._readable = unignored(self.column_names, data)
        self._with_roles = {name for name in self._readable if may_have_a_role(name, data)}
        self._sample: list[Row] = []
        for index, row in sample.items():
            with self.naming_row(index):
                check_nesting(row)
                self._sample.append(
                    restored({name: row[name] for name in self._readable if name in row}, self._with_roles)
                )
        made_by_map = set(self.column_names) - given_names if data.map else set()
        self._shape = recognise(self._readable, data, self._sample, method, is_padded, made_by_map)
        self.has_images, self.is_plain_text = False, True
        self.buckets: list[str | None] = []
        self.prompt_keys: list[str] = []
        self.first_without_answer: int | None = None
        self.first_without_response: int | None = None
        # Rows labelled false, under a method that would only imitate them.
        self.unwanted: set[int] = set()
        imitates = self._shape.need in (RowKind.RESPONSES, RowKind.PROMPTS)
        answer_types, of_rows, of_images = set(), hashlib.sha256(), hashlib.sha256()
        for index, row in enumerate(watched(islice(rows, self.size), control, "checking the rows", self.size)):
            try:
                example = self._read_within_limits(row)
                for image in example.images:
                    image.check(decode=index < _ROWS_WITH_IMAGES_DECODED)
                    of_images.update(image.digest().encode())
                of_rows.update(_DIGESTED.encode(row).encode())
                self.prompt_keys.append(prompt_key(example))
            except ValueError as error:
                raise self._fault(index, error) from error
            self.has_images |= bool(example.images)
            self.is_plain_text &= not example.prompt
            self.buckets.append(example.bucket and sys.intern(example.bucket))
            answer_types.add(type(cell(example.columns, self._shape.answer)))
            if example.answer is None and example.is_question and self.first_without_answer is None:
                self.first_without_answer = index
            if not example.responses and self.first_without_response is None:
                self.first_without_response = index
            if imitates and example.responses and not example.responses[0].is_desirable:
                self.unwanted.add(index)
        self.fingerprints = {"its rows": of_rows.hexdigest()[:16], "its images": of_images.hexdigest()[:16]}
        # TRL-style rewards get a column of plain numbers as numbers, as they would in TRL.
        self._answers_as_text = bool(answer_types & {str, WrittenNumber})

    def __getitem__(self, index: int) -> Example:
        row = restored(self._rows[index], self._with_roles)
        example = self._shape.read(row)
        columns = {name: row.get(name) for name in self.column_names}
        if self._shape.answer in columns and self._answers_as_text:
            columns[self._shape.answer] = example.answer
        if self.has_images:
            columns = without_pixels(columns) | self._image_paths(row)
        # These go to reward processes and logs as JSON, so dates and decimals become text.
        answer, columns = json.loads(json.dumps([example.answer, columns], default=str))
        example = replace(example, answer=answer, columns=columns)
        if self._data.conversational and example.prompt:
            return replace(example, prompt=self._with_system(as_turns(example.prompt), example))
        return example

    @property
    def roles(self) -> dict[str, str]:
        """The columns that play each role which the method reads."""
        return {role: ", ".join(columns) for role, columns in self._columns_by_role().items()}

    @property
    def unused_columns(self) -> dict[str, float]:
        """Each with the mean length of its text in the first rows."""
        used = {
            name for column in chain(*self._columns_by_role().values()) for name in (column, column.partition(".")[0])
        }
        unused = [name for name in self._readable if name not in used]
        return {name: fmean(text_length(row.get(name)) for row in self._sample) for name in unused}

    @property
    def usable(self) -> list[int]:
        return [index for index in range(self.size) if index not in self.unwanted]

    def model_input(self, example: Example) -> RawPrompt:
        """The example's prompt, with the system prompt that applies to it and the places of its images."""
        prompt = with_image_places(example.prompt, len(example.images)) if example.images else example.prompt
        turns = as_turns(prompt)
        if example.is_continued:
            prompt = turns = [*turns[:-1], turns[-1] | {CONTINUED: True}]
        whole = self._with_system(turns, example)
        return prompt if whole is turns else whole

    def conversation(self, example: Example, response: list[Message]) -> list[Message]:
        return [*as_turns(self.model_input(example)), *response]

    def load_images(self, example: Example) -> list[Image.Image]:
        """As the model is shown them. Raises ValueError, for `naming_row`."""
        return [bounded(source.load(), self._data.max_pixels) for source in example.images]

    def describe_row(self, index: int) -> str:
        return f"{self.label}, row {index + 1}"

    @contextmanager
    def naming_row(self, index: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._fault(index, error) from error

    def _fault(self, index: int, error: ValueError) -> InputError:
        return InputError(f"{self.describe_row(index)}: {error}. Mend or remove the row.")

    def _columns_by_role(self) -> dict[str, list[str]]:
        shape, question = self._shape, self._shape.question
        roles = {
            "prompt": [shape.prompt],
            "input": [question.input],
            "history": [shape.history],
            "context": [*question.passages, shape.context],
            "choices": question.choices,
            "image": shape.images,
        }
        others = ["completion", "chosen", "rejected", "label", "text"] if shape.need else []
        others += ["system", "tools", "bucket"]
        if not shape.need or not (shape.completion or shape.chosen):
            others.append("answer")
        roles |= {role: [getattr(shape, role)] for role in others}
        return {role: list(filter(None, columns)) for role, columns in roles.items() if any(columns)}

    def _with_system(self, turns: list[Message], example: Example) -> list[Message]:
        system = cell(example.columns, self._shape.system) or self._data.system
        if not system or turns[0]["role"] in ("system", "developer"):
            return turns
        return [{"role": "system", "content": str(system)}, *turns]

    def _read_within_limits(self, row: Row) -> Example:
        check_nesting(row)
        row = restored(row, self._with_roles)
        example, most = self._shape.read(row), self._data.max_characters
        system = cell(row, self._shape.system)
        if text_length([example.prompt, system, example.tools, [each.turns for each in example.responses]]) > most:
            raise ValueError(f"its text is longer than the limit of {most:,} characters (data.max_characters)")
        return example

    def _image_paths(self, row: Row) -> Row:
        """The image columns with whole paths, which a reward can open."""

        def whole(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(whole, value))
            content = image_source(value, self._shape.folder).content if value else None
            return str(content) if isinstance(content, Path) else without_pixels(value)

        paths = {}
        for name in self._shape.images:
            with suppress(ValueError):  # The row's messages have their own images, and the column was never read.
                paths[name] = whole(cell(row, name))
        return paths


def _columns_and_sample(rows: Rows, size: int, control: Control) -> tuple[list[str], dict[int, Row]]:
    """The first rows show the shape, together with each later one in which a column first holds a new kind of value."""
    stated = getattr(rows, "column_names", None)
    names = {name: may_name_images(name) for name in stated or ()}
    count, sample = size if stated else len(rows), {}
    filled, kinds = set[str](), set[tuple[str, type, bool]]()
    for index, row in enumerate(watched(islice(rows, count), control, "finding the columns", count)):
        if index >= _ROWS_THAT_SHOW_THE_SHAPE and stated and len(filled) == len(stated):
            break
        known = len(kinds)
        for name, value in row.items():
            if name not in names:
                names[name] = may_name_images(name)
            if value and value == value:
                filled.add(name)
                kinds.add((name, type(value), names[name] and looks_like_image(value)))
        if index < _ROWS_THAT_SHOW_THE_SHAPE or (len(kinds) > known and index < size):
            sample[index] = row
    return list(names), sample
