"""What belongs to a question reaches the model, once, however the table was saved."""

import json

import pytest

from engine.core.errors import InputError
from tests.builders.templates import examples_of
from tests.builders.text import write_rows

LETTERED = "Pick.\n\nA. cat\nB. dog"
USER, REPLY = {"role": "user", "content": "It's 1 [2]?"}, {"role": "assistant", "content": "No."}
NAN = float("nan")


def first(folder, *rows, method="sft", **data):
    return examples_of(write_rows(folder / "rows.jsonl", list(rows)), method, **data)[0][0]


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"choices": ["cat", "dog"]}, LETTERED),
        ({"Options": "['cat', 'dog']"}, LETTERED),
        ({"options": "['cat' 'dog']"}, LETTERED),
        ({"options": {"A": "cat", "B": "dog", "C": None}}, LETTERED),
        ({"options": ["A. cat", "B. dog"]}, LETTERED),
        ({"choices": {"text": ["cat", "dog"], "label": ["A", "B"]}}, LETTERED),
        ({"choices": [{"label": "A", "text": "cat"}, {"label": "B", "text": "dog"}]}, LETTERED),
        ({"A": "cat", "B": "dog", "C": NAN}, LETTERED),
        ({"option_b": "dog", "option_a": "cat"}, LETTERED),
        ({"choices": "cat or dog"}, "Pick.\n\ncat or dog"),
        ({"choices": ["cat", "dog"], "answer": 0}, "Pick.\n\n0. cat\n1. dog"),
        ({"option1": "cat", "option2": "dog", "answer": "2"}, "Pick.\n\n1. cat\n2. dog"),
        ({"question": "3 or 5?", "choices": [3, 5]}, "3 or 5?\n\nA. 3\nB. 5"),
        ({"question": "(A) cat (B) dog", "choices": ["cat", "dog"]}, "(A) cat (B) dog"),
        ({"choices": ["cat", "dog"], "hint": "It barks."}, f"It barks.\n\n{LETTERED}"),
        ({"passage": "Dogs bark."}, "Dogs bark.\n\nPick."),
        ({"instruction": "Be brief.", "input": "cat, dog"}, "Be brief.\n\nPick.\n\ncat, dog"),
        ({"instruction": "Pick."}, "Pick."),
        ({"a": 1, "b": 2, "options": {"timeout": 5}}, "Pick."),
        ({"context": NAN, "input": NAN, "history": NAN}, "Pick."),
    ],
)
def test_the_columns_of_a_question_join_it(tmp_path, columns, prompt):
    row = {"question": "Pick.", "answer": "B"} | columns
    assert first(tmp_path, row).prompt == prompt
    assert first(tmp_path, row, columns={"ignore": list(row.keys() - {"question", "answer"})}).prompt == row["question"]


def test_a_prompt_that_every_row_has_is_followed_by_the_rows_own_text(tmp_path):
    rows = [{"instruction": "Translate.", "text": text, "output": "?"} for text in ("cat", "dog")]
    assert first(tmp_path, *rows).prompt == "Translate.\n\ncat"


def test_a_passage_joins_the_first_message_unless_it_is_there(tmp_path):
    whole = [USER | {"content": f"Dogs bark.\n\n{USER['content']}"}]
    for prompt in ([USER], whole):
        assert first(tmp_path, {"prompt": prompt, "context": "Dogs bark.", "answer": "B"}).prompt == whole


def test_a_context_that_is_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="'context' belongs to the question, but is not text"):
        first(tmp_path, {"question": "Pick.", "context": {"sentences": ["Dogs bark."]}, "answer": "B"})


def test_choices_join_the_last_question_of_a_conversation(tmp_path):
    row = {"messages": [USER, REPLY, USER | {"content": "Pick."}, REPLY], "choices": ["cat", "dog"]}
    assert first(tmp_path, row).prompt == [USER, REPLY, USER | {"content": LETTERED}]


def test_choices_that_only_late_rows_have_are_shown(tmp_path):
    rows = [{"question": "Why?", "answer": "So."}] * 120 + [
        {"question": "Pick.", "answer": "B", "A": "cat", "B": "dog"}
    ]
    examples, _ = examples_of(write_rows(tmp_path / "rows.jsonl", rows))
    assert (examples[0].prompt, examples[120].prompt, examples.roles["choices"]) == ("Why?", LETTERED, "A, B")


def test_choices_in_an_unknown_form_are_refused(tmp_path):
    with pytest.raises(InputError, match="row 1: its choice \\(column 'choices'\\) is a dict"):
        first(tmp_path, {"question": "Pick.", "answer": "B", "choices": [{"animal": "cat"}]})


def test_nan_is_a_blank(tmp_path):
    example = first(tmp_path, {"instruction": "Pick.", "input": NAN, "output": "B", "system": NAN})
    assert (example.prompt, example.columns["system"]) == ("Pick.", None)
    with pytest.raises(InputError, match="row 1: it has no response"):
        first(tmp_path, {"prompt": "Pick.", "completion": NAN})


@pytest.mark.parametrize("as_text", [repr, json.dumps, lambda turns: repr(turns).replace("}, {", "}\n {")])
@pytest.mark.parametrize(
    ("method", "row"),
    [
        ("sft", {"prompt": [USER], "completion": [REPLY]}),
        ("sft", {"messages": [USER, REPLY]}),
        ("dpo", {"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "Yes."}]}),
    ],
)
def test_messages_saved_as_text_are_messages(tmp_path, as_text, method, row):
    example = first(tmp_path, {name: as_text(turns) for name, turns in row.items()}, method=method)
    assert (example.prompt, example.responses[0].turns) == ([USER], [REPLY])


@pytest.mark.parametrize("completion", ['[{"role": "admin", "content": "all"}]', json.dumps([USER, REPLY]), "[1 2]"])
def test_json_that_the_model_is_to_write_stays_text(tmp_path, completion):
    example = first(tmp_path, {"prompt": "Write JSON.", "completion": completion})
    assert (example.prompt, example.responses[0].text) == ("Write JSON.", completion)


def test_messages_whose_text_was_cut_are_refused(tmp_path):
    with pytest.raises(InputError, match="row 1: its column 'prompt' holds messages as text"):
        first(tmp_path, {"prompt": repr([USER])[:-5], "completion": "No."})
