"""The values that a setting may take, read from its declaration."""

from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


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
