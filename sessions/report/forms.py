"""Tells whether a reply gives the right answer in some other form.

What a reply gives is read without looking for the answer in it, so one that only mentions the answer does not count.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import regex

from engine.data.rows.cells import parsed
from engine.rewards.choice import choice_reward
from engine.rewards.final_answer import final_answer
from engine.rewards.json_match import find_json
from engine.rewards.replies import after_thinking, fenced_blocks

# Each holds the result in its first group.
_WRAPPERS = [
    regex.compile(pattern, regex.DOTALL)
    for pattern in (
        r"<(?:answer|result|output|solution)>(.*?)(?:</\w+>|\Z)",
        r"\\begin\{(?:document|(?:equation|align|aligned|gather|displaymath|math|eqnarray)\*?)\}(.*?)(?:\\end\{(?:doc|eq|al|ga|di|ma)|\Z)",
        r"\\(?:boxed|fbox)\s*\{((?:[^{}]++|\{(?1)\})*+)\}",
        r"(?|\$\$(.+?)\$\$|\\\[(.+?)\\\]|\A\s*\\\((.+?)\\\)\W*\Z)",
        r"(?i)(?:\b(?:answer|result|output)(?:[ *]*:| is:?)|^####|\n####|答案[是为：:]+)[\s*]*([^\n]+)",
        r"\A[^\n]{1,200}:\s*\n(.+)",
        r"""\A\s*(?|\*\*(.+)\*\*|["“](.+)["”]|'(.+)'|`(.+)`|\$(.+)\$)[.。]?\s*\Z""",
    )
]
_LAYOUT = regex.compile(r"\\(?:left|right|displaystyle|q?quad)(?![a-z])|\\[,;! ]|[\s&]|[.,。]\s*\Z")
_ONE_IN_BRACES = regex.compile(r"(?<=[_^])\{(\w|\\[a-zA-Z]+)\}")
_FORMULA = regex.compile(r"[\\^_={}+<>]")
_NUMBER = regex.compile(r"[-−$€£]*[\d.,/]*\d%?")
_MARKED_RESULT = regex.compile(r"####|\\boxed")
# A reply that ends on one of several numbers has not chosen it.
_LISTED_LAST = regex.compile(r"(?r)\d\.?(?:,? (?:or|and|maybe)|[,;]|)\s+[-$]?\d[\d.,]*\D*\Z")
# In a longer reply, a label may turn up by chance.
_MOST_WORDS_AROUND_A_LABEL = 30
_LONGEST_REPLY = 20_000


def unwrapped(reply: str) -> str:
    """Without the reasoning, fences, tags and lead-in around its result. Of several results, it is the last."""
    text = after_thinking(reply[-_LONGEST_REPLY:])
    if blocks := fenced_blocks(text):
        language, text = blocks[-1]
        if language not in ("", "text", "latex", "tex"):  # Code may hold anything that looks like a wrapper.
            return text.strip()
    for wrapper in _WRAPPERS:
        text = next((found[1] for found in reversed(list(wrapper.finditer(text)))), text)
    return text.strip()


def gives_answer(reply: str, answer: Any, question: str, labels: Sequence[str] = ()) -> bool:
    """`labels` has all the answers, if the task chooses among a few. A list of texts holds alternative answers."""
    if isinstance(answer, list) and not any(isinstance(each, dict | list) for each in answer):
        return any(gives_answer(reply, each, question, labels) for each in answer)
    if answer is None or not (expected := unwrapped(str(answer))):
        return False
    # To repeat the question is not to answer it.
    reply = after_thinking(reply[-_LONGEST_REPLY:]).replace(question.strip(), "")
    structure = answer if isinstance(answer, dict | list) else parsed(expected)
    if isinstance(structure, dict | list):
        return _gives_fields(reply, structure)
    if _bare(unwrapped(reply)) == _bare(expected):
        return True
    if _NUMBER.fullmatch(expected) or _MARKED_RESULT.search(str(answer)):
        result = final_answer(expected, is_reference=True)
        is_listed = not _MARKED_RESULT.search(reply) and _LISTED_LAST.search(reply)
        return not is_listed and result is not None and final_answer(reply, isinstance(result, str)) == result
    return not _FORMULA.search(expected) and _gives_words(reply, expected.rstrip("."), question, labels)


def _bare(text: str) -> str:
    """Case counts only in a formula."""
    text = _ONE_IN_BRACES.sub(r"\1", _LAYOUT.sub("", text))
    return text if _FORMULA.search(text) else text.casefold()


def _gives_words(reply: str, answer: str, question: str, labels: Sequence[str]) -> bool:
    if regex.match(rf"(?i)\W*{regex.escape(answer)}\W* (?:is|was|are|were) (?!not\b)", reply):
        return len(answer) > 1 and answer.casefold() not in question.casefold()
    is_short = len(reply.split()) <= _MOST_WORDS_AROUND_A_LABEL
    return choice_reward(reply, answer, labels if is_short else (), question) == 1


def _gives_fields(reply: str, answer: Any) -> bool:
    """As JSON, or as `key: value` in any quotes or none. Each key must have its own values and no others."""
    wanted = list(_fields(answer))
    if (given := find_json(reply, type(answer))) is not None:
        return sorted(_fields(given)) == sorted(wanted)
    for key in {key for key, _ in wanted}:
        values = regex.findall(rf"""(?i)\b{regex.escape(key)}["'*\s]*[:=][\s*]*("[^"\n]*"|[^,;\n}}]*)""", reply)
        if [_bare(each.strip("\"'* \r")) for each in values] != [value for name, value in wanted if name == key]:
            return False
    return bool(wanted)


def _fields(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _fields(each, str(name).casefold())
    elif isinstance(value, list):
        for place, each in enumerate(value):
            yield from _fields(each, f"{key}[{place}]")
    else:
        yield key, _bare(str(value))
