"""A run's training and held-out examples, from one source or from several."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.randomness import stream
from engine.data.examples import Examples
from engine.data.mapping import mapped
from engine.data.mixture import Mixture
from engine.data.sources import TASKS, Rows, has_validation_file, open_split, open_split_at_commit
from engine.methods.base import Method
from engine.settings.data import DataSettings, OneSource

MOST_BUCKETS = 100
_MOST_HELD_OUT_BY_DEFAULT = 64


@dataclass(frozen=True)
class Selection:
    examples: Examples
    indices: list[int]


@dataclass(frozen=True)
class Dataset:
    train: Selection
    held_out: Selection
    bucket_order: list[str]
    # Of each source that came from the hub, in their order.
    commits: list[str | None] = field(default_factory=list)
    # By bucket, if each is a source.
    weights: dict[str, float] = field(default_factory=dict)

    @property
    def commit(self) -> str | None:
        return next(iter(self.commits), None)

    @property
    def has_images(self) -> bool:
        return self.train.examples.has_images or self.held_out.examples.has_images

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the values, so that saving the same rows in another encoding or layout changes nothing."""
        train, held_out = self.train.examples, self.held_out.examples
        others = {} if held_out is train else held_out.fingerprints
        return train.fingerprints | {f"{part} held out": digest for part, digest in others.items()}


def load_dataset(data: DataSettings, control: Control, method: Method | None = None) -> Dataset:
    parts = {name: _load_source(part, control, method) for name, part in data.parts().items()}
    dataset = parts[""] if isinstance(data.source, str) else _mixed(parts, data)
    if data.eval_source:
        examples = _test_examples(data.reading(data.eval_source, revision=None), data, control, method)
        order = list(dict.fromkeys([*dataset.bucket_order, *_bucket_order(examples.buckets, data)]))
        dataset = replace(dataset, held_out=_first(Selection(examples, examples.usable), data), bucket_order=order)
    if dataset.has_images and method and not method.needs.images:
        raise InputError(
            f"{data.label} has images, which {method.name} does not take. "
            "Choose another method, or set data.images = false to train on the text alone."
        )
    return dataset


def _load_source(data: OneSource, control: Control, method: Method | None) -> Dataset:
    rows, commit = open_split_at_commit(data, data.split, control)
    if commit:  # The held-out rows must be of the same one.
        data = data.model_copy(update={"revision": commit})
    examples = _examples(rows, data, data.limit, data.split, control, method)
    if examples.unwanted:
        if not examples.usable:
            raise InputError(f"{data.source}: every row is labelled false, so there is none to imitate. Use kto.")
        control.emit(
            Notice(f"{len(examples.unwanted)} rows are labelled false, and are left out. kto learns from them.")
        )
    eval_split = data.eval_split
    if data.source in TASKS and data.holdout is None:
        eval_split = eval_split or "test"
    if not eval_split and data.holdout is None and data.use_validation_file and has_validation_file(data):
        eval_split = "validation"
    if data.eval_source:
        train, held_out = Selection(examples, examples.usable), Selection(examples, [])
    elif eval_split:
        others = _examples(open_split(data, eval_split, control), data, None, eval_split, control, method)
        train, held_out = Selection(examples, examples.usable), Selection(others, others.usable)
    else:
        train, held_out = _hold_out(examples, data)
    return Dataset(
        train, _first(held_out, data), _bucket_order(examples.buckets + held_out.examples.buckets, data), [commit]
    )


def _examples(
    rows: Rows, data: OneSource, limit: int | None, split: str, control: Control, method: Method | None
) -> Examples:
    return Examples(mapped(rows, data, limit, control) if data.map else rows, data, limit, split, control, method)


def _test_examples(test: OneSource, data: DataSettings, control: Control, method: Method | None) -> Examples:
    """A file has one split. Of anything else it is `eval_split`, or else `test`."""
    is_file = Path(test.source).is_absolute() and not Path(test.source).is_dir()
    split, test = (
        test.eval_split or ("train" if is_file else "test"),
        test if test.source == data.source else test.reading(test.source, subset=None),
    )
    try:
        return _examples(open_split(test, split, control), test, None, split, control, method)
    except InputError as error:
        raise InputError(str(error).replace("data.source", "data.eval_source")) from error


def _first(held_out: Selection, data: DataSettings) -> Selection:
    return Selection(held_out.examples, held_out.indices[: data.eval_limit])


def _mixed(parts: dict[str, Dataset], data: DataSettings) -> Dataset:
    def joined(selections: list[Selection]) -> Selection:
        mixture = Mixture(dict(zip(parts, (each.examples for each in selections), strict=True)))
        return Selection(
            mixture,
            [start + index for start, each in zip(mixture.starts, selections, strict=True) for index in each.indices],
        )

    train, held_out = (
        joined([each.train for each in parts.values()]),
        joined([each.held_out for each in parts.values()]),
    )
    return Dataset(train, held_out, list(parts), [each.commit for each in parts.values()], data.weights)


def _hold_out(examples: Examples, data: DataSettings) -> tuple[Selection, Selection]:
    rows = examples.usable
    count = min(len(rows) // 10, _MOST_HELD_OUT_BY_DEFAULT) if data.holdout is None else data.holdout
    if count >= len(rows):
        raise InputError(f"data.holdout: keeping {count} of {len(rows)} rows leaves none to train on. Lower it.")
    # The run's seed plays no part, so that runs which differ in it are judged on the same rows.
    order: list[int] = stream("holdout").permutation(rows).tolist()
    return Selection(examples, sorted(order[count:])), Selection(examples, sorted(order[:count]))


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
