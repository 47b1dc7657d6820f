import base64
import io
import json
import shutil

import pytest
from PIL import Image

from engine.core.control import Control
from engine.data import map_child, mapping
from engine.data.dataset import load_dataset
from engine.data.images import ImageSource
from tests.builders.pictures import PICTURE, SAVED_AS, encoded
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


def test_a_map_updates_and_drops_rows_and_runs_once_for_a_session(tiller, project, tmp_path):
    assert "dropped 1 of the 14 rows" in tiller("run", project, "--name", "first").output
    row = tiller.json("rollouts", "first")[0]
    assert (row["prompt"][0]["content"][:8], len(row["answer"]), row["bucket"] in "xy") == ("ask say ", 2, True)
    tiller("resume", "first", set=["train.steps=3"])
    assert len((tmp_path / "calls").read_text()) == 14
    assert "never sees" not in tiller("check", project).output


def test_a_new_run_sees_what_its_map_reads_now_and_an_old_one_keeps_its_rows(tiller, project, tmp_path):
    code = "def prepare(row):\n    return {{'prompt': open({!r}).read() + row['prompt']}}"
    project.with_name("recipe.py").write_text(code.format(str(tmp_path / "prefix")))
    for prefix in ("7", "8"):
        (tmp_path / "prefix").write_text(prefix)
        tiller("run", project, "--name", f"run-{prefix}", set=["train.steps=1"])
    tiller("resume", "run-7", set=["train.steps=2"])
    assert [{row["prompt"][0] for row in tiller.json("rollouts", f"run-{n}")} for n in "78"] == [{"7"}, {"8"}]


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


def through_map(content, function):
    given = json.dumps({"image": {"bytes": content, "path": None}}, default=map_child.as_json)
    line = map_child.apply(function, json.loads(given, object_hook=map_child.from_json))
    return base64.b64decode(json.loads(line)["image"]["bytes"][map_child.BYTES])


@pytest.mark.parametrize("kind", SAVED_AS)
def test_an_image_looks_the_same_after_a_map_and_is_kept_whole_if_untouched(kind):
    content = SAVED_AS[kind]()
    copied = through_map(content, lambda row: {"image": row["image"].crop((0, 0, *PICTURE.size))})
    assert ImageSource(copied).load().tobytes() == ImageSource(content).load().tobytes()
    assert through_map(content, lambda row: {"text": "a"}) == content


def test_a_photo_that_the_map_opens_itself_keeps_its_turn():
    photo = SAVED_AS["turned by EXIF"]()
    copied = through_map(encoded(PICTURE), lambda row: {"image": Image.open(io.BytesIO(photo)).convert("L")})
    assert ImageSource(copied).load().size == PICTURE.size


def test_a_map_cannot_lose_the_later_pages_of_a_scan():
    scan = encoded(PICTURE, "TIFF", save_all=True, append_images=[PICTURE] * 2)
    assert through_map(scan, lambda row: row) == scan
    with pytest.raises(TypeError, match="one of the 3 pages"):
        through_map(scan, lambda row: {"image": row["image"].resize((9, 9))})


def test_a_map_gets_nan_as_a_blank():
    line = map_child.apply(lambda row: {"prompt": f"a{row['input'] or ''}"}, {"input": float("nan")})
    assert json.loads(line)["prompt"] == "a"
