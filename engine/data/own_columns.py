"""Lets a test file be read by its own columns, where it lacks those that the run names or maps."""

from itertools import islice

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.column_names import dotted_names, plain
from engine.data.mapping import mapped
from engine.data.rows.columns import find_roles
from engine.data.sources import open_split
from engine.methods.base import Method
from engine.settings.data import Columns, DataSettings
from engine.settings.keys import Changes

_ROWS_LOOKED_AT = 100
_OPTIONAL_ROLES = ("system", "history", "context", "tools", "bucket")


def unset_for_own_columns(data: DataSettings, method: Method, chosen: set[str]) -> Changes:
    """What to unset, other than the `chosen`. A column with no stand-in stays named, for the reader to refuse."""
    if not (data.map or data.columns.named):
        return {}
    source, control, unset = data.reading(str(data.source)), Control(), Changes()
    rows = open_split(source, data.split, control)
    bare = source.reading(source.source, map=None, columns=Columns())
    sample = list(islice(rows, _ROWS_LOOKED_AT))
    names = list(dict.fromkeys(name for row in sample for name in [*row, *dotted_names(row)]))
    usual = find_roles(names, bare, sample, method.needs.rows)
    if data.map:
        try:
            mapped(rows, source, _ROWS_LOOKED_AT, control)
            return {}
        except InputError as error:
            if "data.map" in chosen or "KeyError" not in str(error) or not (usual["prompt"] or usual["image"]):
                raise
        unset["data.map"] = None
    usual["completion"] = usual["completion"] or usual["answer"]
    for role, column in data.columns.named.items():
        if plain(column) not in map(plain, names) and (usual[role] or role in _OPTIONAL_ROLES):
            unset[f"data.columns.{role}"] = None
    return {key: None for key in unset if key not in chosen}
