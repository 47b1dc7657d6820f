"""Commands that are printed for the user to paste into a shell."""

import json
import shlex


def command(*words: object) -> str:
    """On one line, and with each word quoted so that bash and zsh pass it on unchanged."""
    return " ".join(_quoted(str(word)) for word in words)


def assignment(key: str, value: object) -> str:
    """The word after `--set` that gives a setting that value."""
    return f"{key}={value if isinstance(value, str) else _as_toml(value)}"


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(name)} = {_as_toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _quoted(word: str) -> str:
    if word.isprintable():
        # zsh takes `=name` for the path of a program.
        return f"''{shlex.quote(word)}" if word.startswith("=") else shlex.quote(word)
    # A line feed or a tab would not survive being printed and pasted.
    return "$'" + "".join(map(_escaped, word)) + "'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "\\'!":
        return character
    if character == "\n":
        return r"\n"
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
