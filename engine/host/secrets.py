"""Keeps access tokens out of what a session stores. Sessions are copied and shared."""

import os
import re

from engine.core.errors import InputError

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_?KEY)($|_KEY$|_ACCESS_KEY$)", re.IGNORECASE)
# Anything shorter could be an ordinary word.
_SHORTEST_SECRET = 12
_NAMED_AS_SECRET: set[str] = set()


def keep_secret(variable: str) -> None:
    """Its value is hidden from now on, whatever its name."""
    _NAMED_AS_SECRET.add(variable)


def without_secrets(text: str) -> str:
    """With hub tokens hidden, and the values of variables that are named like a secret."""
    for name, value in os.environ.items() if len(text) >= _SHORTEST_SECRET else ():
        is_named = name in _NAMED_AS_SECRET
        value = value.strip() if is_named else value
        if len(value) >= _SHORTEST_SECRET and value in text and (is_named or _SECRET_NAME.search(name)):
            text = text.replace(value, f"${name}")
    return _HUB_TOKEN.sub("hf_…", text)


def check_has_no_token(text: str, name: str) -> None:
    if _HUB_TOKEN.search(text):
        raise InputError(
            f"{name} holds a hub token, which would be stored in the session. "
            "Remove it, and use `hf auth login` or the HF_TOKEN variable."
        )
