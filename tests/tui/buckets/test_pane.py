from tests.builders.text import new_session, write_rows
from tests.tui.driving import screen_text, using
from tui.buckets.prompts import tokens_saved

EVEN_ROWS_TIE = "def vowels(response, truth):\n    return int(truth) % 2 * sum(map(ord, response)) / 9999\n"


async def test_the_outcomes_of_the_prompts_are_shown_with_examples_as_text(tmp_path, chat_model, tiller):
    changes = {"curriculum.mode": "per-prompt", "data.holdout": 0, "train.batch_size": 6, "train.steps": 2}
    session = new_session(tmp_path, chat_model, changes, EVEN_ROWS_TIE)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"[/b]\x1b {n}", "answer": n} for n in range(40)])
    tiller("resume", session.folder)
    async with using(session) as user:
        await user.pilot.resize_terminal(160, 48)
        await user.sees("Buckets · per-prompt", r"learnable: [/b]\x1b", "out of reach: ", "unseen: ", "prompts seen")
        assert "\x1b" not in screen_text(user.app)


def test_the_tokens_saved_are_rounded_as_the_estimate_that_they_are():
    said = [tokens_saved({"tokens_saved": each}) for each in (123456, -5, None)]
    assert said == ["about 120,000 tokens saved", "no tokens saved", ""]
