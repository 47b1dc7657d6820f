"""A run's training and held-out examples, from one source or from several."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, islice
from pathlib import Path

from PIL import Image

from engine.core.control import Control
from engine.core.errors import InputError, nearest
from engine.core.events import Notice
from engine.core.records import RawPrompt
from engine.data.column_names import plain
from engine.data.examples import Examples
from engine.data.formats.archives import unpacked
from engine.data.holdout import Divider, Selection
from engine.data.rows.shapes import Example
from engine.data.sources import TASKS, has_validation_file, open_split, open_split_at_commit
from engine.data.task_rows import draw_problems
from engine.methods.base import Method
from engine.settings.data import DataSettings, OneSource
from engine.settings.environment import MADE_UP_TASKS
from engine.settings.partition import Partition

MOST_BUCKETS = 100


@dataclass(frozen=True)
class Dataset:
    train: Selection
    held_out: Selection
    bucket_order: list[str]
    # Of each source that came from the hub, in their order.
    commits: list[str | None] = field(default_factory=list)
    # By bucket, if there are several sources. A task's levels share its weight.
    weights: dict[str, float] = field(default_factory=dict)
    partition: Partition = field(default_factory=Partition)
    # The source of each bucket, if there are several.
    sources: dict[str, str] = field(default_factory=dict)
    has_levels: bool = False

    @property
    def has_images(self) -> bool:
        return self.train.examples.has_images or self.held_out.examples.has_images

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the values, so that saving the same rows in another encoding or layout changes nothing."""
        train, held_out = self.train.examples, self.held_out.examples
        others = {} if held_out is train else held_out.fingerprints
        return train.fingerprints | {f"{part} held out": digest for part, digest in others.items()}


@dataclass(frozen=True)
class _Source:
    """`tests` are its own rows to evaluate on, if it has a split of them."""

    data: OneSource
    examples: Examples
    tests: Examples | None
    commit: str | None


class Mixture(Examples):
    """The examples of several sources as one. Each source keeps its own columns, and is a bucket.

    A task has a bucket for each of its levels.
    """

    def __init__(self, parts: dict[str, Examples]) -> None:
        self._parts, each = parts, list(parts.values())
        *self.starts, self.size = accumulate((part.size for part in each), initial=0)
        self.label = ", ".join(part.label for part in each)
        self.column_names = list(dict.fromkeys(name for part in each for name in part.column_names))
        self.has_images = any(part.has_images for part in each)
        self.is_plain_text = all(part.is_plain_text for part in each)
        self.buckets, self.sources = [], dict[str, str]()
        for name, part in parts.items():
            own = [f"{name}/{level}" for level in part.buckets] if part.has_levels else [name] * part.size
            self.buckets += own
            self.sources |= dict.fromkeys(own, name)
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
        return replace(self._parts[name][own], bucket=self.buckets[index])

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
        return self._parts[self.sources[example.bucket or ""]].model_input(example)

    def load_images(self, example: Example) -> list[Image.Image]:
        return self._parts[self.sources[example.bucket or ""]].load_images(example)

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


def load_dataset(
    data: DataSettings, control: Control, method: Method | None = None, earlier: Partition | None = None
) -> Dataset:
    earlier = earlier or Partition()
    draw_problems(data.parts().values(), control)  # Together, since a process that makes them takes seconds to start.
    sources = {name: _load_source(part, control, method, earlier) for name, part in data.parts().items()}
    known = {plain(name) for source in sources.values() for name in source.examples.column_names}
    for name in data.columns.ignore or ():
        if plain(name) not in known and not earlier.is_test:
            advice = f"The nearest is '{nearest(name, known)}'."
            control.emit(Notice(f"data.columns.ignore: {data.label} has no column '{name}'. {advice}"))
    divider = Divider([source.examples for source in sources.values()], earlier, control)
    parts = {name: _divide(source, divider) for name, source in sources.items()}
    train, held_out = (_joined({name: part[side] for name, part in parts.items()}) for side in (0, 1))
    by_bucket = _sources_of_buckets(train.examples) | _sources_of_buckets(held_out.examples)
    buckets = list(by_bucket) or _bucket_order(train.examples.buckets + held_out.examples.buckets, data)
    if data.test_source:
        examples = _test_examples(data.test_source, control, method)
        buckets = list(dict.fromkeys([*buckets, *_bucket_order(examples.buckets, data)]))
        held_out = _all_of(examples)
    # An environment makes up each task from a seed, and evaluations have seeds of their own.
    if not earlier.is_test and data.source != MADE_UP_TASKS:
        train, held_out = divider.separate(train, held_out)
    commits = [source.commit for source in sources.values()]
    weights, has_levels = _weights(train, data), any(source.examples.has_levels for source in sources.values())
    dataset = Dataset(
        train, _first(held_out, data), buckets, commits, weights, divider.partition, by_bucket, has_levels
    )
    if dataset.has_images and method and not method.needs.images:
        raise InputError(
            f"{data.label} has images, which {method.name} does not take. "
            "Choose another method, or set data.images = false to train on the text alone."
        )
    return dataset


