"""Reads the prompts that a user wants both models' replies to."""

from itertools import islice
from pathlib import Path

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import RawPrompt
from engine.core.text_files import open_text
from engine.data.column_names import USUAL_NAMES, plain
from engine.data.formats.json_rows import parse_row
from engine.data.formats.text_formats import JSON_SUFFIXES, Row, row_texts, suffix_of
from engine.data.rows.messages import read_messages, text_length

MOST_PROMPTS, MOST_CHARACTERS = 100, 20_000


def read_prompts(path: Path) -> list[RawPrompt]:
    """One to a line, or one to a row of a CSV or JSON file."""
    if suffix_of(path) in (".csv", ".tsv", *JSON_SUFFIXES):
        texts = row_texts(path, str(path), suffix_of(path) not in JSON_SUFFIXES, "auto", Control())
        found = (_prompt_of(parse_row(text), f"--prompts {path}, row {number}") for number, text in enumerate(texts, 1))
        prompts = list(islice(filter(None, found), MOST_PROMPTS + 1))
    else:
        with open_text(path) as file:
            lines = iter(lambda: file.readline(MOST_CHARACTERS + 1), "")
            prompts = list(islice((line for line in lines if line.strip()), MOST_PROMPTS + 1))
    if not prompts:
        raise InputError(f"--prompts {path}: it has no prompts. Write one on each line.")
    if len(prompts) > MOST_PROMPTS or max(map(text_length, prompts)) > MOST_CHARACTERS:
        raise InputError(
            f"--prompts {path}: give at most {MOST_PROMPTS} prompts, of {MOST_CHARACTERS} characters each."
        )
    return [each.strip() if isinstance(each, str) else each for each in prompts]


def _prompt_of(row: Row, place: str) -> RawPrompt:
    """A conversation loses the reply that it ends with."""
    columns = {plain(name): value for name, value in row.items()}
    name = next((name for name in (*USUAL_NAMES["prompt"], "prompts", "text") if name in columns), None)
    if not name:
        raise InputError(
            f"{place}: it has no column named prompt. Name one so, or save them as .txt, one on each line."
        )
    if not isinstance(value := columns[name], list):
        return "" if value is None else str(value).strip()
    try:
        turns = read_messages(value)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{place}: {name} is neither text nor a list of messages.") from error
    return turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
