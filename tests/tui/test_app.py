import asyncio
import re
import shutil

import pytest
from textual.events import Key

from sessions.link.messages import Stop
from sessions.running.runner import Runner
from sessions.store.home import find_session
from sessions.store.session import RunState
from tests.builders.text import new_session, write_rows
from tests.tui.driving import screen_text, using


async def test_start_pause_edit_continue_quit_and_resume():
    async with using() as user:
        await user.sees("Presets", "Preview · addition", "First steps")
        await user.press("enter")
        await user.sees("New run · addition")
        await user.press("enter")
        await user.sees("● training", "adv", "exact", "3+1")
        paused_at = await user.pauses()
        await user.press("e")
        await user.sees("def near_miss")
        await user.press("down", "down", "end", *"oops", "ctrl+s")
        await user.sees("SyntaxError", "not applied")
        await user.press(*["backspace"] * 4, *"#ok", "shift+tab", *"0.5", "ctrl+s")
        await user.sees("rewards v2", f"From step {paused_at + 1}", "│ edit")
        await user.press("full_stop")
        await user.sees(f"‖ paused  step {paused_at + 1}/")
        await user.press("space")
        await user.trains_to(paused_at + 2)
        await user.quits()
    session = find_session("addition-1")
    saved = session.steps_done
    assert (session.status().state, session.checkpoints.steps()[-1]) == (RunState.STOPPED, saved)
    assert [row["reward_version"] for row in session.metrics.rows()] == [1] * paused_at + [2] * (saved - paused_at)
    assert session.settings.rewards[1].weight == 0.5
    assert ":#ok" in session.reward_code()["addition.py"]

    async with using() as user:
        await user.sees(f"stopped at step {saved}")
        await user.press("enter")
        await user.trains_to(saved + 1)
    steps = [row["step"] for row in session.metrics.rows()]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.slow
async def test_stepping_back_holds_a_group_while_training_goes_on(session):
    async with using(session, train=True) as user:
        await user.trains_to(3)
        await user.sees("following")
        await user.press("g", "down", "down")
        await user.sees("step 2 · group 1/2", "held")
        await user.trains_to(user.app.followed.steps_done + 3)
        await user.press("up")
        await user.sees("step 1 · group 2/2")
        await user.press("right_square_bracket", "enter")
        await user.sees("Step 2 · group 2", session.groups(2)[1].prompt, f"answer: {session.groups(2)[1].answer}")
        await user.press("escape", "l")
        await user.sees("following")
        assert user.app.workbench.rollouts.cursor.group.step > 3


@pytest.mark.slow
async def test_live_settings_are_checked_as_typed_and_applied(session):
    async with using(session, train=True) as user:
        await user.trains_to(1)
        paused_at = await user.pauses()
        await user.press("s", *"-1")
        await user.sees("train.learning_rate: should be greater than or equal to 0")
        await user.press("backspace", "backspace", *"5e-4")
        await user.fills({"method.temperature": ".5"})
        await user.press("enter")
        await user.sees("method.temperature = 0.5")
        await user.press("full_stop")
        await user.trains_to(paused_at + 1)
    assert [row["learning_rate"] for row in session.metrics.rows()][-2:] == [1e-3, 5e-4]


@pytest.mark.slow
async def test_a_preset_that_cannot_load_says_why_and_leaves_no_session(monkeypatch, tiller, tmp_path):
    monkeypatch.setattr("presets._BUNDLED", tmp_path / "nowhere")
    async with using() as user:
        await user.press("enter", "enter")
        await user.sees("model.name:", "no sessions")
        await user.pilot.pause(0.3)
        assert "model.name:" in str(user.app.workbench.preview.text.content)
        await user.press("down")
        await user.sees("Preview · addition-arms")
    assert tiller.json("list") == []


async def test_a_stored_session_that_cannot_load_is_kept(session):
    (session.folder.parent / "rows.jsonl").unlink()
    async with using(session, train=True) as user:
        await user.sees("✗ failed", "exist")
    assert session.toml_path.exists()


@pytest.mark.slow
async def test_open_follows_a_run_that_another_writer_holds(session):
    runner = Runner(session, attended=False)
    runner.start()
    try:
        async with using(session) as user:
            await user.sees("Watching a run in another process", "adv")
            await user.trains_to(user.app.followed.steps_done + 2)
            await user.press("space", "e")
            runner.send(Stop())
            await user.sees("■ stopped")
            assert not user.app.followed.has_run
    finally:
        runner.send(Stop())
        runner.wait()


@pytest.mark.slow
async def test_hostile_text_is_shown_as_text(tmp_path, chat_model, tiller):
    session, text = new_session(tmp_path / "[b]", chat_model, {"train.steps": 1}), "[/b]\x1b[2J你好"
    write_rows(session.folder.parent / "rows.jsonl", [{"prompt": text, "answer": text * 40, "bucket": text}] * 6)
    tiller("resume", session.folder)
    async with using(session) as user:
        for keys, size in (([], (160, 48)), (["enter"], (80, 24)), (["escape"], (80, 24)), (["z"], (50, 18))):
            await user.pilot.resize_terminal(*size)
            await user.press(*keys)
            await user.sees(r"[/b]\x1b[2J")
            assert "\x1b" not in screen_text(user.app)
        await user.pilot.resize_terminal(20, 6)
        await user.sees("finished")


@pytest.mark.slow
async def test_help_the_palette_and_every_curve(session, tiller):
    tiller("resume", session.folder, set=["train.steps=2", "train.eval_every=1", "method.beta=0.04"])
    async with using(session) as user:
        for title in ("KL", "entropy", "gradient norm", "loss"):
            await user.until(lambda title=title: user.app.action_next_curves() or title in screen_text(user.app))
        await user.press("question_mark")
        await user.sees("Train one step")
        await user.press("escape", "ctrl+p", *"edit set")
        await user.sees("Change the learning rate")
        await user.press("enter")
        await user.sees("Live settings")


async def test_a_session_removed_under_the_app(session):
    async with using(session) as user:
        await user.sees("○ ready")
        shutil.rmtree(session.folder)
        user.app.workbench.curves.on_resize()
        await user.sees("no sessions")
        # The length of the path decides where the message wraps.
        await user.until(lambda: re.search(r"is\W+not\W+a\W+session", screen_text(user.app)))


async def test_a_frame_that_falls_due_while_the_app_closes_is_dropped(monkeypatch):
    async with using() as user:
        close_all = user.app._close_all

        async def slowly():
            await close_all()
            await asyncio.sleep(0.3)

        monkeypatch.setattr(user.app, "_close_all", slowly)
    assert not user.app.return_code


async def test_a_key_waits_for_what_was_typed_before_it_in_a_burst(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "b1.csv", "b2.csv"):
        (tmp_path / name).write_text("prompt,answer\n" + "".join(f"say {n},{n}\n" for n in range(9)))
    async with using() as user:
        await user.press("n")
        await user.sees("Which data?", "a.csv")
        for key in (Key("b", "b"), Key("down", None), Key("enter", "\r")):
            user.app.post_message(key)
        await user.sees("9 rows")
        assert "b2.csv: 9 rows" in screen_text(user.app)
