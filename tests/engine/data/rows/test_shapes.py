import json

import datasets
import pytest

from engine.core.errors import InputError
from engine.core.events import Notice
from engine.data.dataset import load_dataset
from tests.builders.text import Recorder, bare_settings, write_rows

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
HUMAN = {"from": "human", "value": "Q"}
CALL = {"name": "add", "arguments": {"a": 1}}

RESPONSES = [
    {"prompt": "Q", "completion": "good"},
    {"prompt": [USER], "completion": [GOOD]},
    {"prompt": "Q", "answer": "good"},
    {"question": "Q", "answer": "good"},
    {"messages": [USER, GOOD]},
    {"messages": [USER | {"role": " User:"}, GOOD]},
    {"messages": [USER], "solution": "good"},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}, GOOD]},
    {"instruction": "Q", "input": "", "output": "good"},
    {"conversations": [HUMAN, {"from": "gpt", "value": "good"}]},
]
PAIRS = [
    {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    {"prompt": "Q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    {"messages": [USER, GOOD], "rejected_response": "bad"},
    {"messages": [USER, GOOD], "rejected_messages": [USER, BAD]},
    {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
    {"conversations": [HUMAN], "chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}},
]
LABELLED = [
    {"prompt": "Q", "completion": "bad", "label": False},
    {"prompt": [USER], "completion": [BAD], "label": 0},
    {"messages": [USER, BAD], "label": "False"},
    {"instruction": "Q", "output": "bad", "kto_tag": False},
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def loading(method, rows, changes=None, control=None):
        source = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        given = {"method.name": method, "data.source": str(source), "data.holdout": 0}
        settings = bare_settings(given | (changes or {}))
        return load_dataset(settings.data, control or Recorder(), settings.method).train

    return loading


def conversations(train):
    example = train.examples[train.indices[0]]
    return [(train.examples.conversation(example, each.turns), each.is_desirable) for each in example.responses]


@pytest.mark.parametrize("row", RESPONSES + PAIRS)
def test_responses(load, row):
    assert conversations(load("sft", [row])) == [([USER, GOOD], True)]


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("row", PAIRS)
def test_pairs(load, row, method):
    assert conversations(load(method, [row])) == [([USER, GOOD], True), ([USER, BAD], False)]


@pytest.mark.parametrize("row", LABELLED)
def test_labels(load, row):
    assert conversations(load("kto", [row])) == [([USER, BAD], False)]


@pytest.mark.parametrize("row", RESPONSES + PAIRS + LABELLED)
def test_the_sampling_methods_take_the_prompt_of_any(load, row):
    assert load("grpo", [row]).examples[0].prompt in ("Q", [USER])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, BAD, USER, GOOD]},
        {"system": "Be brief.", "instruction": "Q", "output": "good", "history": [["Q", "bad"]]},
        {"system": "Be brief.", "conversations": [HUMAN, {"from": "gpt", "value": "bad"}, HUMAN, GOOD]},
    ],
)
def test_a_system_turn_and_earlier_rounds(load, row):
    assert conversations(load("sft", [row])) == [([SYSTEM, USER, BAD, USER, GOOD], True)]


@pytest.mark.parametrize(
    "turns",
    [
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "2"}],
        [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "2"}],
        [
            {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]},
            {"role": "tool", "content": "2"},
        ],
    ],
    ids=["sharegpt", "ms-swift", "openai"],
)
def test_tool_calls(load, turns):
    train = load("sft", [{"messages": [USER, *turns, GOOD], "tools": '[{"name": "add"}]'}])
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    assert conversations(train) == [([USER, called, {"role": "tool", "content": "2"}, GOOD], True)]
    assert train.examples[0].tools == [{"type": "function", "function": {"name": "add"}}]


def test_other_columns_are_mapped(load, tmp_path):
    (tmp_path / "rows.csv").write_text("Riddle;Better;Worse;Fine\nQ;good;bad;FALSE\n")
    mapped = {"data.columns": {"prompt": "Riddle", "chosen": "Better", "rejected": "Worse"}}
    assert conversations(load("orpo", tmp_path / "rows.csv", mapped)) == [([USER, GOOD], True), ([USER, BAD], False)]
    mapped = {"data.columns": {"prompt": "Riddle", "completion": "Worse", "label": "Fine"}}
    assert conversations(load("kto", tmp_path / "rows.csv", mapped)) == [([USER, BAD], False)]


def test_sft_leaves_out_rows_labelled_false_and_says_so(load):
    control = Recorder()
    assert load("sft", [LABELLED[0], LABELLED[0] | {"label": True}], control=control).indices == [1]
    assert "1 rows are labelled false" in control.of(Notice)[0].text


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("dpo", RESPONSES[0], "found the columns prompt, completion, but dpo needs a chosen and a rejected response"),
        ("kto", RESPONSES[4], "found the columns messages, but kto needs a response with a true or false label"),
        ("sft", {"prompt": "Q"}, "found the columns prompt, but sft needs a response"),
        ("ppo", {"text": "Once."}, "found the columns text, but ppo needs a prompt"),
        ("sft", LABELLED[0], "every row is labelled false"),
        ("kto", LABELLED[0] | {"label": "maybe"}, "row 1: its label .* not true or false"),
        ("dpo", PAIRS[0] | {"rejected": None}, "row 1: its rejected response .* is missing"),
        ("dpo", PAIRS[2] | {"rejected": [USER]}, "row 1: its rejected response ends with a user message"),
        ("dpo", PAIRS[2] | {"rejected": [USER | {"content": "R"}, BAD]}, "row 1: .* do not begin with the same prompt"),
        ("sft", {"conversations": [HUMAN, {"from": "function_call", "value": "{"}]}, "row 1: .* not valid JSON"),
    ],
)
def test_data_that_does_not_suit_the_method(load, method, row, message):
    with pytest.raises(InputError, match=message):
        load(method, [row])
