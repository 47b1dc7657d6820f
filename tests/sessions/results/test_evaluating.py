import json

import pytest

from engine.core.intervals import paired_interval, wilson_interval
from sessions.compare.figures import chance_of_a_pass
from sessions.results.model_card import model_card
from sessions.store.home import find_session
from tests.builders.text import write_project, write_rows

HAS_A_VOWEL = "def vowels(response, truth):\n    return float(any(letter in response for letter in 'aeiou'))\n"


def test_the_estimators_give_their_textbook_values():
    assert chance_of_a_pass([True, True, False, False, False], 2) == pytest.approx(1 - 3 / 10)
    assert wilson_interval(0.5, 100) == pytest.approx({"value": 0.5, "low": 0.4038, "high": 0.5962}, abs=1e-4)
    gain = paired_interval([0.0] * 3)
    assert gain["low"] < gain["value"] == 0 < gain["high"]


def test_the_copies_of_a_row_narrow_no_interval(tiller, tmp_path, chat_model):
    changes = {"curriculum": None, "train.steps": 1, "train.success": "vowels"}
    tiller("run", write_project(tmp_path, chat_model, changes, HAS_A_VOWEL), "--name", "run")
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": f"try {n % 2}?", "answer": "a"} for n in range(8)])
    [result] = tiller.json("eval", "run", "--data", test, "--samples", 2, "--step", 0)
    for figure in result["pass_at_k"].values():
        assert figure == wilson_interval(figure["value"], 2)
    assert result["gain"]["2"] == paired_interval([0.0] * 2)


@pytest.mark.slow
def test_a_checkpoint_is_tested_on_a_file_beside_its_start_and_the_card_tells_of_it(tiller, tmp_path, chat_model):
    changes = {"curriculum": None, "train.learning_rate": 3e-2, "data.system": "don't $ay `much`"}
    changes["train.success"] = "vowels"  # It reads no answer, so it would not be taken for one.
    tiller("run", write_project(tmp_path, chat_model, changes, HAS_A_VOWEL), "--name", "run")
    before = tiller.history("run")
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": f"try {n}?", "answer": "a"} for n in range(9)])
    asked = ["eval", "run", "--data", test, "--samples", 4, "--temperature", 0.9, "--limit", 6]
    [result] = tiller.json(*asked, "--to", tmp_path / "result.json")
    rows = json.loads((tmp_path / "result.json").read_text())["completions"]
    assert (len(rows), result["rows"], list(result["pass_at_k"])) == (24, 6, ["1", "2", "4"])
    assert result["pass_at_k"]["1"]["value"] == pytest.approx(sum(row["reward"] for row in rows) / 24)
    assert result["pass_at_k"]["4"]["value"] == len({row["prompt"] for row in rows if row["reward"]}) / 6
    [at_the_start] = tiller.json(*asked, "--step", 0)
    assert result["start"]["pass_at_k"] == at_the_start["pass_at_k"] != result["pass_at_k"]
    assert [each["step"] for each in tiller.json("eval", "run", "--kept")] == [4, 0]
    assert "already exists" in tiller(*asked, "--to", tmp_path / "result.json", status=2).output
    assert tiller.history("run") == before

    said = tiller("export", "run", "--to", tmp_path / "out").output
    assert """--system-prompt 'don'"'"'t $ay `much`'""" in said
    card = (tmp_path / "out" / "README.md").read_text()
    assert all(fact in card for fact in (chat_model.name, "rows.jsonl", "vowels × 1", "pass@4", "don't $ay `much`"))
    assert str(tmp_path) not in card


@pytest.mark.slow
def test_a_file_is_read_by_its_own_columns_and_the_card_gives_one_result(tiller, tmp_path, chat_model):
    changes = {"curriculum": None, "train.steps": 1, "train.success": "vowels", "data.instruction": "say"}
    toml = write_project(tmp_path, chat_model, changes | {"data.columns": {"prompt": "ticket", "answer": "record"}})
    write_rows(tmp_path / "rows.jsonl", [{"ticket": f"t {n}", "record": "a"} for n in range(9)])
    tiller("run", toml, "--name", "run")
    test = write_rows(tmp_path / "test.jsonl", [{"question": f"q {n}", "record": "b"} for n in range(3)])
    [result] = tiller.json("eval", "run", "--data", test, "--to", tmp_path / "both.jsonl")
    assert result["overrides"] == {"data.columns.prompt": None}
    rows = [json.loads(line) for line in (tmp_path / "both.jsonl").read_text().splitlines()]
    assert [(row["start"]["prompt"], row["answer"]) for row in rows] == [(f"say\n\nq {n}", "b") for n in range(3)]
    unknown = write_rows(tmp_path / "unknown.jsonl", [{"body": "q", "record": "b"}])
    assert "no column 'ticket'" in tiller("eval", "run", "--data", unknown, status=2).output

    tiller("eval", "run", set=["method.max_completion_length=2"])
    assert "Overrides: method.max_completion_length = 2" in tiller("eval", "run", "--kept").stdout
    card = model_card(find_session("run"), 1)
    assert "Step 1 was evaluated on 3 rows of `test.jsonl`" in card
    assert f"The baseline is `the base model {chat_model.name}`" in card
    assert card.count("held-out reward") == 2
