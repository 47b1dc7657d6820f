"""Archives, and reading that can be watched and stopped."""

import gzip
import json
import zipfile

import datasets
import pytest

from engine.core import progress
from engine.core.control import Control, Interrupted
from engine.core.errors import InputError
from engine.core.events import Progress
from engine.data.dataset import load_dataset
from engine.settings import DataSettings
from tests.builders.pictures import PICTURE, encoded
from tests.builders.text import Recorder

JSONL = b'{"prompt": "a", "answer": "007"}\n'
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", tmp_path / "extracted")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloaded")


def load(source, control=None, **settings):
    return load_dataset(DataSettings(source=str(source), **{"holdout": 0} | settings), control or Control())


def zipped_by_finder(path, files):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows/.DS_Store", APPLE_DOUBLE)
        for name, content in files.items():
            archive.writestr(f"rows/{name}", content)
            archive.writestr(f"__MACOSX/rows/._{name}", APPLE_DOUBLE)
    return path


@pytest.mark.parametrize(
    "files",
    [
        {"sums.jsonl": JSONL},
        {"train.jsonl": JSONL, "test.jsonl": JSONL.replace(b"007", b"8")},
        {"metadata.csv": b"file_name,text\na.png,007\n", "a.png": encoded(PICTURE)},
        {"rows.csv": b"image,text\na.png,007\n", "a.png": encoded(PICTURE)},
    ],
    ids=["file", "splits", "image folder", "file with images"],
)
def test_a_zip_is_read_as_what_it_holds(tmp_path, files):
    examples = load(zipped_by_finder(tmp_path / "rows.zip", files)).train.examples
    assert (examples.size, examples[0].answer, examples.has_images) == (1, "007", "a.png" in files)


def test_a_damaged_zip_is_named(tmp_path):
    (tmp_path / "rows.zip").write_bytes(JSONL)
    with pytest.raises(InputError, match=r"rows\.zip: this zip file cannot be read"):
        load(tmp_path / "rows.zip")


@pytest.mark.parametrize("name", ["train.jsonl.gz", "train.csv.gz", "train.zip"])
@pytest.mark.parametrize("by_folder", [False, True])
def test_packed_rows_are_read_as_they_are_now(tmp_path, name, by_folder):
    (path := tmp_path / "rows" / name).parent.mkdir()
    for answer in ("007", "8"):
        text = (b"prompt,answer\na,007\n" if "csv" in name else JSONL).replace(b"007", answer.encode())
        if name.endswith("zip"):
            zipped_by_finder(path, {"train.jsonl": text})
        else:
            path.write_bytes(gzip.compress(text))
        assert load(path.parent if by_folder else path).train.examples[0].answer == answer


class Stopping(Control):
    """At the first poll after that activity has been reported."""

    def __init__(self, activity):
        self._activity, self._is_reached = activity, False

    def emit(self, event):
        self._is_reached |= isinstance(event, Progress) and event.activity == self._activity

    def poll(self):
        if self._is_reached:
            raise Interrupted


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_each_phase_of_reading_shows_progress_and_can_be_stopped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_REPORTS", 0)
    rows, path = [{"prompt": f"q{number}"} for number in range(5)], tmp_path / name
    if name == "a.parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        texts = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps({"data": rows})}
        path.write_text(texts.get(name, "prompt\nq0\nq1\nq2\nq3\nq4\n"))
    load(path, told := Recorder(), split="train[:4]")
    assert [each.done for each in told.of(Progress) if each.activity == "checking the rows"] == [0, 1, 2, 3]
    phases = ["loading a.parquet"] if name == "a.parquet" else ["reading the rows (MB)", "storing the rows"]
    for activity in [*phases, "finding the columns", "checking the rows"]:
        with pytest.raises(Interrupted):
            load(path, Stopping(activity), split="train[:4]")
