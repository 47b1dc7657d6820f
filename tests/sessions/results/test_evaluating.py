import json

import pytest

from engine.core.intervals import wilson_interval
from sessions.results.evaluating import chance_of_a_pass, gain_at_k
from tests.builders.text import write_project, write_rows

HAS_A_VOWEL = "def vowels(response, truth):\n    return float(any(letter in response for letter in 'aeiou'))\n"


def test_the_estimators_give_their_textbook_values():
    assert chance_of_a_pass([True, True, False, False, False], 2) == pytest.approx(1 - 3 / 10)
    assert wilson_interval(0.5, 100) == pytest.approx({"value": 0.5, "low": 0.4038, "high": 0.5962}, abs=1e-4)
    gain = gain_at_k([[False]] * 3, [[False]] * 3, 1)["1"]
    assert gain["low"] < gain["value"] == 0 < gain["high"]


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
