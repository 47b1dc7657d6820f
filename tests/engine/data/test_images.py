"""Images in every shape of data reach the model as a person sees them."""

import base64

import numpy as np
import pytest
from PIL import Image

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import as_turns
from engine.data import examples as examples_module
from engine.data.dataset import load_dataset
from engine.data.images import ImageSource
from engine.data.rows.shapes import DEFAULT_IMAGE_INSTRUCTION
from engine.settings import DataSettings
from tests.builders.pictures import PICTURE, SAVED_AS, as_transparent, encoded
from tests.builders.text import FIXTURES, write_rows
from tests.builders.vision import write_image_folder, writing

IMAGE, READ = {"type": "image"}, {"type": "text", "text": "Read."}


def load(source, **settings):
    return load_dataset(DataSettings(source=str(source), **{"holdout": 0} | settings), Control())


def first_row(source, **settings):
    examples = load(source, **settings).train.examples
    return examples.model_input(examples[0]), examples[0], examples.load_images(examples[0])


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


REPLY = {"role": "assistant", "content": [{"type": "text", "text": "007"}]}
URI = "data:image/png;base64," + base64.b64encode(encoded(PICTURE)).decode()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"image": "pages/a.png", "text": "007"}, user("Read.")),
        ({"Image Path": r"pages\a.png", "LaTeX": "007"}, user("Read.")),
        ({"image": URI, "answer": "007"}, user("Read.")),
        *[
            ({"scan": base64.b64encode(encoded(PICTURE, kind, lossless=True)).decode(), "text": "007"}, user("Read."))
            for kind in ("PNG", "BMP", "TIFF", "WEBP")
        ],
        ({"image": repr({"bytes": encoded(PICTURE), "path": None}), "answer": "007"}, user("Read.")),
        ({"images": "['pages/a.png']", "answer": "007"}, user("Read.")),
        ({"images": ["pages/a.png"], "messages": [user("<image>Read.")], "solution": "007"}, user(IMAGE, READ)),
        ({"images": ["pages/a.png"], "messages": [user(READ, IMAGE), REPLY]}, user(READ, IMAGE)),
        ({"image": "pages/a.png", "prompt": [user("Read.")], "answer": "007"}, user("Read.")),
        ({"messages": [user(IMAGE | {"image": "pages/a.png"}), REPLY]}, user(IMAGE, READ)),
        ({"messages": [user({"type": "image_url", "image_url": {"url": URI}}, READ), REPLY]}, user(IMAGE, READ)),
    ],
)
def test_each_shape_of_row(tmp_path, row, expected):
    (tmp_path / "pages").mkdir()
    PICTURE.save(tmp_path / "pages/a.png")
    turns, example, [image] = first_row(write_rows(tmp_path / "rows.jsonl", [row]), instruction="Read.")
    assert (turns, example.answer, image.tobytes()) == ([expected], "007", PICTURE.tobytes())
    assert "iVBOR" not in str([example.prompt, example.columns])


@pytest.mark.parametrize("layout", ["file", "hub", "list", "in messages"])
def test_parquet_with_embedded_images(tmp_path, layout):
    from datasets import Dataset

    row = {
        "list": {"images": [PICTURE], "text": "007"},
        "in messages": {"messages": [user(IMAGE | {"image": {"bytes": encoded(PICTURE), "path": None}}, READ), REPLY]},
    }.get(layout, {"scan": PICTURE, "text": "007"})
    file = tmp_path / "data/train-00000-of-00001.parquet"
    Dataset.from_list([row] * 2).to_parquet(file)
    _, example, [image] = first_row(tmp_path if layout == "hub" else file)
    assert (example.answer, image.tobytes()) == ("007", PICTURE.tobytes())
    assert "PNG" not in str(example.columns)


