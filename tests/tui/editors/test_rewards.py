import contextlib
import sys

import pytest
from textual.widgets import TextArea

from tests.builders.judges import judge_changes
from tests.builders.text import VOWELS, new_session
from tests.tui.driving import screen_text, using

SEVEN = "def vowels(response, truth):\n    return 7\n"


@pytest.mark.slow
async def test_a_reason_is_shown_and_the_rubric_is_previewed_and_edited(tiller, tmp_path, chat_model, endpoint):
    changes = judge_changes(url=endpoint.url, rubric="is it good?\nbe strict.") | {"rewards.vowels": None}
    session = new_session(tmp_path / "project", chat_model, changes | {"train.steps": 2, "curriculum": None})
    tiller("resume", session.folder)
    paid = len(endpoint.bodies)
    async with using(session, size=(100, 40)) as user:
        await user.sees("Rollouts")
        await user.press("i")
        await user.sees(" vowel")
        await user.press("escape", "e")
        await user.sees("is it good?", "be strict.", "some/judge", endpoint.url)
        assert len(endpoint.bodies) == paid
        await user.press(*"so ", "ctrl+g")
        await user.sees("all 2 steps")
        previewed = len(endpoint.bodies)
        await user.press("ctrl+s")
        await user.until(lambda: session.revision.reward_version == 2)
    assert session.settings.rewards[0].rubric == "so is it good?\nbe strict."
    assert len(endpoint.bodies) == previewed > paid


@pytest.mark.slow
async def test_a_change_to_the_original_is_offered(session):
    async with using(session) as user:
        (session.folder.parent / "rewards.py").write_text(SEVEN)
        await user.sees("rewards.py changed on disk")
        assert session.reward_code() == {"rewards.py": VOWELS}
        await user.press("e")
        await user.sees("return 7", "new content")
        await user.press("ctrl+s")
        await user.sees("rewards v2")
        await user.until(lambda: "changed on disk" not in screen_text(user.app))
        await user.press("full_stop")
        await user.trains_to(1)
    assert session.metrics.last()["reward"] == 7


async def test_a_change_to_the_original_can_be_declined(session):
    (session.folder.parent / "rewards.py").write_text("half written (")
    async with using(session) as user:
        await user.press("e", "ctrl+r", "shift+tab", "2", "ctrl+s")
        await user.sees("rewards v2")
        await user.until(lambda: "changed on disk" not in screen_text(user.app))
    assert (session.reward_code(), session.settings.rewards[0].weight) == ({"rewards.py": VOWELS}, 2)


async def test_editing_in_the_users_editor(session, monkeypatch, tmp_path):
    (tmp_path / "editor.py").write_text(f"import sys; open(sys.argv[1], 'w').write({SEVEN!r})")
    async with using(session) as user:
        monkeypatch.setattr(user.app, "suspend", contextlib.nullcontext)
        monkeypatch.setenv("EDITOR", "no-such-editor")
        await user.press("e", "ctrl+o")
        await user.sees("Check $EDITOR")
        monkeypatch.setenv("EDITOR", f"{sys.executable} {tmp_path / 'editor.py'}")
        await user.press("ctrl+o")
        await user.sees("rewards v2")
    assert session.reward_code() == {"rewards.py": SEVEN}
    assert (session.folder.parent / "rewards.py").read_text() == VOWELS


@pytest.mark.slow
async def test_rewards_can_be_added_and_removed(tmp_path, chat_model):
    session = new_session(tmp_path / "project", chat_model, {"rewards": [{"name": "cer"}]})
    async with using(session) as user:
        await user.press("e", *"remove", "shift+tab", *"regex", "enter", "tab", *"[a-c]", *["shift+tab"] * 3)
        await user.press(*"mine", "enter")
        await user.sees("def mine(")
        user.app.screen.query_one(TextArea).text = "def mine(a, b): return 3"
        await user.press("ctrl+s")
        await user.sees("rewards v2")
        await user.press("full_stop")
        await user.trains_to(1)
    assert session.settings.rewards[0].pattern == "[a-c]"
    assert list(session.metrics.last()["rewards"]) == ["regex", "mine"]
    assert session.metrics.last()["rewards"]["mine"] == 3


async def test_typing_is_not_lost_to_one_escape_or_to_a_refusal(session):
    async with using(session) as user:
        await user.press("e", *"oops", "escape")
        await user.sees("not applied", "oops")
        await user.press("ctrl+s")
        await user.sees("NameError", "oops")
        await user.press("escape")
        await user.sees("Rollouts", "○ ready", "rewards v1")


@pytest.mark.slow
async def test_a_failing_reward_shows_its_cause_and_is_mended_in_place(tmp_path, chat_model):
    session = new_session(tmp_path / "project", chat_model, reward_code="def vowels(a, b): return {}['[/x]']")
    async with using(session, train=True) as user:
        await user.sees("‖ paused", "KeyError: '[/x]'")
        await user.press("e")
        user.app.screen.query_one(TextArea).text = VOWELS
        await user.press("ctrl+s")
        await user.sees("rewards v2")
        await user.press("space")
        await user.sees("✓ finished", "step 4/4")
