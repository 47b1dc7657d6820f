"""Arguments and options that several commands take."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from typer import Argument, Option


def step_option(meaning: str) -> Any:
    return Option("--step", metavar="N|best", parser=_number_or_word, help=meaning)


def _number_or_word(written: str) -> int | str:
    with suppress(ValueError):
        return int(written)
    return written


Run = Annotated[str, Argument(metavar="RUN", help="A session's folder, or its name in `tiller list`.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=50. Repeatable."),
]
Headless = Annotated[bool, Option("--headless", help="Print progress. Implied without a terminal.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
# Typer takes no union, so `sessions.store.scores.Step` cannot be its type.
CheckpointStep = Annotated[
    Any,
    step_option("The checkpoint: 0 is the start, and best is by the held-out figure. Default: the last."),
]
Confirmed = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
Language = Annotated[
    Literal["en", "zh"] | None, Option("--lang", help="The language of the screen. Default: the locale's.")
]
Steps = Annotated[str | None, Option("--steps", metavar="A-B", help="Only these steps: 10-20, 10- or -20.")]
MinReward = Annotated[float | None, Option("--min-reward", help="Only those with at least this reward.")]
RestoredRewards = Annotated[
    int | None, Option("--reward-version", metavar="N", help="Use that version of the rewards from here on.")
]
