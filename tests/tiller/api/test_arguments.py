import io
import runpy

import pytest
from PIL import ExifTags, Image

from engine.core.control import Control
from engine.core.errors import InputError
from engine.data.dataset import load_dataset
from tests.builders.text import bare_settings
from tiller.api.arguments import environment_changes, rows_as_file


def turned_photo():
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("CMYK", (8, 4), (0, 0, 0, 0)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return Image.open(file)


def images_read(rows):
    settings = bare_settings({"data.source": rows_as_file(rows), "data.holdout": 0})
    examples = load_dataset(settings.data, Control(), settings.method).train.examples
    loaded = [examples.load_images(examples[index]) for index in range(examples.size)]
    return [[(image.size, image.getpixel((0, 0))) for image in own] for own in loaded]


@pytest.mark.parametrize("form", ["list", "parts", "Dataset", "undecoded"])
def test_pil_images_are_read_as_they_look(form):
    import datasets

    pictures = [Image.new("RGB", (2, 3), "red"), turned_photo()]
    rows = [{"prompt": "what?", "image": each, "answer": "a"} for each in pictures]
    if form == "parts":
        contents = [[{"type": "image", "image": each}, {"type": "text", "text": "what?"}] for each in pictures]
        rows = [{"prompt": [{"role": "user", "content": each}], "answer": "a"} for each in contents]
    elif form != "list":
        rows[1]["image"] = {"bytes": pictures[1].fp.getvalue(), "path": None}
        text = datasets.Value("string")
        features = datasets.Features(prompt=text, answer=text, image=datasets.Image(decode=form == "Dataset"))
        rows = datasets.Dataset.from_list(rows, features)
    assert images_read(rows) == [[((2, 3), (255, 0, 0))], [((4, 8), (255, 255, 255))]]


def test_a_value_that_no_file_can_hold_is_named_with_its_row():
    with pytest.raises(InputError, match=r"row 2: .* \(it has a set\)"):
        rows_as_file([{"prompt": "a"}, {"prompt": {"b"}}])


NOTES = []


def note(text):
    NOTES.append(text)


class Notebook:
    def get_reward(self):
        return len(NOTES)


def test_tools_and_an_environment_are_stored_in_one_file(tmp_path):
    changes = environment_changes(["python", note], Notebook, tmp_path)
    assert (changes["environment.name"], changes["environment.tools"]) == ("Notebook", ["python", "note"])
    stored = runpy.run_path(changes["environment.file"])
    stored["note"]("a")
    assert stored["Notebook"]().get_reward() == 1
    with pytest.raises(InputError, match="give the class itself"):
        environment_changes(None, Notebook(), tmp_path)
