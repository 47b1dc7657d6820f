"""Commands that are printed for the user to paste into a shell."""

import shlex


def command(*words: object) -> str:
    """On one line, and with each word quoted so that bash and zsh pass it on unchanged."""
    return " ".join(_quoted(str(word)) for word in words)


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
