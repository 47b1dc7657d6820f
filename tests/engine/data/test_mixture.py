from collections import Counter

import pytest

from tests.builders.text import write_project, write_rows


def mixed(tmp_path, model, changes=None):
    sources = [{"source": "sums.jsonl", "weight": 3}, "words.jsonl"]
    toml = write_project(tmp_path, model, {"data.source": sources, "data.holdout": 2} | (changes or {}))
    write_rows(toml.with_name("sums.jsonl"), [{"question": f"{n}+1=", "answer": n + 1} for n in range(10)])
    write_rows(toml.with_name("words.jsonl"), [{"prompt": f"say {n}", "answer": "a"} for n in range(90)])
    return toml


def test_sources_are_drawn_by_weight_and_each_has_its_held_out_figure(tiller, tmp_path, chat_model):
    changes = {"curriculum": None, "train.steps": 2, "train.batch_size": 100, "method.num_generations": 2}
    tiller("run", mixed(tmp_path, chat_model, changes | {"method.max_completion_length": 1}), "--name", "run")
    rows = tiller.json("rollouts", "run")
    assert 0.65 < Counter(row["bucket"] for row in rows)["sums"] / len(rows) < 0.85
    assert all(row["prompt"].endswith("=") == (row["bucket"] == "sums") for row in rows)
    assert set(tiller.json("metrics", "run")[-1]["eval"]["sources"]) == {"sums", "words"}


@pytest.mark.slow
def test_a_mixture_resumes_exactly_and_notices_a_changed_source(tiller, tmp_path, chat_model):
    toml = mixed(tmp_path, chat_model)
    tiller("run", toml, "--name", "whole")
    tiller("run", toml, "--name", "parts", set=["train.steps=2"])
    tiller("resume", "parts", set=["train.steps=4"])
    assert tiller.history("parts") == tiller.history("whole")
    write_rows(toml.with_name("words.jsonl"), [{"prompt": f"tell {n}", "answer": "a"} for n in range(90)])
    assert "words" in tiller("resume", "parts", set=["train.steps=5"], status=2).output


def test_two_sources_of_one_name_are_refused(tiller, tmp_path, chat_model):
    toml = mixed(tmp_path, chat_model, {"data.source": ["sums.jsonl", "sums.jsonl"]})
    assert "Give one a name" in tiller("check", toml, status=2).output
