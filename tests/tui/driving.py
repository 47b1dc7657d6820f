"""Drives the app by keyboard and reads its screen."""

import time
from contextlib import asynccontextmanager

from textual.events import Paste

from presets import all_presets, by_purpose
from tui.app import TillerApp


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert not self.app.return_code, "the app crashed"
            assert time.monotonic() < deadline, screen_text(self.app)
            await self.pilot.pause(0.03)

    async def sees(self, *texts):
        await self.until(lambda: all(text in screen_text(self.app) for text in texts))

    async def trains_to(self, step):
        # A session that was just chosen opens with the next frame.
        await self.until(lambda: self.app.followed and self.app.followed.steps_done >= step)

    async def goes_to(self, key):
        """In the form, by its filter."""
        await self.press("ctrl+f", *key, "enter", "escape")
        assert self.app.screen.key == key

    async def fills(self, texts):
        for key, text in texts.items():
            await self.goes_to(key)
            if len(text) > 8:
                self.app.post_message(Paste(text))
                await self.pilot.pause()
            else:
                await self.press(*text)

    async def pauses(self):
        await self.press("space")
        await self.sees("‖ paused")
        return self.app.followed.session.steps_done

    async def quits(self):
        await self.press("q", *["y"] * self.app.followed.is_attached)
        await self.until(lambda: self.app.return_code is not None)


@asynccontextmanager
async def using(session=None, train=False, size=(80, 24)):
    app = TillerApp(session, train)
    try:
        async with app.run_test(size=size) as pilot:
            yield User(pilot)
    finally:
        if app.followed:
            app.followed.close()


def keys_to_open(preset):
    return [*["down"] * [each.name for each in by_purpose(all_presets())].index(preset), "enter"]


def pressing(*keys, once="? help"):
    async def run_before(pilot):
        await User(pilot).sees(once)
        await pilot.press(*keys)
        for field in pilot.app.screen.query("Input, TextArea"):
            field.cursor_blink = False
        await pilot.pause(0.3)

    return run_before
