"""Images and character edits in the rollouts pane."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from rich.console import Console

from engine.core.events import ImageShown
from engine.core.records import Group, Rollout
from engine.data.previews import preview
from engine.methods.advantages import group_advantages
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.formatting.wording import printable
from sessions.store.session import RunState, Status
from sessions.store.writer import Writer, create_session
from tests.builders.text import group_of
from tests.builders.vision import write_vision_project
from tests.tui.driving import User, screen_text, using
from tiller import cer_reward
from tui.app import TillerApp
from tui.rollouts.cards import View, draw_group
from tui.rollouts.diff import Diff, with_edits, with_marks_beneath
from tui.rollouts.picture import draw_picture

ANSWER = r"\frac{1}{4} + T"
WRITTEN = [ANSWER, r"\frac{1}{9}+T", r"\[\frac{1}{4} + T\]", "1/4 + T"]


def strokes():
    """The answer in straight lines, which unlike a font are the same in every version of Pillow."""
    image = Image.new("RGB", (200, 100), "white")
    boxes = [(38, 10, 41, 40), (15, 48, 65, 50), (25, 58, 28, 76), (25, 74, 55, 76), (45, 58, 48, 90)]
    for box in [*boxes, (85, 48, 115, 50), (99, 34, 101, 64), (135, 28, 180, 31), (156, 28, 159, 70)]:
        ImageDraw.Draw(image).rectangle(box, "black")
    return image


@pytest.fixture
def stored(tmp_path):
    session = create_session(load_settings(find_toml("latex-ocr-small")), tmp_path / "latex-ocr-small-1")
    totals, image = [cer_reward(text, ANSWER) for text in WRITTEN], ImageShown(*preview(strokes()))
    rollouts = [
        Rollout(text, [1], [-1.0], "stop", {"latex": total}, total, advantage)
        for text, total, advantage in zip(WRITTEN, totals, group_advantages(totals), strict=True)
    ]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Write the LaTeX."}]}]
    figures = {"reward": 0.7, "loss": 0.0, "grad_norm": 0.3, "tied_fraction": 0, "unscored_fraction": 0, "buckets": {}}
    with Writer(session) as writer:
        writer.keep_image(image)
        group = Group(1, 0, prompt, ANSWER, None, {}, rollouts, 1, [image.name])
        writer.append_step({"step": 1, "seconds": 9.0, **figures}, [group])
        held_out = {"reward": 0.5, "pass_at_1": {}, "reward_version": 1, "wer": 1.0, "exact_match": 0.0}
        session.evaluations.append({"step": step, "cer": 0.4 - step / 8, **held_out} for step in (0, 1))
        writer.record_status("paused", 1, Status(RunState.PAUSED))
    return session


@pytest.mark.parametrize(("keys", "size"), [("", (160, 48)), ("d", (80, 24)), ("enter", (80, 24))])
def test_an_ocr_group(snap_compare, stored, keys, size):
    async def run_before(pilot):
        await User(pilot).sees("held-out CER")
        await pilot.press(*keys.split())
        await pilot.pause(0.3)

    assert snap_compare(TillerApp(stored), terminal_size=size, run_before=run_before)


async def test_without_colour_the_edits_are_marked_and_d_turns_them_off(stored, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with using(stored) as user:
        await user.sees("+ inserted  - dropped  ^ changed", r"\frac{1}{9}·+·T", "^ - -")
        await user.press("d")
        await user.sees(r"\frac{1}{9}+T")
        assert "inserted" not in screen_text(user.app)


async def test_a_session_whose_images_are_gone_still_opens(stored):
    for path in stored.images_folder.iterdir():
        path.write_bytes(b"damaged")
    async with using(stored) as user:
        await user.sees("image's copy is missing", "adv")


@pytest.mark.slow
async def test_a_live_run_shows_its_images_and_latex_can_be_added_by_name(tmp_path, vision_model):
    toml = write_vision_project(tmp_path, vision_model, {"train.steps": 1000, "train.eval_every": 0})
    async with using(create_session(load_settings(toml), tmp_path / "run"), train=True) as user:
        await user.sees("answer 00", "inserted")
        assert any("⠀" < character <= "⣿" for character in "".join(screen_text(user.app).splitlines()[2:7]))
        await user.pauses()
        await user.press("e")
        await user.until(lambda: user.app.screen.query("#add"))
        user.app.screen.query_one("#add").focus()
        await user.press(*"latex", "enter")
        await user.sees("latex will be added")
        await user.press("ctrl+s")
        await user.sees("rewards v2")
    assert "STRUCTURES" in (tmp_path / "run/rewards/v2/rewards.py").read_text()


@pytest.mark.parametrize(
    ("written", "answer", "line", "marks"),
    [
        ("abXd!", "abcd", "abXd!", "  ^ +"),
        ("ad", "a b\nd", "a·b↵d", " ---"),
        ("利X", "利马", "利X", "  ^"),
        ("a利", "a", "a利", " ++"),
        ("a\x1b", "a", r"a\x1b", " ++++"),
        ("abd", ["zzz", "abc"], "abd", "  ^"),
        ("abc", None, "abc", ""),
    ],
)
def test_marks_stand_under_their_edits(written, answer, line, marks):
    edited = with_edits(group_of([written]).rollouts[0], answer, Diff.MARKED, printable)
    assert [each.plain for each in with_marks_beneath([edited])] == [line, marks]


def dots_of(lines):
    return sum((ord(each) - 0x2800).bit_count() for line in lines for each in line.plain if each != " ")


def test_a_hairline_survives_shrinking_wherever_it_lies(tmp_path):
    for row in range(10, 50):
        image = Image.new("L", (900, 60), 255)
        image.paste(0, (0, 0, 4, 60))
        image.paste(90, (450, row, 900, row + 1))
        image.save(path := tmp_path / f"{row}.png")
        for width, height in [(75, 14), (78, 3), (120, 8)]:
            assert dots_of(draw_picture(path, width, height, True)) >= width, (row, width)


def test_a_long_line_is_broken_into_strips_when_there_is_room(tmp_path):
    image = Image.new("RGB", (1600, 100), "white")
    for left in range(0, 1600, 200):
        image.paste(strokes(), (left, 0))
    image.save(path := tmp_path / "long.png")
    assert [len(draw_picture(path, 78, height, True)) for height in (3, 15)] == [2, 15]


def test_light_writing_on_dark_paper_is_drawn_as_dark_on_light_is(tmp_path):
    strokes().save(tmp_path / "dark.png")
    strokes().point(lambda value: 255 - value).save(tmp_path / "light.png")
    assert draw_picture(tmp_path / "light.png", 40, 8, True) == draw_picture(tmp_path / "dark.png", 40, 8, True)


def test_a_photograph_is_drawn_in_colour_or_dithered(tmp_path):
    ramp = np.linspace(0, 255, 64, dtype=np.uint8)
    Image.fromarray(np.dstack([*np.meshgrid(ramp, ramp), np.zeros((64, 64), np.uint8)])).save(tmp_path / "a.png")
    coloured, plain = (draw_picture(tmp_path / "a.png", 20, 10, in_colour) for in_colour in (True, False))
    assert [line.plain for line in coloured] == ["▀" * 20] * 10
    assert coloured[0].spans[-1].style.color.triplet.red > 240
    assert dots_of(plain[5:]) > 1.5 * dots_of(plain[:5])


@pytest.mark.parametrize("shape", [(1, 1), (2000, 3), (3, 2000), (900, 60), (300, 300)])
@pytest.mark.parametrize("count", [1, 5])
def test_a_group_fits_its_pane_whatever_its_images(tmp_path, shape, count):
    strokes().resize(shape).save(path := tmp_path / "a.png")
    group = group_of(["x" * 90, "利马" * 30], "answer " * 20, "prompt " * 30)
    for width, height in [(78, 13), (40, 8), (136, 30)]:
        for diff in Diff:
            lines = draw_group(Console(), group, 0, width, height, View([path] * count, diff)).split("\n")
            assert len(lines) <= height
            assert max(line.cell_len for line in lines) <= width
