"""Disco103, the lab and sweeps, in the app."""

import pytest
from textual.widgets import TextArea

from engine.settings.loading import load_settings
from sessions.store.home import find_run, find_session
from sessions.store.writer import create_session
from tests.builders.agents import write_disco_project
from tests.builders.text import write_project
from tests.tui.driving import keys_to_open, pressing, screen_text, using
from tui.app import TillerApp
from tui.rollouts.episode_cards import draw_cart


def test_the_cart_is_drawn_where_it_is_and_its_pole_leans_its_way():
    def middle(line):
        marks = [index for index, mark in enumerate(line.plain) if mark not in " ⣀"]
        return (marks[0] + marks[-1]) / 2

    left, right = (draw_cart([position, 0, angle, 0], 30, 6) for position, angle in [(-1.2, 0.2), (2.4, -0.2)])
    assert (middle(left[-1]), middle(right[-1])) == (pytest.approx(8, abs=1), pytest.approx(27, abs=1))
    assert middle(left[1]) > middle(left[-1]) + 2
    assert middle(right[1]) < middle(right[-1]) - 2


@pytest.mark.slow
async def test_an_agent_is_watched_paused_shaped_and_carried_on(tmp_path):
    toml = write_disco_project(tmp_path, {"train.steps": 100_000, "train.checkpoint_every": 0, "train.eval_every": 0})
    session = create_session(load_settings(toml), tmp_path / "run")
    async with using(session, train=True) as user:
        await user.sees("Episodes", "1 · return", "2 · return", "Actions", "←", "next π", "episode return")
        paused_at = await user.pauses()
        assert "Buckets" not in screen_text(user.app)
        await user.press("e", *"mine", "enter")
        await user.sees("def mine(observation")
        user.app.screen.query_one(TextArea).text = "def mine(observation, action, reward): return 3 * reward"
        await user.press("ctrl+s")
        await user.sees("rewards v2")
        await user.press("full_stop")
        await user.sees(f"Episodes · step {paused_at + 1}", "trained on 24")
        await user.press("enter")
        await user.sees(
            f"{session.groups(paused_at + 1)[0].rollouts[0].details['observations'][0][0]:+z.2f}",
            "position  velocity",
            "  +1",
        )


@pytest.mark.slow
async def test_the_lab_is_stepped_through_and_edited():
    async with using() as user:
        await user.press(*keys_to_open("gspo-lab"), "enter")
        for updates in range(4):
            await user.sees("‖ paused", f"Updates made: {updates}.")
            await user.press(*["space"] * (updates < 3))
        await user.sees("✕", "──○─", "1.256 flat", "0.141421", "[0.80, 1.20]")
        await user.press("s")
        await user.fills({"method.epsilon": ".4"})
        await user.press("enter")
        await user.sees("method.epsilon = 0.4")
        await user.press("space")
        await user.sees("Updates made: 4.", "[0.60, 1.40]", "1.331")


@pytest.mark.slow
async def test_a_sweep_goes_from_run_to_run_and_is_compared(tmp_path, chat_model):
    changes = {"sweep.curriculum.mode": ["target-only", "uniform"], "train.success": "vowels"}
    toml = write_project(tmp_path / "project", chat_model, changes)
    (tmp_path / "home/presets").mkdir(parents=True)
    for file in toml.parent.iterdir():
        file.rename(tmp_path / "home/presets" / file.name.replace(toml.stem, "mine"))
    async with using() as user:
        await user.press(*keys_to_open("mine"), "enter", "ctrl+s")
        await user.sees("mine-1/uniform", "Every run of the sweep is finished")
        await user.press("v")
        await user.sees("1 target-only", "2 uniform", "pass@1 x", "on 4 paired rows")
        await user.press("pagedown")
        await user.sees("usage y", "100%")
        await user.press("c", "ctrl+t")
        await user.sees("使用率 y")
    assert [session.steps_done for session in find_run("mine-1").sessions] == [4, 4]


@pytest.mark.slow
async def test_marked_sessions_are_compared(tiller):
    for epsilon in (0.1, 0.2, 0.3):
        tiller("run", "gspo-lab", set=[f"method.epsilon={epsilon}"])
    async with using() as user:
        await user.press("m", "down", "down", "v")
        await user.sees("1 epsilon=0.3", "2 epsilon=0.1")
        assert "epsilon=0.2" not in screen_text(user.app)


@pytest.mark.slow
@pytest.mark.parametrize(("language", "size"), [("zh", (80, 24)), ("en", (140, 40))])
def test_the_lab_with_flat_responses(snap_compare, tiller, monkeypatch, language, size):
    monkeypatch.setattr("tui.followed_run.FollowedRun.seconds_per_step", None)
    tiller("run", "gspo-lab")
    app = TillerApp(find_session("gspo-lab-1"), language=language)
    assert snap_compare(app, terminal_size=size, run_before=pressing(once="1.256"))