def test_an_image_folder_needs_no_mapping_and_keeps_answers_as_written(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        writing(split).save(tmp_path / split / "a.png")
        (tmp_path / split / "metadata.csv").write_text("file_name,text\na.png,007\n")
    dataset = load(tmp_path, eval_split="test")
    for split, examples in {"train": dataset.train.examples, "test": dataset.held_out.examples}.items():
        example = examples[0]
        assert (example.prompt, example.answer) == (DEFAULT_IMAGE_INSTRUCTION, "007")
        assert example.columns["file_name"] == str(tmp_path / split / "a.png")
        assert examples.load_images(example)[0].tobytes() == writing(split).tobytes()


def test_rows_may_have_several_images_or_none(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    turns = [user("Look."), {"role": "assistant", "content": "Yes?"}, user("Read.")]
    rows = [{"messages": turns, "images": ["a.png"] * count} for count in (2, 0)]
    examples = load(write_rows(tmp_path / "rows.jsonl", rows)).train.examples
    assert examples.model_input(examples[0]) == [user(IMAGE, IMAGE, {"type": "text", "text": "Look."}), *turns[1:]]
    assert (examples.model_input(examples[1]), examples[1].images) == (turns, ())


def test_a_column_that_is_only_named_like_an_image_is_not_one(tmp_path):
    rows = [{"prompt": "Fix it.", "image": "python:3.11", "file_name": "main.py", "text": "unrelated"}]
    dataset = load(write_rows(tmp_path / "rows.jsonl", rows))
    assert (dataset.has_images, dataset.train.examples[0].answer) == (False, None)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"image": "gone.png"}, "gone.png does not exist"),
        ({"image": "words.png"}, "words.png is damaged"),
        ({"image": "cut.png"}, "cut.png cannot be read"),
        ({"image": "cut.jpg"}, "cut.jpg cannot be read"),
        ({"image": None}, "column 'image'\\) is missing"),
        ({"image": "", "prompt": "Read."}, "column 'image'\\) is missing"),
        ({"image": "moving.gif"}, "animation"),
        ({"prompt": "<image>Read."}, "has an <image> tag, but its image"),
        ({"image": "a.png", "prompt": "<image 1> or <image 2>?"}, "speaks of <image 2>, but it has 1"),
        ({"image": 7}, "not a path"),
        ({"image": "https://example.invalid/a.png"}, "does not fetch"),
        ({"image": "a.png", "prompt": "<image> and <image>"}, "places for 2 images, but it has 1"),
        ({"prompt": [user(IMAGE, READ)]}, "image is missing"),
    ],
)
def test_a_missing_or_broken_image_names_its_row(tmp_path, second, cause):
    noise = Image.effect_noise((200, 200), 64)
    files = {"a.png": encoded(PICTURE), "words.png": b"not an image"}
    files |= {"cut.png": encoded(noise)[:5000], "cut.jpg": encoded(noise, "JPEG")[:5000]}
    files["moving.gif"] = encoded(PICTURE, "GIF", save_all=True, append_images=[writing("8")])
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"rows.jsonl, row 2: .*{cause}"):
        load(write_rows(tmp_path / "rows.jsonl", [{"image": "a.png"}, second]))


def test_damage_that_the_first_check_cannot_see_names_its_row_when_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(examples_module, "_ROWS_WITH_IMAGES_DECODED", 1)
    folder = write_image_folder(tmp_path / "images")
    (folder / "5.png").write_bytes((folder / "5.png").read_bytes()[:200])
    examples = load(folder, split="train[4:]").train.examples
    with pytest.raises(InputError, match=r"\(train\[4:\]\), row 2: its image .*5.png"), examples.naming_row(1):
        examples.load_images(examples[1])


@pytest.mark.parametrize("kind", SAVED_AS)
def test_an_image_is_seen_as_a_viewer_shows_it(kind):
    seen = ImageSource(SAVED_AS[kind]()).load()
    assert (seen.mode, seen.size, dict(seen.getexif())) == ("RGB", PICTURE.size, {})
    assert np.abs(np.asarray(seen, int) - np.asarray(PICTURE, int)).max() <= 4


def test_white_writing_on_nothing_does_not_vanish():
    seen = ImageSource(encoded(as_transparent("white"))).load()
    assert np.abs(np.asarray(seen, int) - (255 - np.asarray(PICTURE, int))).max() <= 1


