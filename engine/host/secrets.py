"""Keeps the environment's secrets out of what a session stores. Sessions are copied and shared."""

import json
import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from engine.core.errors import InputError, RewardError

REFERENCE = re.compile(r"\$\{env:([^}]+)\}")
KEY_PREFIX = re.compile(r"\b(?:sk-|sk_|gsk_|hf_|xai-|pplx-|nvapi-|AIza)[\w-]{16,}")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASS(WORD|WD|PHRASE)|CREDENTIALS?|[_-](PASS|PWD?|PAT|CREDS)"
    r"|(^|[_-])(AUTH|AUTHORIZATION|BEARER|JWT|COOKIE|DSN|WEBHOOK))(?![A-Z])",
    re.IGNORECASE,
)
# Keys of tables, tokens of a tokenizer, and settings about a secret.
_HARMLESS_NAME = re.compile(
    r"(^|_)(ANSWER|PROMPT|LABEL|TEXT|INPUT|OUTPUT|COLUMN|FIELD|SORT|PRIMARY|PARTITION|CACHE|PUBLIC|GPG)_KEYS?$"
    r"|(^|_)(BOS|EOS|PAD|UNK|SEP|MASK|STOP|START|END|IMAGE)_TOKEN$"
    r"|_(FILE|PATH|DIR|SOCK|NAME|ENV|TYPE|MODE|METHOD|PROVIDER|HOST|USER|USERNAME|COLUMN|FIELD)$",
    re.IGNORECASE,
)
# Narrower, since a game's code may well hold a `secret` that its tools must tell.
_KEY_NAME = re.compile(r"\w+_(KEY|TOKEN|PASSWORD)", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)[\w+=-]{16,}")
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")
_READ_FROM_VARIABLE = re.compile(r"""(\w+)["']?\s*[:=]\s*(?:os\.)?(?:environ\[|environ\.get\(|getenv\()["'](\w+)""")
_NAMED_AS_SECRET: set[str] = set()
# Variables that code reads into something named as a secret.
_READ_AS_SECRET: set[str] = set()
# Names and values that the environment may lack: a child's own, and those since replaced.
_NOTED: set[tuple[str, str]] = set()
_WATCHERS: list[Callable[[str, str], None]] = []


def keep_secret(variable: str) -> None:
    """Its value is hidden from now on, whatever its name."""
    _NAMED_AS_SECRET.add(variable)


def keep_secrets_read_by(source: str) -> None:
    """Code such as `api_key = os.environ["GRADER"]` tells of a secret that its variable's name does not."""
    for holder, variable in _READ_FROM_VARIABLE.findall(source):
        if _is_named_as_secret(holder):
            _READ_AS_SECRET.add(variable)
            _note_if_secret(variable, os.environ.get(variable, ""))


def keep_secrets_held_by(names: dict[str, Any], source: str) -> None:
    """A module may load a key into a global, or into a table as `dotenv_values` does. One in its source is data."""
    tables = [names, *(each for each in names.values() if isinstance(each, dict))]
    for name, value in (item for table in tables for item in list(table.items())):
        is_key = isinstance(value, str) and _RANDOM.fullmatch(value.strip()) and _KEY_NAME.fullmatch(str(name))
        if is_key and value not in source and without_secrets(value) == value:
            _note_if_secret(name, value)


def note_secret(variable: str, value: str) -> None:
    """The value is hidden from now on, whatever becomes of the variable."""
    _NOTED.add((variable, value))
    for tell in _WATCHERS:
        tell(variable, value)


def watch_variables(tell: Callable[[str, str], None]) -> None:
    """`tell` gets each secret that this process comes by, as when `load_dotenv` sets a variable."""
    putenv = os.putenv

    def noting(variable: Any, value: Any) -> None:
        putenv(variable, value)
        _note_if_secret(os.fsdecode(variable), os.fsdecode(value))

    os.putenv = noting  # `os.environ` calls it.
    _WATCHERS.append(tell)
    os.register_at_fork(after_in_child=_WATCHERS.clear)


def without_secrets[Plain](value: Plain) -> Plain:
    """Text, or lists and tables of it, with `$NAME` in the place of each secret. Hide before cutting text short."""
    spellings = _spellings(*_NOTED)

    def hidden(text: str, _: str) -> str:
        for spelling, variable in spellings:
            text = text.replace(spelling, f"${variable}")
        return _HUB_TOKEN.sub("hf_…", text) if "hf_" in text else text

    return _each_text(value, hidden)


