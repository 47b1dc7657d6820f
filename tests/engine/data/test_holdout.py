import pytest
from PIL import Image

from engine.core.errors import InputError
from engine.core.events import Notice
from engine.data.dataset import load_dataset
from engine.data.holdout import default_holdout
from engine.settings.data import DataSettings
from tests.builders.text import Recorder, write_rows


def sums(numbers):
    return [{"prompt": f"{n} + 1 =", "answer": str(n + 1)} for n in numbers]


def divided(source, **settings):
    """The prompts to train on, those held out, and what was said of them."""
    source = source if isinstance(source, list) else str(source)
    dataset = load_dataset(DataSettings.model_validate({"source": source, **settings}), control := Recorder())
    train, held_out = ([side.examples[at].prompt for at in side.indices] for side in (dataset.train, dataset.held_out))
    return train, held_out, [notice.text for notice in control.of(Notice)]


@pytest.mark.parametrize(("holdout", "held"), [(None, 20), (20, 20), (22, 20), (2, 5)])
def test_the_repeats_of_a_prompt_stay_on_one_side(tmp_path, holdout, held):
    train, held_out, _ = divided(write_rows(tmp_path / "rows.jsonl", sums(range(40)) * 5), holdout=holdout)
    assert (len(held_out), len(train)) == (held, 200 - held)
    assert set(train).isdisjoint(held_out)


def test_the_order_of_the_rows_plays_no_part(tmp_path):
    forward, backward = (write_rows(tmp_path / f"{step}.jsonl", sums(range(100))[::step]) for step in (1, -1))
    assert divided(forward)[1] == divided(backward)[1][::-1]


def test_a_slice_of_the_training_rows_leaves_training(tmp_path):
    train, held_out, said = divided(write_rows(tmp_path / "rows.jsonl", sums(range(50))), eval_split="train[:20]")
    assert train == [row["prompt"] for row in sums(range(20, 50))]
    assert held_out == [row["prompt"] for row in sums(range(20))]
    assert said == ["Rows left out of training, since their prompts are held out: 20."]


@pytest.mark.parametrize(
    "written",
    [
        "7 + 1 =",
        " 7  + 1 =\r\n",
        [{"role": "user", "content": "7 + 1 ="}],
        [{"role": "system", "content": "Add."}, {"role": "user", "content": [{"type": "text", "text": "7 + 1 ="}]}],
    ],
)
def test_what_a_test_file_has_leaves_training_however_it_is_written(tmp_path, written):
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": written, "answer": "8"}])
    train, held_out, said = divided(write_rows(tmp_path / "rows.jsonl", sums(range(10))), eval_source=str(test))
    assert (len(train), "7 + 1 =" in train, len(held_out)) == (9, False, 1)
    assert said == ["Rows left out of training, since their prompts are held out: 1."]


def test_a_test_file_that_has_every_training_prompt_is_refused(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", sums(range(10)))
    with pytest.raises(InputError, match="none is left to train on"):
        divided(rows, eval_source=str(rows))


def test_one_source_does_not_train_on_what_another_holds_out(tmp_path):
    sources = [str(write_rows(tmp_path / f"{size}.jsonl", sums(range(size)))) for size in (30, 200)]
    train, held_out, _ = divided(sources)
    assert len(held_out) == 23
    assert set(train).isdisjoint(held_out)


def test_images_count_by_their_content_and_not_by_their_names(tmp_path):
    for number in range(20):
        # They are large, and differ only in the middle.
        image = Image.new("RGB", (200, 200), "white")
        image.putpixel((100, 100), (number % 10, 0, 0))
        image.save(tmp_path / f"{number}.bmp")
    rows = [{"prompt": "Read it.", "image": f"{number}.bmp", "answer": str(number % 10)} for number in range(20)]
    data = DataSettings(source=str(write_rows(tmp_path / "rows.jsonl", rows)), holdout=6)
    dataset = load_dataset(data, Recorder())
    train, held_out = ({index % 10 for index in side.indices} for side in (dataset.train, dataset.held_out))
    assert (len(train), len(held_out), train & held_out) == (7, 3, set())


def test_rows_that_all_have_one_prompt_are_told_apart_by_their_other_columns(tmp_path):
    rows = [{"prompt": "Guess my number.", "secret": number % 20} for number in range(40)]
    dataset = load_dataset(DataSettings(source=str(write_rows(tmp_path / "rows.jsonl", rows))), Recorder())
    train, held_out = ({index % 20 for index in side.indices} for side in (dataset.train, dataset.held_out))
    assert (len(train), len(held_out), train & held_out) == (18, 2, set())


def test_the_default_size_tells_a_gain_of_a_tenth_where_the_rows_allow():
    assert [default_holdout(prompts) for prompts in (9, 200, 1000, 2000, 10**6)] == [0, 20, 200, 400, 400]
