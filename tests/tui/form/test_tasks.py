from sessions.new import models
from tests.builders.library import stand_in_tasks
from tests.tui.driving import screen_text, using


async def test_tasks_are_searched_mixed_and_taken_to_the_form(monkeypatch, tmp_path, chat_model):
    stand_in_tasks(monkeypatch, {"climb": 3, "coin": 1, "half": 1})
    monkeypatch.setattr(models, "this_machine", lambda: models.Machine(8 * 10**9, is_cpu=True))
    monkeypatch.chdir(tmp_path)
    async with using() as user:
        await user.sees("New run on a task")
        await user.press("up", "enter")
        await user.sees("climb 0 at level 0?", "levels: 3", "3 found")
        await user.press("tab", "x")
        await user.sees("No task matches.")
        await user.press("backspace", "h", "tab")
        await user.sees("✓ half", "half 0 at level 0?", "mixed: climb, half")
        assert "coin" not in screen_text(user.app)
        await user.press("enter")
        await user.sees("climb, half: 160 problems", "Which method?")
        await user.press("escape")
        await user.sees("mixed: climb, half")
        await user.press("enter")
        await user.sees("Which method?")
        await user.press("enter")
        await user.sees("Which model?")
        user.app.screen.query_one("Input").value = str(chat_model)
        await user.press("enter")
        await user.sees("New run · mixture")
        assert list(user.app.screen.draft.settings().data.parts()) == ["climb", "half"]
