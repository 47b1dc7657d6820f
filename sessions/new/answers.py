"""What kind of answers the rows have, and so which reward scores them and what the model is told to write."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from rapidfuzz.distance import Levenshtein

from engine.core.errors import InputError, Message
from engine.data.examples import Examples
from engine.data.rows.cells import as_list, parsed
from engine.data.rows.code_tests import has_tests
from engine.data.rows.shapes import Example, are_alternatives
from engine.rewards.final_answer import final_answer
from engine.rewards.json_match import find_json
from engine.settings.judge import JUDGE
from engine.settings.library import TASK_REWARD
from sessions.formatting.wording import question
from sessions.new.columns import count_words, mostly

OWN = "own"
REWARDS = {
    "json_match": Message("The share of the answer's JSON fields that it gets right."),
    "final_number": Message("1 if it ends on the answer's number."),
    "choice": Message("1 if it gives the right label or letter, and no other."),
    "unit_tests": Message("1 if its Python passes the row's tests."),
    "math_verify": Message("1 if it is mathematically equal to the answer."),
    "exact_match": Message("1 if it equals the answer."),
    "cer": Message("The share of the answer's characters that it gets right."),
    "ocr_combined": Message("Mostly cer, with a bonus for an exact match."),
    "latex": Message("As cer, for formulas."),
    JUDGE: Message("A second model says whether it meets a rubric."),
    TASK_REWARD: Message("1 if the task's own check accepts its answer."),
    OWN: Message("Write my own: a Python template to fill in."),
}
_READ_THE_ROW = REWARDS.keys() - {JUDGE, OWN}
_NUMBER = re.compile(r"[-−+]?[$€£¥]?(\d[\d,]*(\.\d*)?|\.\d+)([eE][-+]?\d+|/\d+)?%?")
_MARKED_RESULT = re.compile(r"####\s*[-$]?\d|(?i:answer is|answer:|答案[是为:：])\W*\d[\d,.]*\W*$")
_FORMULA = re.compile(r"\\[A-Za-z]{2}|[\^_] ?\{|\^\d")
_LETTER = re.compile(r"\(?[A-Ja-j][.)]?")
_TRANSCRIPT = re.compile("transcri|ocr|转录|转写")
_MOST_LABELS, _MOST_NUMBERS_AS_LABELS, _MOST_WORDS_OF_A_NAME = 100, 5, 5
_MOST_NAMED = 20


@dataclass(frozen=True)
class Answers:
    """`rows` are a sample of the `examples`, by their index."""

    examples: Examples
    rows: dict[int, Example]

    @cached_property
    def texts(self) -> list[str]:
        """Of several answers that would all do, the first."""
        given = [row.answer for row in self.rows.values() if row.answer not in (None, "", [])]
        column = self.examples.roles.get("answer")
        answers = [answer[0] if are_alternatives(column, answer) else answer for answer in given]
        return [each.strip() if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in answers]

    @cached_property
    def labels(self) -> list[str]:
        """Empty unless a few short answers come again and again."""
        counts, spellings = (
            Counter(text.casefold() for text in self.texts),
            {each.casefold(): each for each in self.texts},
        )
        are_numbers = all(_NUMBER.fullmatch(text) for text in counts)
        is_few = 1 < len(counts) <= min(len(self.texts) / 2, _MOST_NUMBERS_AS_LABELS if are_numbers else _MOST_LABELS)
        # The share that were seen once is the chance that another row's answer is none of them.
        is_closed = 10 * list(counts.values()).count(1) <= len(self.texts)
        is_short = all(count_words(text) <= _MOST_WORDS_OF_A_NAME for text in counts)
        return sorted(spellings.values()) if is_few and is_closed and is_short and not self.are_options else []

    @property
    def are_options(self) -> bool:
        are_letters = mostly([bool(_LETTER.fullmatch(text)) for text in self.texts])
        return are_letters or (bool(self.texts) and "choices" in self.examples.roles)

    @cached_property
    def reward(self) -> str:
        texts, has_images = self.texts, self.examples.has_images
        if self._can_score(TASK_REWARD):
            return TASK_REWARD
        if self._can_score("unit_tests"):
            return "unit_tests"
        if mostly([_is_json(text) for text in texts]):
            return "json_match"
        if self.are_options or self.labels:
            return "choice"
        is_transcribed = has_images and len({question(row.prompt) for row in self.rows.values()}) == 1
        has_formulas = 4 * sum(bool(_FORMULA.search(text)) for text in texts) > len(texts)
        if texts and is_transcribed:
            return "latex" if has_formulas else "cer"
        if mostly([bool(_NUMBER.fullmatch(text) or _MARKED_RESULT.search(text)) for text in texts]):
            return "final_number"
        if mostly([_is_mathematics(text) for text in texts]):
            return "math_verify"
        if texts and (_TRANSCRIPT.search(self.examples.roles.get("answer", "").lower()) or self._are_corrections):
            return "cer"
        return "exact_match" if mostly([count_words(text) <= _MOST_WORDS_OF_A_NAME for text in texts]) else JUDGE

    @property
    def rewards(self) -> list[str]:
        """Those that can score the rows, the likeliest first."""
        return list(dict.fromkeys([self.reward, *filter(self._can_score, REWARDS)]))

    @property
    def instruction(self) -> str:
        """For prompts that do not say what to write."""
        if self.reward == "unit_tests":
            return "Write Python code for this task, in one code block."
        if self.reward == "json_match":
            fields = list(dict.fromkeys(key for text in self.texts for key in find_json(text, dict) or ()))
            is_record = 0 < len(fields) <= _MOST_NAMED and not self.texts[0].startswith("[")
            return f"Answer with JSON that has the fields {', '.join(fields)}." if is_record else "Answer with JSON."
        if self.reward == "latex":
            return "Write the formula in this image as LaTeX."
        if self.are_options:
            return "Answer with the right choice alone."
        if self.reward == "choice" and len(self.labels) <= _MOST_NAMED:
            return f"Answer with one of: {', '.join(self.labels)}."
        return "Give only the answer." if self.reward in ("exact_match", "choice") else ""

    def check_rows(self, indices: Iterable[int], reward: str) -> None:
        """A row that the reward cannot score would stop the run when it is drawn."""
        for index in indices if reward in _READ_THE_ROW else ():
            with self.examples.naming_row(index):
                lack = _lack_of(self.examples[index], reward)
            if lack:
                raise InputError(
                    f"{self.examples.describe_row(index)}: {lack}, which the reward {reward} needs. "
                    "Mend or remove the row, or choose another reward."
                )

    def _can_score(self, reward: str) -> bool:
        if reward == TASK_REWARD:
            return self.examples.has_levels
        return mostly([not _lack_of(row, reward) for row in self.rows.values()])

    @property
    def _are_corrections(self) -> bool:
        pairs = [(question(row.prompt)[:1000], str(row.answer)[:1000]) for row in self.rows.values()]
        return mostly([Levenshtein.normalized_similarity(*pair) > 0.7 for pair in pairs])


def _lack_of(row: Example, reward: str) -> str:
    answer = row.answer
    if reward == "unit_tests":
        return "" if has_tests(row.columns) else "it has no tests"
    if reward not in _READ_THE_ROW:
        return ""
    if answer in (None, "", []):
        return "it has no answer"
    if reward == "json_match":
        return (
            "" if not isinstance(answer, str) or _is_json(answer) or find_json(answer) else "its answer holds no JSON"
        )
    if isinstance(answer, dict):
        return "its answer is not text"
    has_numbers = reward != "final_number" or all(final_answer(str(each), True) is not None for each in as_list(answer))
    return "" if has_numbers else "its answer holds no number"


def _is_json(text: str) -> bool:
    return isinstance(parsed(text.strip().removeprefix("```json").strip("`")), dict | list)


def _is_mathematics(text: str) -> bool:
    has_words = re.search(r"(?<![\\A-Za-z])[A-Za-z]{4}|[^\x00-\x7fπ√−]", text)
    is_formula = _FORMULA.search(text) or _NUMBER.fullmatch(text) or re.search(r"\d.*[+*/=(),]|[+*/=(].*\d", text[:200])
    return "\\boxed" in text or bool(is_formula and not has_words)
