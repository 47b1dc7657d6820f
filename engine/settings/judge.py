"""Checks a judge's settings. No message here repeats a value, since it may be a key typed in the wrong place."""

import re
from typing import Any
from urllib.parse import urlsplit

from engine.host.secrets import KEY_PREFIX

JUDGE = "judge"
VERDICTS_FILE = "verdicts.jsonl"
# An endpoint is worth asking again, and several times at once.
JUDGE_DEFAULTS = {"retries": 4, "concurrency": 8, "show_images": True}

_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]{0,63}")
# No word of a name is this long, or this long with a digit in it.
_RANDOM_WORD = re.compile(r"[A-Z0-9]{20}|(?=[A-Z]*[0-9])[A-Z0-9]{14}")
_SECRET_FIELD = re.compile(r"key$|^token$|_token$|secret|password|authorization|headers", re.IGNORECASE)
_OUR_FIELDS = ("model", "messages", "stream")
_ADVICE = 'Put the key in a variable, and name that: api_key_env = "JUDGE_KEY"'


def checked_variable(name: Any) -> Any:
    if name is not None and not (isinstance(name, str) and _VARIABLE.fullmatch(name) and not _RANDOM_WORD.search(name)):
        raise ValueError(f"give the name of a variable, in capitals, and never the key itself. {_ADVICE}")
    return name


def checked_url(url: Any) -> Any:
    if url is None:
        return None
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not url.isprintable() or " " in url:
        raise ValueError("give an address such as http://localhost:8080/v1")
    if re.search("[@?#]", url) or KEY_PREFIX.search(url):
        raise ValueError(f"a password, a query or a key in it would be stored in the session. {_ADVICE}")
    if url.rstrip("/").endswith("/chat/completions"):
        raise ValueError("leave out /chat/completions, which is added to it")
    return url


def check_judge(rubric: str | None, model: str | None, url: str | None, api_key_env: str | None, args: Any) -> None:
    if not (rubric or "").strip():
        raise ValueError("the built-in 'judge' needs a `rubric`: a question to which yes is the good answer")
    if not (model or "").strip():
        raise ValueError("the built-in 'judge' needs a `model`: a hub id, a folder, or a name that `url` knows")
    if not url and (api_key_env or args):
        raise ValueError(
            f"`{'api_key_env' if api_key_env else 'args'}` is for a judge with a `url`. Set one, or remove it"
        )
    if KEY_PREFIX.search(f"{rubric} {model} {args}") or any(map(_SECRET_FIELD.search, args or ())):
        raise ValueError(f"a key among its settings would be stored in the session. {_ADVICE}")
    if taken := [name for name in _OUR_FIELDS if name in (args or ())]:
        raise ValueError(f"`args` cannot set `{taken[0]}`. Remove it")
