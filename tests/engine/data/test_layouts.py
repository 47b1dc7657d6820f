"""The layouts that other trainers read, and what `tiller check` says of them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.data.dataset import load_dataset
from engine.settings import DataSettings
from tests.builders.templates import examples_of
from tests.builders.text import Recorder, write_project, write_rows

EARLIER = [("user", "Pick."), ("assistant", "7"), ("user", "Double?")]


def turns_of(folder, row, **data):
    examples, _ = examples_of(write_rows(folder / "rows.jsonl", [row]), **data)
    example = examples[0]
    return [(turn["role"], turn["content"]) for turn in examples.conversation(example, example.responses[0].turns)]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"query": "Double?", "history": [["Pick.", "7"]]}, EARLIER),
        ({"question": "Double?", "History": '[["Pick.", "7"]]'}, EARLIER),
        ({"prompt": "Double?", "history": [{"role": role, "content": text} for role, text in EARLIER[:2]]}, EARLIER),
        ({"prompt": "Double?", "history": "of Rome"}, EARLIER[2:]),
        ({"question": "Double?", "context": "It is 7."}, [("user", "It is 7.\n\nDouble?")]),
        ({"question": "Double?", "contexts": ["It is", "7."]}, [("user", "It is\n\n7.\n\nDouble?")]),
        ({"instruction": "Double it.", "context": "7"}, [("user", "Double it.\n\n7")]),
        ({"question": "Double?", "system_prompt": "Count."}, [("system", "Count."), ("user", "Double?")]),
    ],
)
def test_what_stands_beside_a_prompt_reaches_the_model(tmp_path, row, prompt):
    assert turns_of(tmp_path, row | {"response": "14"}) == [*prompt, ("assistant", "14")]
    assert len(turns_of(tmp_path, row | {"response": "14"}, columns={"ignore": list(row)[1:]})) == 2


def test_an_ignored_column_is_kept_from_the_model_and_not_from_rewards(tmp_path):
    row = {"question": "Pick.", "choices": ["cat", "dog"], "Hint": "It barks.", "answer": "B"}
    data = {"source": str(write_rows(tmp_path / "rows.jsonl", [row])), "holdout": 0}
    settings, control = DataSettings(**data, columns={"ignore": "hint, choice"}), Recorder()
    example = load_dataset(settings, control).train.examples[0]
    assert (example.prompt, example.columns) == ("Pick.\n\nA. cat\nB. dog", row)
    assert "no column 'choice'. The nearest is 'choices'" in str(control.events)
    with pytest.raises(ValueError, match="is the `context` column, and is in `ignore` too"):
        DataSettings(**data, columns={"ignore": ["Hint"], "context": "Hint"})


def test_ms_swifts_rounds_and_its_plain_text(tmp_path):
    rounds = [{"human": "Pick.", "assistant": "7"}, {"human": "Double?", "assistant": "14"}]
    assert turns_of(tmp_path, {"conversation": rounds}) == [*EARLIER, ("assistant", "14")]
    alone = write_rows(tmp_path / "text.jsonl", [{"messages": [{"role": "assistant", "content": "A tale."}]}])
    example = examples_of(alone)[0][0]
    assert (example.prompt, example.responses[0].text) == ("", "A tale.")


def test_a_dotted_name_reaches_into_a_column(tmp_path):
    row = {"prompt": "?", "reward_model": {"ground_truth": 31}, "info": {"about": {"level": "hard", "other": "9"}}}
    path = write_rows(tmp_path / "rows.jsonl", [row])
    example = examples_of(path, "grpo", columns={"bucket": "info.about.level"})[0][0]
    assert (example.answer, example.bucket, example.columns) == ("31", "hard", row)
    assert examples_of(path, "grpo", columns={"answer": "info.about.other"})[0][0].answer == "9"


def test_parquets_padding_is_stripped_and_a_null_in_json_is_kept(tmp_path):
    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        tool = {"name": "f", "parameters": {"properties": {name: {"type": "string"} for name in arguments}}}
        return {
            "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}],
            "tools": [tool],
        }

    rows = [row({"port": "Brest"}), row({"n": "2"}), row({"port": None})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    padded, plain = (
        examples_of(path)[0] for path in (tmp_path / "rows.parquet", write_rows(tmp_path / "a.jsonl", rows))
    )
    assert [(padded[n].responses, padded[n].tools) for n in (0, 1)] == [
        (plain[n].responses, plain[n].tools) for n in (0, 1)
    ]
    assert '"port": null' in plain[2].responses[0].text


def test_mlx_lms_valid_file_is_held_out(tmp_path):
    for name, count in (("train", 10), ("valid", 3)):
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(count)])
    sizes = {
        (): (10, 3),
        ("eval_split", "valid[:2]"): (10, 2),
        ("holdout", 4): (6, 4),
    }
    for setting, expected in sizes.items():
        dataset = load_dataset(DataSettings(source=str(tmp_path), **dict([setting] * bool(setting))), Control())
        assert (len(dataset.train.indices), len(dataset.held_out.indices)) == expected


@pytest.mark.parametrize("header", ["prompt", "Question"])
@pytest.mark.parametrize("texts", [["a|b", "c|d", "e|f"], ["first; second", "x = 1; y = 2"], ["a\tb", "1|2;3"]])
def test_a_csv_of_one_column_keeps_its_text_whole(tmp_path, header, texts):
    (tmp_path / "rows.csv").write_text("\n".join([header, *texts]))
    examples, _ = examples_of(tmp_path / "rows.csv", "grpo")
    assert [examples[index].prompt for index in range(examples.size)] == texts


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "", "history": [["?", "!"]]}, "its prompt .* is empty"),
        ({"prompt": [{"role": "user", "text": "?"}]}, "has no `content`"),
        ({"bucket": " "}, "its bucket .* is empty"),
        ({"prompt": "x" * 3_000_001}, "limit of 3,000,000 characters"),
        ({"more": json.loads("[" * 101 + "]" * 101)}, "'more' is nested deeper than the limit of 100"),
        ({"completion": [{"role": "assistant", "content": "!", "weight": 0}]}, "nothing to train on"),
        ({"completion": [{"role": "assistant", "content": "!", "weight": "high"}]}, "weight is 'high'"),
    ],
)
def test_a_row_that_cannot_be_trained_is_refused_by_its_number(tmp_path, row, cause):
    good = {"prompt": "?", "completion": "!", "bucket": "a"}
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        examples_of(write_rows(tmp_path / "rows.jsonl", [good, good | row]))


def test_check_names_the_encoding_and_long_text_that_goes_unused(tmp_path, chat_model, tiller):
    toml = write_project(tmp_path, chat_model, {"data.holdout": 0})
    row = {
        "prompt": "Сколько будет два плюс два?",
        "notes": "Два плюс два равно четырём. " * 5,
        "bucket": "x",
        "id": 1,
    }
    (tmp_path / "rows.jsonl").write_bytes(json.dumps(row, ensure_ascii=False).encode("cp1251"))
    said = tiller("check", toml).stdout
    assert "Read as cp1251." in said
    assert "! The model never sees the long text in notes." in said
    assert "never sees" not in tiller("check", toml, set=["data.columns.context=notes"]).stdout


def test_a_bucket_of_rows_that_are_too_long_gives_way_and_a_resume_goes_the_same_way(tmp_path, build_method):
    rows = [{"prompt": "a" * (2, 90)[n % 2], "answer": "1", "bucket": "xy"[n % 2]} for n in range(8)]
    changes = {"data.max_prompt_length": 20, "data.holdout": 0, "curriculum.mode": "learnability"}
    changes |= {"rewards": [{"name": "cer"}], "method.max_completion_length": 2, "train.batch_size": 6}
    first, resumed = (build_method("grpo", changes, rows) for _ in range(2))
    told = Recorder()
    assert {group.bucket for group in first.step(told).groups} == {"x"}
    assert any("bucket 'y'" in notice.text for notice in told.of(Notice))
    resumed.restore(first.state())
    assert resumed.step(Control()) == first.step(Control())
