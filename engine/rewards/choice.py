"""Reads which label, or which option of a multiple-choice question, a reply gives."""

from collections.abc import Sequence
from functools import lru_cache

import regex

from engine.rewards.replies import after_thinking

# Each choice with the ways to name it.
Choices = tuple[tuple[str, ...], ...]

_OPTION = regex.compile(r"(?<!\S)\(?([A-Za-z]|\d\d?)[.):][ \t]+(.+?)(?=,?[ \t]+\(?[A-Z][.)][ \t]|[ \t\r]*$)", regex.M)
_LETTERED = regex.compile(r"\(?([A-Za-z])(?:[.)]?|[.)] (.+))")
_MARKUP = regex.compile(r"[*`$\"“”{}]|\\text\w*|\\[()\[\]]|</answer>")
# A letter that begins a later line belongs to the option's text after it.
_CLAUSE_END = regex.compile(r"\n|(?<!\n\W*\w)[.!?;](?=\s|$)|[。！？；]")
_MARK = regex.compile(
    r"(?i)\\boxed|<answer>|####|答案[是为]?|\bI(?: would|'d)? (?:choose|pick|say)\b"
    r"|\b(?:answer|choice|option|label|category|class|classification|sentiment|intent|verdict)"
    r"(?:\s*[:：=]|(?: (?:to|of|for) [^,:]{1,40}?)? (?:is|would be)\b:?)"
)
_REASON = regex.compile(r"(?i)\b(?:because|since|which|as (?:it|the|this|they))\b.*|\s[-–—]\s.*")
_NEGATED = regex.compile(r"(?i)(?:\b(?:not|never|neither|nor|than)|n't)(?: (?:an?|the|be|very|option))*[ (]*$|\bnon-$")
_REJECTED = regex.compile(r"(?i)[^,]{0,40}?\b(?:is|are)(?: (?:not|wrong|incorrect)\b|n't)")
_FILLER = regex.compile(r"(?i)\b(?:or|and|maybe|perhaps|also|option|it|is|\d)\b|[\W_]")
# `A` and `I` are words too.
_AS_A_WORD = r"(?!(?<=[AI])(?:['’]| (?!(?:or|and|is|are|because|since|as|seems)\b)[a-z]))"
_LEAD_IN = regex.compile(r"(?i)(?:^|[:：=]|\b(?:is|as|be|seems|sounds|to|under)(?: an?| the)?)[\s(\['‘]*$")
_MOST_WORDS_OF_A_LABEL = 3


def choice_reward(response: str, ground_truth: str, labels: Sequence[str] | None = None, question: str = "") -> float:
    """1 if the reply gives the answer and no other choice. The options that `question` lists go by letter or text."""
    answer, options, clauses = ground_truth.strip(), _options(question), _clauses(response)
    lettered = _LETTERED.fullmatch(answer)
    if lettered and (not lettered[2] or _place(lettered[2], options) is not None):
        answer = lettered[1]
    choices = options if _place(answer, options) is not None else ()
    if not (choices or labels):
        if not (len(answer) == 1 and answer.isascii() and answer.isalpha()):
            return float(_gives_only(answer, clauses))
        labels = list("ABCDEFGHIJ")
    for label in [*(labels or ()), answer]:
        choices += ((label,),) if _place(label, choices) is None else ()
    return float(_given(clauses, choices) == {_place(answer, choices)})


def _options(question: str) -> Choices:
    """The last run of options, since worked examples may come before the question."""
    options: list[tuple[str, ...]] = []
    for label, text in _OPTION.findall(question):
        if label in "Aa0" or (label == "1" and (not options or options[-1][0] != "0")):
            options = []
        options.append((label, text.rstrip(".")))
    return tuple(options) if len(options) > 1 else ()


def _place(answer: str, choices: Choices) -> int | None:
    """A letter or a number is first taken for an option's label, and then for its text."""
    for which in (0, -1):
        for place, names in enumerate(choices):
            if names[which].rstrip(".").casefold() == answer.rstrip(".").casefold():
                return place
    return None


def _clauses(reply: str) -> list[str]:
    text = _MARKUP.sub(" ", after_thinking(reply)).strip()
    text = regex.sub(r"(?<=[:：]|\bis|<answer>)\s+", " ", regex.sub(r"[ \t]+", " ", text))
    return [clause.strip() for clause in _CLAUSE_END.split(text) if clause.strip()]


@lru_cache(maxsize=256)
def _pattern(choices: Choices) -> regex.Pattern[str]:
    """A match's group is named after the choice's place. `very good` is found before `good`."""
    names = [(name, place) for place, each in enumerate(choices) for name in each if name]
    parts = []
    for name, place in sorted(names, key=lambda pair: -len(pair[0])):
        if regex.fullmatch("[A-Za-z]", name):
            spelled = rf"{name.upper()}{_AS_A_WORD}|{name.lower()}(?=[.):,]|\s*$| or\b)"
        else:
            spelled = "(?i:" + r"[\s_-]+".join(map(regex.escape, regex.split(r"(?<=\w)[\s_-]+(?=\w)", name))) + ")"
        parts.append(f"(?P<choice{place}>{spelled})")
    return regex.compile(rf"(?<![\p{{Latin}}\d_]|\w['’.])(?:{'|'.join(parts)})(?![\p{{Latin}}\d_+#]|\.\w)")


def _named(text: str, choices: Choices) -> set[int]:
    """The choices that the text names, and does not rule out."""
    return {
        int(str(found.lastgroup).removeprefix("choice"))
        for found in _pattern(choices).finditer(text)
        if not _NEGATED.search(text[max(0, found.start() - 40) : found.start()])
        and not _REJECTED.match(text, pos=found.end())
    }


def _given(clauses: list[str], choices: Choices) -> set[int]:
    """Those that a reply states as its answer or, if it states none, all that it names."""
    marked: set[int] = set()
    listed: set[int] = set()
    for clause in clauses:
        mark = _MARK.search(clause)
        if mark and (named := _named(_REASON.sub("", clause[mark.end() :]), choices)):
            listed = listed if marked else set()  # What came before was reasoning.
            marked |= named
        elif _OPTION.match(clause) or not _FILLER.sub("", _pattern(choices).sub("", _REASON.sub("", clause))):
            listed |= _named(_REASON.sub("", clause), choices)
    return marked | listed or set().union(*(_named(clause, choices) for clause in clauses))


def _gives_only(answer: str, clauses: list[str]) -> bool:
    """With the other labels unknown, the answer must end a statement, and nothing else may look like a label."""
    pattern = _pattern(((answer,),))
    statements = [_REASON.sub("", _MARK.sub(":", clause)).strip(" ,)]'’") for clause in clauses]
    for statement in statements:
        found = pattern.search(statement)
        if found and found.end() == len(statement) and _LEAD_IN.search(lead := statement[: found.start()]):
            others = [each for each in statements if not pattern.fullmatch(each.removeprefix(lead))]
            return not any(len(each.split()) <= _MOST_WORDS_OF_A_LABEL or (lead and lead in each) for each in others)
    return False
