"""What a file of data holds, and which methods could train on it. No model is needed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import RawPrompt
from engine.methods.base import Method
from engine.methods.catalogue import METHODS
from engine.settings.data import OneSource

if TYPE_CHECKING:
    from engine.data.examples import Examples

_ROWS_TRIED = 200


@dataclass(frozen=True)
class Fit:
    """How a method would read the rows: the column in each role, and the first row."""

    roles: dict[str, str]
    prompt: RawPrompt
    targets: list[str]
    has_answers: bool
    has_responses: bool
    has_images: bool


@dataclass(frozen=True)
class Survey:
    """By method: how it fits, or else why it does not."""

    rows: int
    columns: list[str]
    fits: dict[str, Fit]
    misfits: dict[str, str]


def survey(source: str, control: Control) -> Survey:
    # These bring the hub's client, which the app's first screen should not wait for.
    from engine.data.examples import Examples
    from engine.data.sources import open_split

    data = OneSource(source=source)
    rows, fits, misfits, columns = open_split(data, data.split, control), {}, {}, list[str]()
    by_needs: dict[object, Examples | str] = {}
    for name, declared in METHODS.items():
        method: Method = declared.model_construct(name=name)
        if not method.needs.model:
            continue
        if (needs := (method.needs.rows, method.needs.rewards)) not in by_needs:
            control.poll()
            try:
                by_needs[needs] = Examples(rows, data, _ROWS_TRIED, data.split, control, method)
            except InputError as error:
                by_needs[needs] = str(error).removeprefix(source).lstrip(":, ")
        if isinstance(examples := by_needs[needs], str):
            misfits[name] = examples
        elif examples.has_images and not method.needs.images:
            misfits[name] = "it takes no images."
        else:
            fits[name], columns = _fit(examples), examples.column_names
    if not fits:
        raise InputError(f"{source}: {next(iter(misfits.values()))}")
    return Survey(len(rows), columns, fits, misfits)


def _fit(examples: "Examples") -> Fit:
    first = examples[0]
    targets = [each.text for each in first.responses]
    if not targets and first.answer is not None:
        targets = [str(first.answer)]
    has_answers, has_responses = examples.first_without_answer is None, examples.first_without_response is None
    return Fit(examples.roles, first.prompt, targets, has_answers, has_responses, examples.has_images)
