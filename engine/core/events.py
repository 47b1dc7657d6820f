"""What a trainer reports while it works. Events hold no MLX arrays."""

from dataclasses import dataclass, field

from engine.core.records import Group

STEP_PHASES = ("prompt", "sampling", "environment", "scoring", "reference", "gradient")


class Event:
    pass


@dataclass(frozen=True)
class Progress(Event):
    """What is going on now. `total` is 0 when it is not known. An evaluation says how many `seconds` it has taken."""

    activity: str
    done: int = 0
    total: int = 0
    seconds: float = field(default=0.0, compare=False)

    @property
    def is_loading(self) -> bool:
        """As opposed to the work that comes round again and again."""
        return self.activity not in ("", "evaluating", *STEP_PHASES)


@dataclass(frozen=True)
class Notice(Event):
    text: str


@dataclass(frozen=True)
class Printed(Event):
    """Output of a reward function."""

    reward: str
    text: str


@dataclass(frozen=True)
class ImageShown(Event):
    """A copy of an image, which the groups that follow refer to by `name`."""

    name: str
    content: bytes


@dataclass(frozen=True)
class GroupsUpdated(Event):
    """The unfinished step's groups as they stand: being written, written, or scored."""

    groups: list[Group]


@dataclass(frozen=True)
class HeldOutUpdated(Event):
    """The groups that an evaluation is working on. It has none once it is over."""

    groups: list[Group]


@dataclass(frozen=True)
class HeldOutScored(Event):
    """Every group of a finished evaluation, for the session to keep."""

    groups: list[Group]
