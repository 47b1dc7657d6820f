"""A reward's JSON Schema. Settings hold its text, since TOML has no null and a session must outlive the file."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.core.errors import InputError
from engine.core.limits import MOST_TOML_BYTES
from engine.core.text_files import read_text

if TYPE_CHECKING:
    from jsonschema.protocols import Validator
    from referencing import Resource
    from referencing._core import Resolver


def names_a_file(written: str) -> bool:
    return not written.lstrip().startswith("{")


def checked_schema(written: Any) -> Any:
    """The text of a table, or of the file that it names. A relative path stays until the settings are anchored."""
    if isinstance(written, dict):
        written = json.dumps(written, ensure_ascii=False, default=str)
    if not isinstance(written, str):
        return written
    if names_a_file(written):
        if not (path := Path(written)).is_absolute():
            return written
        if path.is_file() and path.stat().st_size > MOST_TOML_BYTES // 4:
            raise ValueError(f"{path} is larger than the limit of {MOST_TOML_BYTES // 4 // 10**6} MB for a schema")
        try:
            written = read_text(path)
        except InputError as error:
            raise ValueError(str(error).rstrip(".")) from None
    return json.dumps(_validator(written).schema, ensure_ascii=False)


def fits(value: Any, schema: str) -> bool:
    try:
        return _validator(schema).is_valid(value)
    except (RecursionError, OverflowError):
        return False


@lru_cache(maxsize=16)
def _validator(text: str) -> "Validator":
    # These take a tenth of a second to import, which every command would pay.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    # An empty registry retrieves nothing. The library's default would fetch a `$ref`, from a file or the network.
    registry = Registry[Any]()
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise ValueError("a JSON Schema is an object, whose `$schema` is text")
        kind = validator_for(schema, Draft202012Validator)
        kind.check_schema(schema)
        resource = Resource.from_contents(schema, DRAFT202012)
        for resolver, reference in _references(resource, registry.resolver_with_root(resource)):
            resolver.lookup(reference)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not JSON ({error}). Give a schema's text, or the path of its file") from None
    except SchemaError as error:
        raise ValueError(f"this is not a JSON Schema: at {error.json_path}, {error.message:.200}") from None
    except Unresolvable as error:
        raise ValueError(f"its `$ref` to '{error.ref}' leads outside the schema. Put that part in `$defs`") from None
    except RecursionError:
        raise ValueError("this schema is nested too deeply") from None
    return kind(schema, registry=registry, format_checker=kind.FORMAT_CHECKER)


def _references(resource: "Resource[Any]", resolver: "Resolver[Any]") -> Iterator[tuple["Resolver[Any]", str]]:
    resolver = resolver.in_subresource(resource)
    if isinstance(resource.contents, dict):
        yield from ((resolver, resource.contents[key]) for key in ("$ref", "$dynamicRef") if key in resource.contents)
    for part in resource.subresources():
        yield from _references(part, resolver)
