"""Kinds of value, and settings, that several tables have."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from engine.core.declaration import setting

# Buckets and columns may be named by a number, which TOML and `--set` read as one.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


def as_list(written: Any) -> Any:
    """`--set train.pause_on=ties,kl` saves quoting a list for the shell."""
    return [name.strip() for name in written.strip("[]").split(",")] if isinstance(written, str) else written


def revision() -> Any:
    help = "A branch, tag or commit on the hub. Unset, `main`. A session keeps the commit that this first gave."
    return setting(None, "Revision", "版本", help, min_length=1)
