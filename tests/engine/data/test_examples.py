import json

import datasets
import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.dataset import load_dataset
from engine.settings import DataSettings
from tests.builders.text import write_rows

ANSWERS = ["007", "1.50", "NA", "2024-01-02", "true", 'é, "x"\ny']
ROWS = [{"question": f"q{index}", "answer": answer} for index, answer in enumerate(ANSWERS)]
CSV = 'question,answer\nq0,007\nq1,1.50\nq2,NA\nq3,2024-01-02\nq4,true\nq5,"é, ""x""\ny"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def load(source, **settings):
    return load_dataset(DataSettings.model_validate({"source": str(source), **settings}), Control())


def read(source, **settings):
    train = load(source, holdout=0, **settings).train
    return [train.examples[index] for index in train.indices]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n")),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl", JSONL.replace('"1.50"', "1.50").replace('"true"', "true")),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", JSONL.encode("utf-16")),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",", ", ").replace("é,  ", "é, ")),
        ("a.CSV", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", CSV.replace("question,answer", "My sums\n\n Question , ANSWER")),
        ("a.csv", CSV.replace(",", ";").replace("é;", "é,")),
        ("a.csv", "sep=;\n" + CSV.replace(",", ";").replace("é;", "é,")),
        ("a.tsv", CSV.replace(",", "\t").replace("é\t", "é,").encode("utf-16")),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_answers_arrive_as_written(tmp_path, name, content):
    examples = read(saved(tmp_path / name, content))
    assert [(example.prompt, example.answer) for example in examples] == [tuple(row.values()) for row in ROWS]
    assert [list(example.columns.values())[1] for example in examples] == ANSWERS


def test_a_column_of_plain_numbers_stays_numbers_for_trl_rewards(tmp_path):
    [example] = read(write_rows(tmp_path / "a.jsonl", [{"prompt": "q", "answer": 42, "level": 0.5}]))
    assert (example.answer, example.columns) == ("42", {"prompt": "q", "answer": 42, "level": 0.5})


def test_a_leading_space_that_the_header_lacks_is_part_of_the_answer(tmp_path):
    assert read(saved(tmp_path / "a.csv", "prompt,answer\nq, a\n"))[0].answer == " a"


def test_parquet(tmp_path):
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    assert [example.answer for example in read(tmp_path / "a.parquet")] == ANSWERS
    assert [example.answer for example in read(tmp_path / "a.parquet", split="train[1:3]")] == ANSWERS[1:3]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_hub_data_set_with_subsets_and_splits(tmp_path, monkeypatch, suffix):
    repository = tmp_path / "repository"
    (repository / "main").mkdir(parents=True)
    (repository / "README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    for split in ("train", "test"):
        path = repository / "main" / f"{split}.{suffix}"
        if suffix == "parquet":
            datasets.Dataset.from_list(ROWS).to_parquet(path)
        else:
            saved(path, CSV if suffix == "csv" else JSONL)
    build = datasets.load_dataset_builder
    hub = {"someone/sums": str(repository)}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, subset, revision: build(hub[name], subset))
    dataset = load("someone/sums", subset="main", eval_split="test[:2]")
    assert [dataset.train.examples[index].answer for index in dataset.train.indices] == ANSWERS[2:]
    assert [dataset.held_out.examples[index].answer for index in dataset.held_out.indices] == ANSWERS[:2]
    with pytest.raises(InputError, match="valid"):
        load("someone/sums", subset="main", split="valid")


USER = {"role": "user", "content": "q"}
REPLY = {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("row", "settings", "prompt"),
    [
        ({"prompt": "q", "completion": "a"}, {}, "q"),
        ({"problem": "q", "solution": "a"}, {}, "q"),
        ({"prompt": [USER], "completion": [REPLY]}, {}, [USER]),
        ({"messages": [USER, REPLY]}, {}, [USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}], "solution": "a"}, {}, [USER]),
        ({"instruction": "q", "input": "more", "output": "a"}, {}, "q\n\nmore"),
        ({"x": "q", "y": "a", "answer": "no"}, {"columns": {"prompt": "x", "answer": "y"}}, "q"),
        ({"answer": "a"}, {"instruction": "q"}, "q"),
    ],
)
def test_row_shapes(tmp_path, row, settings, prompt):
    [example] = read(write_rows(tmp_path / "a.jsonl", [row]), **settings)
    assert (example.prompt, example.answer) == (prompt, "a")


def test_the_system_prompt_is_for_rows_without_one(tmp_path):
    own = [{"role": "system", "content": "own"}, USER]
    examples = load(
        write_rows(tmp_path / "a.jsonl", [{"prompt": "q"}, {"prompt": own}]), system="be brief"
    ).train.examples
    assert examples.model_input(examples[0]) == [{"role": "system", "content": "be brief"}, USER]
    assert examples.model_input(examples[1]) == own
    assert examples[0].prompt == "q"


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.jsonl", '{"prompt": "q"}\n{"prompt": oops}\n', {}, r"a\.jsonl, line 2: this is not valid JSON"),
        ("a.jsonl", '{"prompt": "q"}\n{"prompt": ""}\n', {}, r"a\.jsonl, row 2: its prompt .* is empty"),
        ("a.jsonl", '{"prompt": "q"}\n"text"\n', {}, "row 2: a row must be an object"),
        ("a.jsonl", '{"prompt": ["q"]}\n', {}, "row 1: each of its messages"),
        ("a.jsonl", '{"x": "q", "y": 1}\n', {}, r"found the columns x, y.*\[data\.columns\]"),
        ("a.jsonl", JSONL, {"columns": {"prompt": "questoin"}}, "nearest is 'question'"),
        ("a.jsonl", JSONL, {"holdout": 6}, "leaves none to train on"),
        ("a.jsonl", JSONL, {"split": "test"}, "no split 'test'"),
        ("a.jsonl", "\n", {}, "no rows"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xff"}', {}, "line 2: this is not text"),
        ("a.csv", "prompt,answer\nq,1\nq,1,000\n", {}, "line 3: 3 cells"),
        ("a.csv", 'prompt,answer\n"q,1\n', {}, "Check the quotes"),
        ("a.csv", "prompt,prompt\nq,1\n", {}, "two columns are named"),
        ("a.parquet", "not parquet", {}, r"a\.parquet"),
        ("a.xlsx", "x", {}, "Save it as JSONL"),
    ],
)
def test_bad_data_is_named(tmp_path, name, content, settings, message):
    with pytest.raises(InputError, match=message):
        load(saved(tmp_path / name, content), **settings)


def test_held_out_rows_never_train(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "level": 10 - n % 3} for n in range(100)])
    dataset = load(path, limit=50, columns={"bucket": "level"})
    assert len(dataset.held_out.indices) == 5
    assert sorted(dataset.train.indices + dataset.held_out.indices) == list(range(50))
    assert dataset.bucket_order == ["8", "9", "10"]


def test_a_revision_is_refused_for_what_is_not_on_the_hub(tiller):
    for table in ("model", "data"):
        assert f"{table}.revision" in tiller("check", "addition", set=[f"{table}.revision=v1"], status=2).stderr
