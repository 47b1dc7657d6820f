"""The examples of several sources as one. Each source keeps its own columns, and is a bucket."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from PIL import Image

from engine.core.records import RawPrompt
from engine.data.examples import Examples
from engine.data.rows.shapes import Example


class Mixture(Examples):
    def __init__(self, parts: dict[str, Examples]) -> None:
        self._parts, each = parts, list(parts.values())
        *self.starts, self.size = accumulate((part.size for part in each), initial=0)
        self.label = ", ".join(part.label for part in each)
        self.column_names = list(dict.fromkeys(name for part in each for name in part.column_names))
        self.has_images = any(part.has_images for part in each)
        self.buckets = [name for name, part in parts.items() for _ in range(part.size)]
        self.prompt_keys = [key for part in each for key in part.prompt_keys]
        self.fingerprints = {
            f"{key} in {name}": digest for name, part in parts.items() for key, digest in part.fingerprints.items()
        }
        self.unwanted = {
            start + index for start, part in zip(self.starts, each, strict=True) for index in part.unwanted
        }
        self.first_without_answer = self._first([part.first_without_answer for part in each])
        self.first_without_response = self._first([part.first_without_response for part in each])

    def __getitem__(self, index: int) -> Example:
        name, own = self._place(index)
        return replace(self._parts[name][own], bucket=name)

    @property
    def roles(self) -> dict[str, str]:
        return {
            f"{role} of {name}": column
            for name, part in self._parts.items()
            for role, column in part.roles.items()
            if role != "bucket"
        }

    @property
    def unused_columns(self) -> dict[str, float]:
        return {name: length for part in self._parts.values() for name, length in part.unused_columns.items()}

    def model_input(self, example: Example) -> RawPrompt:
        return self._parts[example.bucket or ""].model_input(example)

    def load_images(self, example: Example) -> list[Image.Image]:
        return self._parts[example.bucket or ""].load_images(example)

    def describe_row(self, index: int) -> str:
        name, own = self._place(index)
        return self._parts[name].describe_row(own)

    def _place(self, index: int) -> tuple[str, int]:
        number = bisect_right(self.starts, index) - 1
        return list(self._parts)[number], index - self.starts[number]

    def _first(self, indices: list[int | None]) -> int | None:
        return next(
            (start + index for start, index in zip(self.starts, indices, strict=True) if index is not None), None
        )
