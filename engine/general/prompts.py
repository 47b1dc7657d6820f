"""The bundled prompts, and how a reply to one of the check's is judged."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from engine.core.errors import Message

CHECK_FILE, _REPLAY_FILE = Path(__file__).with_name("check.toml"), Path(__file__).with_name("replay.txt")
UNREADABLE = Message("The model's tokenizer or context cannot hold the general prompts.")

# "One" and 一 are left out, since they are as often no number.
_SPELLINGS = ("two three four five six seven eight nine ten eleven twelve", "二 三 四 五 六 七 八 九 十")
_DIGITS = {word: str(number) for words in _SPELLINGS for number, word in enumerate(words.split(), 2)}
_NUMBER = (
    rf"\d+(?:[.,]\d+)*|[二三四五六七八九十百]+|{'|'.join(_DIGITS)}"
    r"|(?:thir|four|fif|six|seven|eigh|nine)teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
_HAN = r"[\u4e00-\u9fff]"
_WORD = re.compile(f"[A-Za-z]+|{_HAN}")
# A rival that follows the answer within this many words is another guess.
_WORDS_BETWEEN_GUESSES = 3
_OR = r"\W*(?:\bor\b|或者?|还是|/)\W*"
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d)|[;\n，、；]")
_FEWEST_LISTED, _LONGEST_LISTED = 3, 2
# What may stand around a reply that has to fit a pattern.
_LEAD_IN = re.compile(r"\A(?:Here|Sure|Certainly|The|Answer|Output|Result|答案|结果)[^\n:：]*[:：]")
_FENCE, _WRAPPING = re.compile(r"```\w*"), " \n\"'`“”.!。！"
# A stretch of text, four times or more in a row, or a long one three times.
_LOOP = re.compile(r"(.{2,}?)\1{3,}|(.{12,}?)\2{2,}", re.DOTALL)
_SHORTEST_LOOP = 16


@dataclass(frozen=True)
class Item:
    """With a `pattern`, the whole reply must fit it, and `answers` has one that does."""

    kind: str
    prompt: str
    answers: tuple[str, ...]
    rivals: str = ""
    pattern: str = ""

    def accepts(self, reply: str) -> bool:
        if is_repeating(reply):
            return False
        reply = _FENCE.sub("", reply).replace("**", "")
        if not self.pattern:
            return self._is_named_alone(reply)
        forms = (reply, _LEAD_IN.sub("", reply))
        return any(re.fullmatch(self.pattern, form.strip(_WRAPPING)) for form in forms)

    def _is_named_alone(self, reply: str) -> bool:
        answer = "|".join(f"(?-i:{re.escape(each)})" if each.isupper() else re.escape(each) for each in self.answers)
        if not (found := _find(answer, reply)):
            return False
        before, after = reply[: found[0].start()], reply[found[0].end() :]
        is_negated = before.endswith(("-", "−")) and found[0][0].isdigit()
        if is_negated or re.search(f"{_OR}$", before) or _is_listed(before, after):
            return False
        if (other := re.match(_OR, after)) and not re.match(answer, after[other.end() :], re.IGNORECASE):
            return False
        # A reply may say the question again, and the answer in another spelling.
        known = {_plain(each[0]) for each in _find(self.rivals, self.prompt)} | set(map(_plain, self.answers))
        earlier, later = (
            [each for each in _find(self.rivals, text) if _plain(each[0]) not in known] for text in (before, after)
        )
        return not earlier and not (later and len(_WORD.findall(after[: later[0].start()])) <= _WORDS_BETWEEN_GUESSES)


def _plain(word: str) -> str:
    return _DIGITS.get(word.lower(), word.lower())


def _find(words: str, text: str) -> list[re.Match[str]]:
    """Not as a part of a longer word or number. Chinese has no spaces to tell that by."""
    start, end = r"(?<![A-Za-z\d])(?<!\d[.,])", r"(?![A-Za-z\d]|[.,]\d)"
    whole = rf"(?:{start}|(?={_HAN}))(?:{words})(?:{end}|(?<={_HAN}))"
    return list(re.finditer(whole, text, re.IGNORECASE)) if words else []


def _is_listed(before: str, after: str) -> bool:
    """Whether what stands between the two is one of several short entries in a row."""

    def is_short(entry: str) -> bool:
        return len(entry.split()) <= _LONGEST_LISTED and len(re.findall(_HAN, entry)) <= 2 * _LONGEST_LISTED

    entries = 1
    # Each side begins with the rest of the answer's own entry.
    for side in (reversed(_SEPARATOR.split(before)), _SEPARATOR.split(after)):
        entries += sum(bool(entry.strip()) for entry in list(takewhile(is_short, side))[1:])
    return entries >= _FEWEST_LISTED


def is_repeating(reply: str) -> bool:
    """Spaces and rules, as code and tables have them, are no loop."""
    loops = (each[0] for each in _LOOP.finditer(" ".join(reply.split()) + " "))
    return any(len(loop) >= _SHORTEST_LOOP and loop.strip("-=| ") for loop in loops)


@cache
def check_items() -> list[Item]:
    kinds = tomllib.loads(CHECK_FILE.read_text("utf-8"))
    rivals = {word: "|".join(row.split()) for row in kinds.pop("rivals") for word in row.split()}
    items = []
    for kind, entries in kinds.items():
        for prompt, entry in entries.items():
            if isinstance(entry, list):
                items.append(Item(kind, prompt, (entry[0],), pattern=entry[1]))
            else:
                answers = tuple(entry.split("|"))
                items.append(
                    Item(kind, prompt, answers, _NUMBER if answers[0].isdigit() else rivals.get(answers[0], ""))
                )
    return items


@cache
def replay_prompts() -> list[str]:
    return [line for line in _REPLAY_FILE.read_text("utf-8").splitlines() if not line.startswith("#")]
