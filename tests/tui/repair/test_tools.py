"""Finding a fault and mending it, by keyboard."""

import base64
import json

import pytest

from sessions.diagnoses.findings import overall_pass_at_1
from sessions.store.home import find_session
from sessions.store.session import Session
from tests.builders.sessions import LENGTH
from tests.builders.text import VOWELS, new_session, write_project
from tests.builders.vision import write_vision_project
from tests.tui.driving import keys_to_open, screen_text, using
from tui.repair.diagnoses import _table


@pytest.mark.slow
async def test_a_hacked_reward_is_found_mended_and_forked_from(tiller):
    async with using(size=(100, 30)) as user:
        await user.press(*keys_to_open("reward-hacking"), "enter")
        await user.trains_to(30)
        await user.sees("✓ finished", "Training reward rises while the held-out figure falls.")
        await user.press("exclamation_mark")
        await user.sees("pass@1 (exact_match) from 0.3", "Mend the reward")
        await user.press("escape", "tab", "tab", *["left"] * 10)
        await user.sees("step 40 ·", "held", "[cut]")
        await user.press(
            *["left"] * 13, "enter", "e", *["down"] * 4, "end", ")", "home", *["right"] * 8, *"abs(", "ctrl+g"
        )
        await user.sees("all 60 steps", "of 1920 groups change their best completion", "★")
        await user.press("f")
        await user.sees("rewards v1 and your edit")
        await user.press("enter")
        await user.sees("fork-1", "rewards v2")
        await user.trains_to(36)
        await user.sees("step 60/60", "✓ finished")
        assert "Press !" not in screen_text(user.app)
        await user.press("v")
        await user.sees("1 reward-hacking-1", "2 reward-hacking-1-fork-1", "held-out pass@1", "0.59 → 0.00")
        await user.press("escape", "x")
        await user.sees("Why did it learn that?")
        await user.press("escape", "p")
        await user.sees("fork of  reward-hacking-1 at step 12")
    parent, fork = find_session("reward-hacking-1"), find_session("reward-hacking-1-fork-1")
    assert (fork.fork_point[1], parent.revision.reward_version, parent.steps_done) == (12, 1, 60)
    start, *_, ruined = map(overall_pass_at_1, parent.evaluations.rows())
    assert ruined < 0.02 < start < overall_pass_at_1(fork.evaluations.last())


@pytest.mark.slow
async def test_searching_previewing_and_trying_leave_the_next_steps_as_they_were(tiller, tmp_path, chat_model):
    noisy = "import random\ndef vowels(response, truth): return random.random() + len(response)"
    straight, looked_at = (new_session(tmp_path / name, chat_model, {"train.pause_every": 2}, noisy) for name in "ab")
    tiller("resume", straight.folder)
    async with using(looked_at, train=True) as user:
        await user.sees("‖ paused  step 2/4")
        await user.press("slash", *"say")
        await user.sees("16 found")
        await user.press("escape", "e", "shift+tab", *"-1", "ctrl+g")
        await user.sees("4 of 4 groups change their best completion", "16 of 16 advantages")
        await user.press("escape", "escape", "escape", "r", "t", *"say 1?", "enter")
        await user.sees("now, at step 2", "at the start")
        await user.press("escape", "space")
        await user.sees("✓ finished")
    assert tiller.history(looked_at.folder) == tiller.history(straight.folder)


@pytest.mark.slow
async def test_a_search_leads_to_its_rollout_and_follows_its_prompt(written):
    async with using(written) as user:
        await user.sees("step 3")
        await user.press("slash", *"is:")
        await user.sees("write is:cut or is:tied")
        await user.press(*["backspace"] * 3, *"bb")
        await user.sees("2 found", "Say a. → bbb")
        await user.press("enter")
        await user.sees("step 1 · group 1/2", "held", "←→ 2/3")
        await user.press("w")
        await user.sees("same:1-0", "6 found", "Say a. → ab")
        await user.press("pagedown", "enter")
        await user.sees("step 2 · group 2/2", "←→ 3/3")


async def test_a_long_list_grows_as_it_is_gone_through(written, monkeypatch):
    monkeypatch.setattr("tui.repair.browser._PAGE", 4)
    async with using(written) as user:
        await user.sees("step 3")
        await user.press("slash")
        await user.sees("4 so far")
        for count in ("7 so far", "10 so far", "13 so far", "15 found"):
            await user.press("pagedown")
            await user.sees(count)


