import pytest

from tests.builders.judges import judge_changes
from tests.builders.text import new_session
from tests.tui.driving import using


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