def _load_source(data: OneSource, control: Control, method: Method | None, earlier: Partition) -> _Source:
    rows, commit = open_split_at_commit(data, data.split, control)
    if commit:  # The held-out rows must be of the same one.
        data = data.model_copy(update={"revision": commit})
    examples = Examples(rows, data, data.limit, data.split, control, method)
    if examples.unwanted:
        if not examples.usable:
            raise InputError(f"{data.source}: every row is labelled false, so there is none to imitate. Use kto.")
        control.emit(
            Notice(f"{len(examples.unwanted)} rows are labelled false, and are left out. kto learns from them.")
        )
    eval_split = data.eval_split
    if not eval_split and data.task and data.holdout != 0:
        eval_split = "test"
    elif not eval_split and data.holdout is None:
        if data.source in TASKS:
            eval_split = "test"
        elif not earlier.ignores_validation_file and has_validation_file(data):
            eval_split = "validation"
    if not eval_split or data.eval_source:
        return _Source(data, examples, None, commit)
    tests = Examples(open_split(data, eval_split, control), data, None, eval_split, control, method)
    return _Source(data, examples, tests, commit)


def _divide(source: _Source, divider: Divider) -> tuple[Selection, Selection]:
    data, examples = source.data, source.examples
    if source.tests:
        return _all_of(examples), _all_of(source.tests)
    if data.eval_source:
        return _all_of(examples), Selection(examples, [])
    return divider.hold_out(examples, data.holdout)


def _test_examples(test: OneSource, control: Control, method: Method | None) -> Examples:
    """A file has one split. Of anything else it is `eval_split`, or else `test`."""
    is_file = Path(test.source).is_absolute() and not unpacked(test.source, control).is_dir()
    split = test.eval_split or ("train" if is_file else "test")
    try:
        return Examples(open_split(test, split, control), test, None, split, control, method)
    except InputError as error:
        raise InputError(str(error).replace("data.source", "data.eval_source")) from error


def _all_of(examples: Examples) -> Selection:
    return Selection(examples, examples.usable)


def _first(held_out: Selection, data: DataSettings) -> Selection:
    """Up to `eval_limit` rows of each source."""
    by_bucket, buckets = _sources_of_buckets(held_out.examples), held_out.examples.buckets
    sources = groupby(held_out.indices, lambda index: by_bucket.get(buckets[index] or ""))
    return Selection(held_out.examples, [index for _, rows in sources for index in islice(rows, data.eval_limit)])


def _sources_of_buckets(examples: Examples) -> dict[str, str]:
    return examples.sources if isinstance(examples, Mixture) else {}


def _weights(train: Selection, data: DataSettings) -> dict[str, float]:
    used, of_sources = {train.examples.buckets[index] for index in train.indices}, data.weights
    by_bucket = {bucket: source for bucket, source in _sources_of_buckets(train.examples).items() if bucket in used}
    sizes = Counter(by_bucket.values())
    return {bucket: of_sources[source] / sizes[source] for bucket, source in by_bucket.items()}


def _joined(parts: dict[str, Selection]) -> Selection:
    """A single source has no name."""
    if "" in parts:
        return parts[""]
    mixture = Mixture({name: part.examples for name, part in parts.items()})
    starts = zip(mixture.starts, parts.values(), strict=True)
    return Selection(mixture, [start + index for start, part in starts for index in part.indices])


def _bucket_order(values: Iterable[str | None], data: DataSettings) -> list[str]:
    """Numbers ascending; otherwise as they first appear."""
    names = [name for name in dict.fromkeys(values) if name is not None]
    if len(names) > MOST_BUCKETS:
        raise InputError(
            f"data.columns.bucket: that column of {data.label} has {len(names)} different values, "
            f"and {MOST_BUCKETS} is the most. Choose a column of categories."
        )
    try:
        return sorted(names, key=float)
    except ValueError:
        return names