async def test_the_curves_cursor_moves_the_rollouts_by_key_and_by_click(written):
    async with using(written) as user:
        await user.sees("step 3", "reward 3")
        await user.press("tab", "left", "left")
        await user.sees("Rollouts · step 1", "reward 1", "┊")
        await user.pilot.click("CurvesPane CurvePlot", offset=(53, 2))
        await user.sees("Rollouts · step 2")


@pytest.mark.slow
async def test_a_completion_is_shown_token_by_token_and_copied(tiller, tmp_path, chat_model, monkeypatch):
    code = "def vowels(response, truth):\n    print('[/b] length', len(response))\n    return 1"
    tiller("run", write_project(tmp_path, chat_model, {"train.steps": 1}, code), "--dir", tmp_path / "run")
    session, sent = Session(tmp_path / "run"), []
    group = session.groups(1)[0]
    async with using(session) as user:
        await user.sees("step 1")
        monkeypatch.setattr(user.app._driver, "write", sent.append)
        await user.press("i", "right", "y")
        completion = group.rollouts[1].completion
        await user.sees(group.model_input, "least likely", f"printed: [/b] length {len(completion)}", "clipboard")
        assert any("9e1c1c" in str(span.style) for span in user.app.screen.text.content.spans)
    assert f"\x1b]52;c;{base64.b64encode(completion.encode()).decode()}\a" in sent


@pytest.mark.slow
async def test_an_edit_does_not_pass_for_progress_and_can_be_taken_back(tiller, tmp_path, chat_model):
    session = new_session(tmp_path / "project", chat_model, {"train.steps": 2})
    tiller("resume", session.folder)
    tiller("resume", session.folder, set=["train.steps=3", "rewards.vowels.weight=100"])
    scored = [row["reward"] for row in session.metrics.rows()]
    async with using(session) as user:
        await user.sees("r redraw")
        await user.press("r")
        await user.sees("reward (v2)", "r as scored")
        redrawn = user.app.workbench.curves._redrawn
        await user.until(lambda: redrawn.job.is_done)
        assert list(redrawn.series()["reward"].values) == pytest.approx([100 * scored[0], 100 * scored[1], scored[2]])
        assert list(redrawn.series()["evaluation"].steps) == [3]
        await user.press("h")
        await user.sees("› v1", "-weight = 1.0", "+weight = 100.0")
        await user.press("enter")
        await user.sees("0 of 6 groups change")
        await user.press("ctrl+s")
        await user.sees("rewards v3", "reward (v3)")
    assert (session.settings.rewards[0].weight, [row["reward"] for row in session.metrics.rows()]) == (1, scored)


@pytest.mark.slow
async def test_a_fork_takes_a_checkpoint_rewards_and_settings_and_leaves_its_parent_whole(tiller, tmp_path, chat_model):
    parent = new_session(tmp_path / "project", chat_model)
    tiller("resume", parent.folder)
    before = tiller.history(parent.folder)
    async with using(parent) as user:
        await user.sees("step 4")
        await user.press("left_square_bracket", "f", "e")
        await user.sees("def vowels")
        user.app.screen.query_one("TextArea").text = LENGTH
        await user.press("ctrl+s", "s")
        await user.fills({"seed": "7", "lora.rank": "9"})
        await user.press("enter", "escape")
        await user.sees("and your edit", "seed = 7", "Escape again")
        await user.press("enter")
        await user.sees("run-fork-1", "✓ finished", "rewards v2")
    fork = find_session("run-fork-1")
    assert (fork.fork_point[1], fork.settings.seed, fork.reward_code()) == (2, 7, {"rewards.py": LENGTH})
    assert tiller.history(fork.folder)[0][:2] == before[0][:2]
    assert (tiller.history(parent.folder), parent.reward_code()) == (before, {"rewards.py": VOWELS})


@pytest.mark.slow
async def test_a_stored_vision_run_is_tried_on_an_image_without_training(tiller, tmp_path, vision_model):
    tiller("run", write_vision_project(tmp_path, vision_model), "--dir", tmp_path / "run")
    session = Session(tmp_path / "run")
    journal = json.dumps(session.entries)
    async with using(session) as user:
        await user.sees("✓ finished")
        await user.press("t", "tab", *"none.png", "enter")
        await user.sees("cannot be tried", "none.png")
        user.app.screen.query("Input")[1].value = str(tmp_path / "images/0.png")
        await user.press("enter")
        await user.sees("now, at step 2")
        now, at_start = user.app.followed.answered.rollouts
        assert now.logprobs != at_start.logprobs
    assert json.dumps(session.entries) == journal


