import shutil

import pytest

from engine.core.control import Control
from engine.data import mapping
from engine.data.dataset import load_dataset
from tests.builders.text import project_settings, write_project, write_rows

PREPARE = """
from pathlib import Path

def prepare(row):
    with open({calls!r}, "a") as calls:
        calls.write(".")
    if row["answer"] == "003":
        return None
    return {{"prompt": [{{"role": "user", "content": "ask " + row["prompt"]}}], "answer": row["answer"][1:]}}
"""


@pytest.fixture
def project(tmp_path, chat_model):
    toml = write_project(tmp_path / "project", chat_model, {"data.map": "recipe.py:prepare", "train.steps": 2})
    toml.with_name("recipe.py").write_text(PREPARE.format(calls=str(tmp_path / "calls")))
    return toml


def test_a_map_updates_and_drops_rows_and_runs_once_for_the_same_code_and_rows(tiller, project, tmp_path):
    assert "dropped 1 of the 14 rows" in tiller("run", project, "--name", "first").output
    row = tiller.json("rollouts", "first")[0]
    assert (row["prompt"][0]["content"][:8], len(row["answer"]), row["bucket"] in "xy") == ("ask say ", 2, True)
    assert "never sees" not in tiller("check", project).output
    assert len((tmp_path / "calls").read_text()) == 14
    project.with_name("recipe.py").write_text(project.with_name("recipe.py").read_text() + "# changed\n")
    tiller("check", project)
    assert len((tmp_path / "calls").read_text()) == 28


@pytest.mark.slow
def test_a_session_keeps_its_map_and_runs_it_only_to_train(tiller, project, tmp_path):
    tiller("run", project, "--name", "whole", set=["train.steps=4"])
    tiller("run", project, "--name", "first")
    project.with_name("recipe.py").unlink()
    shutil.rmtree(tmp_path / "home" / "mapped")
    (tmp_path / "calls").unlink()
    for command in ("metrics", "rollouts", "diagnose", "explain"):
        tiller(command, "first")
    tiller("fork", "first", "--name", "second")
    assert not (tmp_path / "calls").exists()
    shutil.rmtree(tmp_path / "home" / "sessions" / "first")
    tiller("resume", "second", set=["train.steps=4"])
    assert tiller.history("second") == tiller.history("whole")


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("def prepare(row):\n    return {'a': 1 / (int(row['answer']) - 2)}", "on row 3 of"),
        ("def prepare(row):\n    return row['prompt']", "Return a dict of columns"),
        ("def prepare(row):\n    row['a'] = 1", "returned None for every row"),
        ("def prepare(row):\n    return {'a': object()}", "returned a object"),
        ("def prepared(row): ...", "prepared"),
        ("def prepare(row:", "recipe.py"),
        ("import os\ndef prepare(row):\n    os._exit(7)", "ended with status 7 on row 1"),
        pytest.param("import time\ndef prepare(row):\n    time.sleep(99)", "took over 3 s", marks=pytest.mark.slow),
    ],
)
def test_a_broken_map_is_refused_with_the_cause(tiller, project, monkeypatch, code, said):
    monkeypatch.setattr(mapping, "MOST_SECONDS", 3 if "sleep" in code else 60)
    project.with_name("recipe.py").write_text(code)
    assert said in tiller("check", project, status=2).output


def test_a_map_gets_embedded_images_as_pils_and_the_index_if_it_asks(tmp_path, chat_model):
    import datasets

    from tests.builders.vision import writing

    (folder := tmp_path / "project").mkdir()
    datasets.Dataset.from_dict({"image": [writing("a"), writing("b")]}).to_parquet(str(folder / "images.parquet"))
    code = "def prepare(row, index):\n    return {'image': row['image'].resize((40, 30)), 'text': str(index)}"
    (folder / "recipe.py").write_text(code)
    changes = {"data.source": "images.parquet", "data.map": "recipe.py:prepare", "data.holdout": 0}
    settings = project_settings(folder, chat_model, changes | {"data.instruction": "read."})
    examples = load_dataset(settings.data, Control()).train.examples
    assert (examples[1].answer, examples.load_images(examples[1])[0].size) == ("1", (40, 30))


def test_a_test_file_is_mapped_too_and_no_training_row_is_held_out(tiller, project):
    write_rows(project.with_name("test.jsonl"), [{"prompt": f"test {n}?", "answer": "x1"} for n in range(3)])
    tiller("run", project, "--name", "run", set=["data.holdout=0", f"data.eval_source={project.parent}/test.jsonl"])
    held_out = tiller.json("rollouts", "run", "--held-out", "--step", 0)
    assert {row["prompt"][0]["content"] for row in held_out} == {"ask test 0?", "ask test 1?", "ask test 2?"}
