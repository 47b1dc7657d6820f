"""Finds the code in a reply."""

import builtins
import re
from textwrap import dedent, indent

from engine.rewards.replies import after_thinking, fenced_blocks
from engine.rewards.unit_tests.suite import Suite
from engine.workers.child import Message

_PYTHON = ("python", "python3", "py")
_SENTENCE = re.compile(r"[A-Z][a-z']*[,!]? [A-Za-z`]|[A-Z][a-z]+[:!]\s*$")
_DEFINES = re.compile(r"^(?:async def|def|class|import|from) ", re.MULTILINE)


def program_of(reply: str, suite: Suite, prompt: str) -> Message:
    """For the solution's interpreter: its `code`, any `earlier` blocks, and the `names` that the tests use.

    Of those, the prompt never mentions the `unnamed`, as MBPP's do not.
    """
    blocks = _blocks(after_thinking(reply))
    if not suite.names:
        return {"code": dedent(max(reversed(blocks), key=_reads_and_writes)), "earlier": [], "names": []}
    names = "|".join(suite.names)
    wanted = re.compile(rf"^[ \t]*(?:def|class) (?:{names})\b|^(?:{names}) *=", re.MULTILINE)
    named = [place for place, block in enumerate(blocks) if wanted.search(block)]
    defining = [place for place, block in enumerate(blocks) if re.search(r"(?m)^[ \t]*def ", block)]
    place = (named or defining or [0])[-1]
    code = dedent(blocks[place])
    if suite.context and not named:
        code = _continued(suite.context, blocks[place])
    unnamed = [name for name in suite.names if not hasattr(builtins, name) and not re.search(rf"\b{name}\b", prompt)]
    earlier = [suite.context, *(dedent(block) for block in blocks[:place] if _DEFINES.search(dedent(block)))]
    return {"code": code, "earlier": earlier, "names": suite.names, "unnamed": unnamed}


def _blocks(reply: str) -> list[str]:
    """Those in fences or, without any, all but the sentences before and after the code."""
    fenced = [(language, text) for language, text in fenced_blocks(reply) if text.strip()]
    for languages in (_PYTHON, [""]):
        if blocks := [text for language, text in fenced if language in languages]:
            return blocks
    lines = reply.partition("```")[0].split("\n")
    code = [place for place, line in enumerate(lines) if line.strip() and not _SENTENCE.match(line)] or [0]
    return ["\n".join(lines[code[0] : code[-1] + 1])]


def _reads_and_writes(block: str) -> tuple[bool, bool]:
    """As a whole program does, unlike an example of its use."""
    return "input" in block or "stdin" in block, "print" in block or "stdout" in block


def _continued(context: str, body: str) -> str:
    """The reply is the body of the function that the prompt begins."""
    return f"{context.rstrip()}\n{body if body.lstrip('\r\n')[:1].isspace() else indent(body, '    ')}"
