"""Proposes the roles of columns from what they hold, where their names do not say."""

import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from engine.data.column_names import cell, plain
from engine.data.formats.text_formats import Row
from engine.data.images import looks_like_image
from engine.data.rows.cells import parsed
from engine.data.rows.code_tests import TEST_COLUMNS, has_tests
from engine.data.rows.columns import Roles, ends_with_reply, read_label
from engine.data.rows.questions import is_part_of_a_question
from engine.data.rows.turns import is_chat_turn, with_rounds_split

_ID_NAME = re.compile(r"(.*_)?(id|uuid|idx|index)|no\.?|row|#|unnamed.*|.*(编号|序号)|")
# Digests, codes such as T-1042, dates, addresses and links.
_ID_VALUE = re.compile(r"[\da-f-]{16,}|[A-Za-z]{1,12}[_/#-]?\d+|\d{4}[-/]\d\d?[-/]\d\d?([T ][\d:.+Z-]+)?|\S+(@|://)\S+")
# Too loose for the data's reader to go by, but enough to choose among columns that would all do.
_HINTS = {
    "prompt": re.compile(r"q|src|.*(question|prompt|request|input)s?|.*(问题|提问|输入|提示|题目|指令).*|问"),
    "answer": re.compile(
        r"code|tgt|(.*_)?(answer|reply|result|output|gold|label|category|class|solution|translation|summary)s?"
        r"|(expected|correct).*|.*(答案|回答|回复|输出|标签|类别|分类|结果).*|答"
    ),
    "chosen": re.compile(r"(chosen|good|better|preferred|accepted|winner)(_.*)?|(较?好|更好|优选).*"),
    "rejected": re.compile(r"(rejected|bad|worse|dispreferred|loser)(_.*)?|(较?差|更差|坏|劣选).*"),
}
# These say where a row came from, or how hard it is.
_ABOUT_THE_ROW = re.compile(
    r"(.*_)?(author|user|customer|agent|source|split|origin|difficulty|level|lang(uage)?|at|created|updated|time(stamp)?)"
    r"|(meta|extra).*|.*(作者|用户|来源|难度|时间)"
)
# These may give the answer away.
_ABOUT_THE_ANSWER = re.compile("expla|rational|reason|note|comment|解释|解析|理由|备注")
_WORD = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]{1,2}|\w+")
_LEAST_WORDS_OF_PROSE, _LEAST_WORDS_OF_A_DOCUMENT = 3, 25


def count_words(text: str) -> int:
    """Chinese has no spaces, and about two characters to a word."""
    return len(_WORD.findall(text))


def mostly(flags: list[bool]) -> bool:
    return bool(flags) and fmean(flags) >= 0.9


@dataclass(frozen=True)
class Column:
    """`values` are those of a sample of the rows, less the blank ones."""

    name: str
    values: list[Any]

    @classmethod
    def of(cls, name: str, sample: list[Row]) -> "Column":
        return cls(name, [value for row in sample if (value := cell(row, name)) not in (None, "") and value == value])

    @property
    def is_constant(self) -> bool:
        return len(self.values) > 1 and all(value == self.values[0] for value in self.values)

    @property
    def is_id(self) -> bool:
        texts = [str(value) for value in self.values]
        counts_up = all(text.isdecimal() and len(text) < 19 for text in texts) and len(texts) > 2
        counts_up = counts_up and all(int(one) < int(other) for one, other in pairwise(texts))
        is_coded = mostly([bool(_ID_VALUE.fullmatch(text[:200])) for text in texts]) and 2 * len(set(texts)) > len(
            texts
        )
        return bool(_ID_NAME.fullmatch(plain(self.name))) or counts_up or is_coded

    @property
    def is_structured(self) -> bool:
        return mostly([isinstance(parsed(value), dict | list) for value in self.values])

    @property
    def is_chat(self) -> bool:
        lists = [with_rounds_split(value) if isinstance(value, list) else [] for value in self.values]
        return mostly([any(map(is_chat_turn, turns[:1])) for turns in lists])

    @property
    def has_replies(self) -> bool:
        return self.is_chat and ends_with_reply(self.name, [{self.name: value} for value in self.values])

    @property
    def has_images(self) -> bool:
        return mostly([looks_like_image(value) and count_words(str(value)[:40]) < 12 for value in self.values])

    @property
    def words(self) -> float:
        return fmean(count_words(value[:2000]) if isinstance(value, str) else 0 for value in self.values or [""])

    @property
    def is_prose(self) -> bool:
        return self.words >= _LEAST_WORDS_OF_PROSE and not (self.is_structured or self.is_id or self.is_constant)

    @property
    def asks(self) -> bool:
        return 2 * sum(str(value).rstrip().endswith(("?", "？")) for value in self.values) > len(self.values)

    @property
    def is_about_the_row(self) -> bool:
        return (
            self.is_id or self.is_constant or (bool(_ABOUT_THE_ROW.fullmatch(plain(self.name))) and not self.is_prose)
        )

    def is_named_like(self, role: str) -> bool:
        return bool(_HINTS[role].fullmatch(plain(self.name)))