@pytest.mark.slow
async def test_a_diagnosis_shows_and_pauses(tmp_path, chat_model):
    changes = {"train.steps": 7, "train.pause_on": ["ties"]}
    session = new_session(tmp_path / "project", chat_model, changes, "def vowels(a, b): return 1")
    async with using(session, train=True) as user:
        await user.sees("‖ paused  step 5/7", "Most groups tie. 100%", "Press ! for why.")
        await user.press("exclamation_mark", "ctrl+t")
        await user.sees("大多数组得分持平", "使用更细的奖励")
        await user.press("escape", "space")
        await user.trains_to(7)


@pytest.mark.slow
async def test_a_run_is_checked_from_its_form_and_then_started():
    async with using(size=(80, 40)) as user:
        await user.press(*keys_to_open("reward-hacking"), "ctrl+g")
        await user.sees("prompt ← prompt", "⟦…the completion…⟧", "it prefers another row's answer", "on this machine")
        await user.press("enter")
        await user.sees("reward-hacking-1")


@pytest.mark.slow
async def test_a_pin_is_made_by_pointing_and_every_preview_checks_it(written):
    async with using(written) as user:
        await user.sees("step 3")
        await user.press("plus", "right", "right", "minus")
        await user.sees("That is pin 1")
        await user.press("e", "ctrl+g")
        await user.sees("Pins that do not hold: 1 of 1.", "‘c’ 1.00 should beat ‘ccc’ 3.00")
        await user.press("escape", "shift+tab", *"-1", "ctrl+g")
        await user.sees("Every pin holds")
        await user.press("escape", "escape", "escape", "asterisk")
        await user.sees("does not hold")
        await user.press("D", "y")
        await user.sees("There are no pins")


@pytest.mark.slow
async def test_a_search_is_explained_and_an_unknown_filter_refused(written):
    async with using(written) as user:
        await user.sees("step 3")
        await user.press("slash", *"vowel:>1")
        await user.sees("no such filter (nearest: vowels)")
        await user.press("ctrl+u", *"ccc", "ctrl+g")
        await user.sees("share with ccc", "vowels pays most for it")


@pytest.mark.slow
async def test_held_out_prompts_are_followed_and_the_palette_evaluates_exports_and_chats(tiller, tmp_path):
    tiller("run", "reward-hacking", "--name", "hack", set=["train.steps=3", "train.eval_every=0"])
    tiller("resume", set=["train.steps=24"])
    async with using(find_session("hack"), size=(120, 30)) as user:
        await user.press("H")
        await user.sees("No evaluation has kept")
        await user.press("escape", "ctrl+p", *"evaluate")
        await user.sees("held-out rows, now")
        await user.press("enter")
        await user.sees("step 24  held-out reward", "pass@1 (exact_match)")
        await user.press("s")
        await user.fills({"train.steps": "36", "train.eval_every": "36"})
        await user.press("enter")
        await user.sees("train.steps = 36")
        await user.press("space")
        await user.sees("✓ finished  step 36")
        await user.press("H")
        then, now = (
            [row["rewards"]["exact_match"] for row in tiller.json("rollouts", "hack", "--held-out", "--step", step)]
            for step in (24, 36)
        )
        right, wrong = (sum(each == pair for each in zip(then, now, strict=True)) for pair in ((0, 1), (1, 0)))
        assert wrong > right
        await user.sees(f"step 24 → 36: {right} became right, {wrong} wrong", "step 24 ", "step 36 ")
        await user.press("escape", "t", *"1+1=", "tab", "tab", "2", "enter")
        await user.sees("› 1+1=", "now, at step 36", "= exact_match")
        await user.press("escape", "ctrl+p", *"export")
        await user.sees("Write the adapter")
        await user.press("enter", "up")
        user.app.screen.query_one("Input").value = str(tmp_path / "[b].csv")
        await user.press("enter")
        await user.sees("Exported to")
    assert len((tmp_path / "[b].csv").read_text().splitlines()) == 37


def test_only_the_marker_of_an_explanations_table_is_coloured():
    _, chosen, other = _table([["phrase"], ["first"], ["second"]], 0)
    assert (chosen.markup, other.markup) == ("[bold cyan]› [/bold cyan]first ", "[bold cyan]  [/bold cyan]second")
