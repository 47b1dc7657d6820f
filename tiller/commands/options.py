"""Arguments and options that several commands take."""

from typing import Annotated, Literal

from typer import Argument, Option

Run = Annotated[str, Argument(metavar="RUN", help="A session's folder, or its name in `tiller list`.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in train.steps=50. Repeatable."),
]
Headless = Annotated[bool, Option("--headless", help="Print progress. Implied without a terminal.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
CheckpointStep = Annotated[
    int | None,
    Option("--step", help="The checkpoint to use; 0 is the starting model. Default: the last."),
]
Language = Annotated[
    Literal["en", "zh"] | None, Option("--lang", help="The language of the screen. Default: the locale's.")
]
Steps = Annotated[str | None, Option("--steps", metavar="A-B", help="Only these steps: 10-20, 10- or -20.")]
MinReward = Annotated[float | None, Option("--min-reward", help="Only those with at least this reward.")]
RestoredRewards = Annotated[
    int | None, Option("--reward-version", metavar="N", help="Use that version of the rewards from here on.")
]
