"""A run's training and held-out examples."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

from engine.data import addition
from engine.data.shapes import Example, recognise
from engine.data.sources import Rows, open_split
from engine.data.text_formats import WrittenNumber
from engine.errors import InputError
from engine.randomness import stream
from engine.records import Message, Prompt
from engine.settings import DataSettings
from engine.trainer import Control

MOST_BUCKETS = 100
_MOST_HELD_OUT_BY_DEFAULT = 64


class Examples:
    """The rows of one split. All are checked at once, and each is read when it is drawn."""

    def __init__(self, rows: Rows, data: DataSettings, limit: int | None = None) -> None:
        self._rows, self._data = rows, data
        self.size = min(len(rows), limit or len(rows))
        if not self.size:
            raise InputError(f"{data.source}: there are no rows. Check the file and data.split.")
        stated = getattr(rows, "column_names", None)
        self.column_names = stated or list(dict.fromkeys(name for row in rows for name in row))
        self._shape = recognise(self.column_names, data)
        self.buckets: list[str | None] = []
        self.first_without_answer: int | None = None
        answer_types = set()
        for index, row in enumerate(islice(rows, self.size)):
            try:
                example = self._shape.read(row)
            except ValueError as error:
                raise InputError(f"{data.source}, row {index + 1}: {error}. Mend or remove the row.") from error
            self.buckets.append(example.bucket)
            answer_types.add(type(row.get(self._shape.answer or "")))
            if example.answer is None and self.first_without_answer is None:
                self.first_without_answer = index
        # TRL-style rewards get a column of plain numbers as numbers, as they would in TRL.
        self._answers_as_text = bool(answer_types & {str, WrittenNumber})

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        example = self._shape.read(row)
        columns = {name: row.get(name) for name in self.column_names}
        if self._shape.answer and self._answers_as_text:
            columns[self._shape.answer] = example.answer
        # These go to reward processes and logs as JSON, so dates and decimals become text.
        answer, columns = json.loads(json.dumps([example.answer, columns], default=str))
        return replace(example, answer=answer, columns=columns)

    def model_input(self, example: Example) -> Prompt:
        """The example's prompt, with the system prompt that applies to it."""
        system = example.columns.get(self._shape.system or "") or self._data.system
        prompt = example.prompt
        turns: list[Message] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not system or turns[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": str(system)}, *turns]


@dataclass(frozen=True)
class Selection:
    examples: Examples
    indices: list[int]


@dataclass(frozen=True)
class Dataset:
    train: Selection
    held_out: Selection
    bucket_order: list[str]


def load_dataset(data: DataSettings, control: Control) -> Dataset:
    examples = Examples(open_split(data, data.split, control), data, data.limit)
    eval_split = data.eval_split
    if data.source == addition.NAME and data.holdout is None:
        eval_split = eval_split or "test"
    if eval_split:
        others = Examples(open_split(data, eval_split, control), data)
        train, held_out = (
            Selection(examples, [*range(examples.size)]),
            Selection(others, [*range(others.size)]),
        )
    else:
        train, held_out = _hold_out(examples, data)
    return Dataset(train, held_out, _bucket_order(examples.buckets + held_out.examples.buckets, data))


def _hold_out(examples: Examples, data: DataSettings) -> tuple[Selection, Selection]:
    count = min(examples.size // 10, _MOST_HELD_OUT_BY_DEFAULT) if data.holdout is None else data.holdout
    if count >= examples.size:
        raise InputError(f"data.holdout: keeping {count} of {examples.size} rows leaves none to train on. Lower it.")
    # The run's seed plays no part, so that runs which differ in it are judged on the same rows.
    order: list[int] = stream("holdout").permutation(examples.size).tolist()
    return Selection(examples, sorted(order[count:])), Selection(examples, sorted(order[:count]))


def _bucket_order(values: Iterable[str | None], data: DataSettings) -> list[str]:
    """Numbers ascending; otherwise as they first appear."""
    names = [name for name in dict.fromkeys(values) if name is not None]
    if len(names) > MOST_BUCKETS:
        raise InputError(
            f"data.columns.bucket: that column of {data.source} has {len(names)} different values, "
            f"and {MOST_BUCKETS} is the most. Choose a column of categories."
        )
    try:
        return sorted(names, key=float)
    except ValueError:
        return names
