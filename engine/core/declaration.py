"""How a setting is declared, and the values that it may take, read back from that declaration."""

from enum import IntEnum
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic.fields import FieldInfo

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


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
    added: dict[str, Any] = {"label_zh": label_zh} | ({"usual": list(usual)} if usual else {})
    added |= {} if change is None else {"change": change}
    return Field(default, title=label, description=help, json_schema_extra=added, **limits)


@cache
def _schema(field: FieldInfo) -> dict[str, Any]:
    declared: Any = Annotated[field.annotation, None, *field.metadata]
    schema = TypeAdapter(declared).json_schema()
    first: dict[str, Any] = schema.get("anyOf", schema.get("oneOf", [schema]))[0]
    return first


def choices(field: FieldInfo) -> list[Any]:
    """Empty unless there are only a few."""
    schema = _schema(field)
    return [True, False] if schema["type"] == "boolean" else list(schema.get("enum", []))


def bounds(field: FieldInfo) -> str:
    schema = _schema(field)
    return ", ".join(f"{sign} {schema[bound]:g}" for bound, sign in _BOUNDS.items() if bound in schema)


def extra(field: FieldInfo, name: str) -> Any:
    """What `setting` adds to a field: `label_zh`, and perhaps `usual` and `change`."""
    return field.json_schema_extra.get(name) if isinstance(field.json_schema_extra, dict) else None


def describe_values(field: FieldInfo) -> str:
    schema, usual = _schema(field), extra(field, "usual")
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    suggestion = f", usually {usual[0]:g} to {usual[1]:g}" if usual else ""
    return f"{schema['type'].replace('object', 'table')} {bounds(field)}".strip() + suggestion
