"""Opens a source once, and reads a sample of its rows as each method would."""

from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.limits import check_nesting
from engine.data.examples import Examples
from engine.data.formats.text_formats import Row
from engine.data.mapping import mapped
from engine.data.rows.cells import restored
from engine.data.rows.columns import Roles, find_roles, unignored
from engine.data.rows.shapes import Example
from engine.data.sources import open_split
from engine.data.task_rows import draw_problems
from engine.library.catalogue import find_tasks
from engine.methods.base import Method, RowKind
from engine.settings.data import DataSettings, OneSource
from engine.settings.keys import Changes, with_changes
from engine.settings.library import PREFIX, task_name
from engine.settings.loading import anchor_changes, validate
from sessions.new.tasks import shots_for

_ROWS_TRIED, _ROWS_SAMPLED, _ROWS_WITH_IMAGES_SAMPLED = 20, 2000, 200


class Source:
    """`changes` are the user's own settings, of which those of `[data]` say how to read it.

    A list is a mixture of the library's tasks, whose rows all have the same columns.
    """

    def __init__(self, source: str | list[str], changes: Changes, control: Control) -> None:
        names = [source] if isinstance(source, str) else list(dict.fromkeys(source))
        tasks = [task for name in names if (task := task_name(name)) is not None]
        if len(tasks) < len(names) > 1:
            raise InputError(f"Only tasks, such as {PREFIX}countdown, can be mixed here. Name one file or data set.")
        self.tasks = find_tasks(tasks, control) if tasks else []
        shots = {"data.shots": min(map(shots_for, self.tasks))} if self.tasks else {}
        self.changes = anchor_changes(shots | changes | {"data.source": names if names[1:] else names[0]}, Path.cwd())
        self.name = self._data({}).label
        parts = self._data({}).parts().values()
        draw_problems(parts, control)
        data, splits = self.settings({}), [open_split(part, part.split, control) for part in parts]
        rows = [row for split in splits for row in split] if splits[1:] else splits[0]
        self._rows = mapped(rows, data, data.limit, control)[0] if data.map else rows
        self.size = min(len(self._rows), data.limit or len(self._rows))
        if not self.size:
            raise InputError(f"{self.name}: there are no rows.")
        self.sample = [self._row(index) for index in self._spread(_ROWS_WITH_IMAGES_SAMPLED)]
        self.columns = list(dict.fromkeys(name for row in self.sample for name in row))

    def settings(self, changes: Changes) -> OneSource:
        return next(iter(self._data(changes).parts().values()))

    def roles(self, changes: Changes) -> Roles:
        """By the columns' names, and those that `changes` name."""
        data = self.settings(changes)
        return find_roles(unignored(self.columns, data), data, self.sample, RowKind.PROMPTS)

    def read(self, changes: Changes, method: Method | None) -> Examples:
        """Only its first rows are checked."""
        data = self.settings(changes).model_copy(update={"map": None})
        return Examples(self._rows, data, _ROWS_TRIED, data.split, Control(), method)

    def sample_of(self, examples: Examples) -> dict[int, Example]:
        found = {}
        for index in self._spread(_ROWS_WITH_IMAGES_SAMPLED if examples.has_images else _ROWS_SAMPLED):
            with examples.naming_row(index):
                found[index] = examples[index]
        return found

    def _data(self, changes: Changes) -> DataSettings:
        own = {key: value for key, value in (changes | self.changes).items() if key.startswith("data.")}
        return validate(with_changes({"model": {"name": "any"}, "method": {"name": "sft"}}, own)).data

    def _row(self, index: int) -> Row:
        try:
            check_nesting(row := self._rows[index])
            return restored(row, row)
        except ValueError as error:
            raise InputError(f"{self.name}, row {index + 1}: {error}. Mend or remove the row.") from error

    def _spread(self, most: int) -> list[int]:
        """Evenly, since data is often sorted."""
        count = min(self.size, most)
        return [place * self.size // count for place in range(count)]