def with_references[Plain](value: Plain, name: str = "") -> Plain:
    """With `${env:NAME}` in the place of each secret, for `with_secrets` to fill in. `name` is what holds the value."""

    def referring(text: str, holder: str) -> str:
        if _is_named_as_secret(holder):  # Then a short value counts too, and so does a variable of any name.
            for variable, secret in os.environ.items():
                if text and text == secret.strip() and (_is_named_as_secret(variable) or _RANDOM.fullmatch(text)):
                    keep_secret(variable)
                    return f"${{env:{variable}}}"
        for spelling, variable in _spellings():
            if spelling == os.environ[variable].strip():
                text = text.replace(spelling, f"${{env:{variable}}}")
        return text

    return _each_text(value, referring, name)


def with_secrets[Plain](value: Plain) -> Plain:
    """With the value of each variable that it refers to, for the user's code alone."""

    def secret(reference: re.Match[str]) -> str:
        if (variable := reference[1]) not in os.environ:
            raise RewardError(f"the variable {variable} is not set. Set it, and start Tiller again")
        keep_secret(variable)
        return os.environ[variable].strip()

    return _each_text(value, lambda text, _: REFERENCE.sub(secret, text))


def check_has_no_secret(text: str, name: str) -> None:
    if _HUB_TOKEN.search(text):
        raise InputError(
            f"{name} holds a hub token, which would be stored in the session. "
            "Remove it, and use `hf auth login` or the HF_TOKEN variable."
        )
    for spelling, variable in _spellings():
        if spelling in text:
            raise InputError(
                f"{name} holds the secret in {variable}, which would be stored in the session. "
                f'Remove it. Your code can read it with os.environ["{variable}"].'
            )


def _note_if_secret(variable: str, value: str) -> None:
    if (variable, value) not in _NOTED and _spellings_of(variable, value):
        note_secret(variable, value)


def _spellings(*others: tuple[str, str]) -> list[tuple[str, str]]:
    """Each with its variable. The longest come first, since one secret may hold another."""
    variables = [*os.environ.items(), *others]
    found = [(spelling, variable) for variable, value in variables for spelling in _spellings_of(variable, value)]
    return sorted(found, key=lambda each: (-len(each[0]), each))


def _spellings_of(variable: str, value: str) -> frozenset[str]:
    is_read_as_key = variable in _READ_AS_SECRET and bool(_RANDOM.fullmatch(value.strip()))
    return _escaped(
        variable, value.strip(), is_read_as_key or variable in _NAMED_AS_SECRET or (variable, value) in _NOTED
    )


@lru_cache(maxsize=4096)
def _escaped(variable: str, value: str, is_known: bool) -> frozenset[str]:
    """As it is, and as Python, JSON and URLs escape it. A harmless value has none."""
    passwords = _URL_PASSWORD.findall(value)
    is_path = value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (never raises)
    if is_path or not (is_known or passwords or _is_named_as_secret(variable) or KEY_PREFIX.fullmatch(value)):
        return frozenset()
    # A variable may list several keys.
    parts = [*passwords, *filter(_RANDOM.fullmatch, re.split(r"[,\s]+", value))]
    return frozenset(
        spelling
        for secret in filter(_is_distinctive, [value, *parts])
        for spelling in (
            *(secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]),
            *(quote(secret, errors="replace"), quote_plus(secret, errors="replace")),
        )
    )


def _is_named_as_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _is_distinctive(value: str) -> bool:
    """Anything else could be an ordinary word or number, which hiding would damage."""
    is_mixed = any(map(str.isalpha, value)) and any(map(str.isdigit, value))
    return len(value) >= (8 if is_mixed else 12)


def _each_text[Plain](value: Plain, change: Callable[[str, str], str], name: str = "") -> Plain:
    """`change` gets each text, and the key that it is under."""
    changed: Any = value
    if isinstance(value, str):
        changed = change(value, name)
    elif isinstance(value, list):
        changed = [_each_text(each, change, name) for each in value]
    elif isinstance(value, dict):
        changed = {_each_text(key, change): _each_text(each, change, str(key)) for key, each in value.items()}
    return changed  # type: ignore[no-any-return]