def propose_roles(names: list[str], sample: list[Row], known: Roles, given: dict[str, str]) -> dict[str, str]:
    """The roles to name in `[data.columns]`, beyond those `known` by name or `given`. An empty one is given as none."""
    is_code = has_tests(sample[0])
    names = [name for name in names if not (is_code and name in TEST_COLUMNS)]
    columns = [column for name in names if 2 * len((column := Column.of(name, sample)).values) > len(sample)]
    proposed: dict[str, str] = {}

    def lacks(role: str) -> bool:
        return not (known.get(role) or role in given or role in proposed)

    def free() -> list[Column]:
        taken = {*known.values(), *proposed.values()}
        return [each for each in columns if each.name not in taken and not _joins_the_prompt(each, known, names)]

    def take(role: str, *ranked: list[Column]) -> None:
        if lacks(role) and (best := next((each[0] for each in ranked if each), None)):
            proposed[role] = best.name

    better, worse = ([each for each in free() if each.is_named_like(role)] for role in ("chosen", "rejected"))
    if better and worse and lacks("answer"):
        take("chosen", better)
        take("rejected", worse)
    if lacks("prompt"):
        take("image", [each for each in free() if each.has_images])
    has_image, is_paired = not lacks("image"), not lacks("rejected")
    if has_image:
        take("prompt", [each for each in free() if each.is_named_like("prompt") or each.asks])
    else:
        take("prompt", *_prompts(free(), is_paired))
    prompt = Column.of(known.get("prompt") or proposed.get("prompt", ""), sample)
    if not (is_paired or prompt.has_replies):
        take("answer", *_answers(free(), is_code, has_named_prompt=bool(known.get("prompt"))))
    if "answer" in proposed and cell(sample[0], f"{proposed['answer']}.answer_start") is not None:
        proposed["answer"] += ".text"  # SQuAD's layout.
    if ("prompt" in proposed or prompt.is_constant) and not (prompt.is_chat or is_code or has_image):
        rest = [each for each in free() if not (each.is_about_the_row or _ABOUT_THE_ANSWER.search(each.name.lower()))]
        take("context", [each for each in rest if each.is_prose or each.words == prompt.words == 1])
    return proposed


def is_plain_text(column: Column) -> bool:
    """As opposed to prompts, where it is the only column that matters."""
    is_long = column.words >= _LEAST_WORDS_OF_A_DOCUMENT
    return not (column.asks or column.is_chat or column.is_named_like("prompt")) and (is_long or column.name == "text")


def holds_verdicts(column: Column) -> bool:
    return mostly([read_label(value) is not None for value in column.values])


def _joins_the_prompt(column: Column, known: Roles, names: list[str]) -> bool:
    """A lone `A` beside a `Q` is no choice."""
    if len(column.name) == 1:
        return is_part_of_a_question(column.name) and {"A", "B"} <= set(names)
    return is_part_of_a_question(column.name) and (bool(known["prompt"]) or not column.is_prose)


def _prompts(columns: list[Column], is_paired: bool) -> list[list[Column]]:
    """The likeliest first."""
    varied = [each for each in columns if not each.is_constant and not each.is_named_like("answer")] or columns
    prose = [each for each in varied if each.is_prose]
    # With the answer still to be found, it is the last of the texts if nothing else follows them.
    ends_in_prose = len(prose) > 1 and prose[-1] is [each for each in columns if not each.is_id][-1]
    return [
        [each for each in varied if each.is_chat],
        [each for each in varied if each.is_named_like("prompt")],
        [each for each in prose if each.asks],
        sorted(prose[:-1] if ends_in_prose else prose, key=lambda each: -each.words),
        [] if is_paired else [each for each in varied if not each.is_id],
        [] if is_paired else varied,
    ]


def _answers(columns: list[Column], is_code: bool, has_named_prompt: bool) -> list[list[Column]]:
    """The likeliest first. A prompt that is named as one needs no answer, so none is sought among the ids."""
    hinted = [each for each in reversed(columns) if each.is_named_like("answer") or each.name == "A"]
    if is_code:
        return [[each for each in hinted if not each.is_structured]]
    varied = [each for each in reversed(columns) if not (each.is_about_the_row or each.has_images)]
    last_resort = (
        [] if has_named_prompt else [each for each in columns[-1:] if not _ID_NAME.fullmatch(plain(each.name))]
    )
    return [hinted, [each for each in varied if each.is_structured], varied, last_resort]
