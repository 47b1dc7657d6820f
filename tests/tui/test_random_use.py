"""Whatever is pressed, at whatever size, the app stays up."""

import random

import pytest
from textual.events import Key

from benchmarks.terminal import TILLER
from tests.builders.marks import slow_after
from tests.tui.driving import using

# Those that quit, or hand the terminal to another program, are left out.
KEYS = [
    *("up", "down", "left", "right", "pageup", "pagedown", "home", "end", "tab", "shift+tab", "enter", "escape"),
    *("escape", "ctrl+s", "ctrl+n", "backspace", "slash", "question_mark", "exclamation_mark", "left_square_bracket"),
    *("plus", "minus", "asterisk", "ctrl+f", "ctrl+g"),
    *"aefgilmnoprstvxzHNRS123",
]
SIZES = [(20, 6), (8, 3), (40, 12), (80, 24), (160, 48), (200, 7), (24, 60)]


async def hurry(user, *keys):
    """All at once, as a slow connection delivers them."""
    for key in keys:
        user.app.post_message(Key(key, key if len(key) == 1 else None))
    await user.pilot.pause()


@pytest.mark.parametrize("seed", slow_after(1, range(3)))
async def test_random_keys_and_resizes(written, seed, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Random keys may spell a name to look up.
    draws = random.Random(seed)
    async with using(written, size=draws.choice(SIZES)) as user:
        for _ in range(40 if seed else 8):
            if draws.random() < 0.2:
                await user.pilot.resize_terminal(*draws.choice(SIZES))
            await hurry(user, *draws.choices(KEYS, k=draws.randint(1, 4)))
            assert user.app.return_code is None


async def test_paging_through_the_library_in_a_tiny_window():
    async with using(size=(20, 4)) as user:
        await user.press("pagedown", "pagedown", "end", "pagedown", "pageup", "home", "pageup")
        assert user.app.return_code is None


async def test_applying_twice_closes_one_screen(written):
    async with using(written) as user:
        await user.press("s")
        await hurry(user, "enter", "ctrl+s", "ctrl+s")
        await user.until(lambda: len(user.app.screen_stack) <= 2)
        assert user.app.return_code is None


@pytest.mark.slow
def test_the_app_is_drawn_on_the_terminal_though_errors_go_to_a_file(terminal, tmp_path):
    terminal("sh", "-c", 'exec "$@" 2> "$0"', tmp_path / "errors.txt", *TILLER).sees("Presets")
    assert "Presets" not in (tmp_path / "errors.txt").read_text()
