"""How a setting is declared."""

from enum import IntEnum
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field


class Change(IntEnum):
    """The least it takes to change a setting once a run has begun."""

    LIVE = 0
    FORK = 1
    NEW_RUN = 2


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    change: ClassVar[Change] = Change.LIVE


def setting(
    default: Any,
    label: str,
    label_zh: str,
    help: str,
    usual: tuple[float, float] | None = None,
    change: Change | None = None,
    **limits: Any,
) -> Any:
    """A field with its English and Chinese labels. A `default` of `...` makes it required.

    `limits` refuse what has no meaning. `usual` is a range that is only suggested. `change` is given where it is not
    that of the field's table.
    """
    extra: dict[str, Any] = {"label_zh": label_zh} | ({"usual": list(usual)} if usual else {})
    extra |= {} if change is None else {"change": change}
    return Field(default, title=label, description=help, json_schema_extra=extra, **limits)
