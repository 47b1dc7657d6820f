"""The columns that complete a question, such as its choices or its passage, and the text that they add to it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from engine.core.errors import InputError
from engine.data.column_names import cell, plain
from engine.data.formats.text_formats import Row
from engine.data.images import looks_like_image
from engine.data.rows.cells import as_list, parsed
from engine.data.rows.messages import as_text

_LIST_OF_CHOICES = re.compile(r"(answer_|multiple_)?(choices|options)|candidates|alternatives|endings")
_ONE_CHOICE = re.compile(r"(option|choice|ending|sol)_?([a-j]|\d)|answer_?[a-j]|op[a-e]")
_PASSAGES = ("passage", "passages", "context", "contexts")
# Beside a prompt that is not called a question, these may be what the model is to write.
_PASSAGES_OF_QUESTIONS = ("article", "paragraph", "story", "document", "documents", "table")
# Beside a prompt that is the same in every row, this is what it asks about.
_SUBJECTS = ("question", "problem", "query", "text", "sentence")
_LABEL = r"\(?\w[.):]"


def is_part_of_a_question(name: str) -> bool:
    return _is_choice(name) or plain(name) in (*_PASSAGES, *_PASSAGES_OF_QUESTIONS, "hint", "input")


def may_join_the_prompt(name: str) -> bool:
    return is_part_of_a_question(name) or plain(name) in ("instruction", *_SUBJECTS)


@dataclass(frozen=True)
class QuestionParts:
    passages: tuple[str, ...] = ()
    input: str | None = None
    # One column of lists, or a column for each choice.
    choices: tuple[str, ...] = ()
    # Choices are numbered from this, if the answers are their numbers. Otherwise they are lettered.
    first_number: int | None = None

    def text_of_choices(self, row: Row) -> str:
        if not self.choices:
            return ""
        lines = self.labelled_choices(row)
        if all(re.match(rf"{_LABEL}\s|\(\w\)", text) for _, text in lines):
            return "\n".join(text for _, text in lines)
        return "\n".join(f"{label}. {text}" if label else text for label, text in lines)

    def labelled_choices(self, row: Row) -> list[tuple[str, str]]:
        values = [row.get(name) for name in self.choices]
        choices = parsed(values[0]) if len(values) == 1 else values
        if isinstance(choices, dict) and isinstance(choices.get("text"), list):
            labels, choices = choices.get("label"), choices["text"]
        elif isinstance(choices, dict):
            labels, choices = list(choices), list(choices.values())
        elif not isinstance(choices, list):
            labels, choices = [""], [choices]
        elif all(isinstance(each, dict) for each in choices) and choices:
            labels = [each.get("label", each.get("key")) for each in choices]
            choices = [each.get("text", each.get("value", each)) for each in choices]
        else:
            labels = None
        if not labels or None in labels:
            is_lettered = self.first_number is None and len(choices) <= len(ascii_uppercase)
            labels = [ascii_uppercase[n] if is_lettered else n + (self.first_number or 0) for n in range(len(choices))]
        role = f"choice (column '{', '.join(self.choices)}')"
        pairs = zip(labels, choices, strict=True)
        return [(str(label), as_text(text, role)) for label, text in pairs if text not in (None, "")]


def find_parts(names: list[str], sample: Sequence[Row], roles: dict[str, str | None], is_mapped: bool) -> QuestionParts:
    """`names` are the columns with no other role. What the prompts already say is not added again."""
    prompt, answer = roles["prompt"], roles["answer"] or roles["label"]
    prompts = [_text_in(cell(row, prompt)) for row in sample]
    names = [name for name in names if not any(looks_like_image(row.get(name)) for row in sample)]
    choices = _choices(names, sample, prompts, answer, is_mapped)

    def is_unsaid(name: str) -> bool:
        pairs = zip(sample, prompts, strict=True)
        said = [str(each).strip() in text for row, text in pairs for each in as_list(row.get(name) or [])]
        return _is_text(name, sample) and 2 * sum(said) < len(said)

    def unsaid(*wanted: str) -> tuple[str, ...]:
        return tuple(name for each in wanted for name in names if plain(name) == each and is_unsaid(name))

    if any(isinstance(cell(row, prompt), list) for row in sample):
        return replace(choices, passages=unsaid(*_PASSAGES))
    wanted = ["instruction", *_PASSAGES, *(["hint"] if choices.choices else [])]
    if plain(prompt or "") in ("question", "query"):
        wanted += _PASSAGES_OF_QUESTIONS
        nested = (name for name in names if plain(name) in _PASSAGES and not _is_text(name, sample))
        if not is_mapped and (name := next(nested, None)):
            raise InputError(
                f"The column '{name}' belongs to the question, but is not text. Turn it into text with data.map, "
                "or leave it out with data.columns.ignore."
            )
    # Without an answer, or beside an image, the row's text may be what a reward compares with.
    is_constant = prompt and answer and not roles["image"] and len(prompts) > 1 and len(set(prompts)) == 1
    inputs = unsaid("input", *(_SUBJECTS if is_constant else ()))
    return replace(choices, passages=unsaid(*wanted), input=next(iter(inputs), None))


def _is_text(name: str, sample: Sequence[Row]) -> bool:
    return all(isinstance(each, str) for row in sample for each in as_list(row.get(name) or []))


def _choices(
    names: list[str], sample: Sequence[Row], prompts: list[str], answer: str | None, is_mapped: bool
) -> QuestionParts:
    lists = [name for name in names if _LIST_OF_CHOICES.fullmatch(plain(name)) and _holds_choices(name, sample)]
    singles = sorted((name for name in names if _is_choice(name) and name not in lists), key=plain)
    singles = [name for name in singles if not _LIST_OF_CHOICES.fullmatch(plain(name))]
    letters = [name for name in singles if len(name.strip()) == 1]
    singles = [name for name in singles if name not in letters] or (letters if "A" in map(str.strip, letters) else [])
    parts = QuestionParts(choices=tuple(lists[:1] or (singles if len(singles) > 1 else ())))
    try:
        listed = [[text for _, text in parts.labelled_choices(row)] for row in sample]
    except ValueError:
        return parts  # Reading the rows will name the one at fault.
    # `Is 3 or 5 larger?` has its choices, but not the letter to answer with. A map lays them out as it likes.
    before = "" if is_mapped else rf"(^|\n|{_LABEL})\W*"
    pairs = [(texts, prompt) for texts, prompt in zip(listed, prompts, strict=True) if texts]
    said = [all(re.search(before + re.escape(text.strip()), prompt) for text in texts) for texts, prompt in pairs]
    if 2 * sum(said) > len(said) or not said:
        return QuestionParts()
    answers = [(str(cell(row, answer)), texts) for row, texts in zip(sample, listed, strict=True) if texts]
    are_numbers = all(re.fullmatch(r"\d\d?", given) and int(given) <= len(texts) for given, texts in answers)
    if not are_numbers or all(given in texts for given, texts in answers):
        return parts
    return replace(parts, first_number=int(any(int(given) == len(texts) for given, texts in answers)))


def _is_choice(name: str) -> bool:
    """A small letter alone is more often an operand."""
    patterns = (_LIST_OF_CHOICES, _ONE_CHOICE)
    return bool(re.fullmatch("[A-J]", name.strip())) or any(each.fullmatch(plain(name)) for each in patterns)


def _holds_choices(name: str, sample: Sequence[Row]) -> bool:
    """As opposed to `options` for a program, such as `{"timeout": 5}`."""
    values = [value for row in sample if (value := parsed(row.get(name)))]
    objects = [value for value in values if isinstance(value, dict)]
    return bool(values) and all("text" in each or all(len(plain(key)) <= 2 for key in each) for each in objects)


def _text_in(prompt: Any) -> str:
    """However its messages are laid out."""
    if isinstance(prompt, dict | list):
        return "\n".join(map(_text_in, prompt.values() if isinstance(prompt, dict) else prompt))
    return prompt if isinstance(prompt, str) else json.dumps(prompt, default=str)
