"""Cuts a reply's result out of the reasoning and the Markdown around it."""

import regex

# A reply that was cut off leaves its last fence open.
_FENCED = regex.compile(r"(?ms)(`{3,}+)(?:[ \t]*+([\w+#.-]*+)[^\n`]*+\n)?(.*?)(?:^[ \t]*\1|\1[ \t\r]*$|\Z)")


def after_thinking(reply: str) -> str:
    """A reply that never stops thinking has no result."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """The language of each, which may be empty, and its text."""
    return [((block[2] or "").lower(), block[3]) for block in _FENCED.finditer(text)]