def test_large_images_are_shrunk_in_proportion_and_small_ones_left_alone(tmp_path):
    Image.new("RGB", (400, 100)).save(tmp_path / "a.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"image": "a.png"}])
    assert [first_row(rows, max_pixels=most)[2][0].size for most in (10_000, 50_000)] == [(200, 50), (400, 100)]


def shown(folder, rows, **settings):
    """For each row, its text with a number in the place of each image. An image is told by its width."""
    for width in range(1, 4):
        Image.new("RGB", (width, 1)).save(folder / f"{width}.png")
    source = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    examples, texts = load(source, **settings).train.examples, []
    for example in map(examples.__getitem__, range(examples.size)):
        widths = (str(image.width) for image in examples.load_images(example))
        content = as_turns(examples.model_input(example))[0]["content"]
        placed = content if isinstance(content, str) else "".join(part.get("text") or next(widths) for part in content)
        texts.append("".join(widths) + placed)
    return texts


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"image": "1.png", "image2": "2.png"}, "12?"),
        ({"img_10": "3.png", "img_2": "2.png", "img_1": "1.png", "img_3": None}, "123?"),
        ({"right_image": "2.png", "left_image": "1.png"}, "12?"),
        ({"file_name": "1.png", "file_name_2": "2.png"}, "12?"),
        ({"image_1": "1.png", "image_2": "2.png", "question": "<image 2> or <image 1>?"}, "2 or 1?"),
        ({"image_1": "1.png", "image_2": "2.png", "options": "['<image 2>', 'no']"}, "1?\n\nA. 2\nB. no"),
        ({"image": "1.png", "file_name": "1.png", "solution_image_1": "2.png"}, "1?"),
    ],
)
def test_every_image_column_of_the_question_is_shown(tmp_path, row, text):
    assert shown(tmp_path, [{"question": "?"} | row]) == [text]


@pytest.mark.parametrize(("name", "value"), [("depth", URI), ("reference_image", "2.png")], ids=["embedded", "path"])
def test_images_in_a_column_of_unknown_purpose_are_refused_until_one_is_chosen(tmp_path, name, value):
    rows = [{"question": "?", "image": "1.png", name: value}]
    with pytest.raises(InputError, match=f"both 'image' and '{name}' hold images"):
        shown(tmp_path, rows)
    assert shown(tmp_path, rows, columns={"image": "image"}) == ["1?"]


@pytest.mark.parametrize("blank", [{}, {"images": []}, {"images": None}, {"images": float("nan")}, {"images": ""}])
def test_images_are_found_after_any_number_of_text_rows(tmp_path, blank):
    rows = [{"prompt": "a"} | blank] * 120 + [{"prompt": "b<image>", "images": ["2.png"]}]
    assert shown(tmp_path, rows) == ["a"] * 120 + ["b2"]


def test_images_are_found_after_the_nulls_of_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"prompt": "a", "image": None}] * 120 + [{"prompt": "b", "image": "2.png"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert shown(tmp_path, tmp_path / "rows.parquet") == ["a"] * 120 + ["2b"]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("a", "321a"), ("a<image>b<image>", "a32b1"), ([user(READ, IMAGE, READ, IMAGE)], "Read.32Read.1")],
)
def test_every_page_of_a_tiff_is_shown(tmp_path, prompt, text):
    Image.new("L", (3, 1)).save(tmp_path / "scan.tif", save_all=True, append_images=[Image.new("L", (2, 1))])
    assert shown(tmp_path, [{"prompt": prompt, "images": ["scan.tif", "1.png"]}]) == [text]


def test_a_jpeg_in_base64_needs_no_jfif_header(tmp_path):
    whole = encoded(Image.new("RGB", (3, 1)), "JPEG")
    bare = base64.b64encode(whole[:2] + whole[20:]).decode().rstrip("=")
    assert shown(tmp_path, [{"prompt": "a", "image": bare}]) == ["3a"]


def test_an_iphones_photo_is_read(tmp_path):
    assert shown(tmp_path, [{"prompt": "a", "image": str(FIXTURES / "photo.heic")}]) == ["64a"]
