"""How episodes of several turns are shown."""

from dataclasses import replace

import pytest
from rich.console import Console
from textual.widgets import TextArea

from engine.methods.metrics import rollout_metrics
from engine.settings.loading import load_settings
from sessions.rollouts.reward_versions import versions_of
from sessions.store.writer import create_session
from tests.builders.episodes import ECHO, write_episodes
from tests.builders.text import project_settings
from tests.builders.transcripts import episode, played_group, played_session, result, said
from tests.tui.driving import screen_text, using
from tui.form.draft import Draft
from tui.form.rows import View
from tui.history import History
from tui.rollouts.cards import View as CardView
from tui.rollouts.cards import draw_group
from tui.rollouts.inspector import _shaded
from tui.rollouts.transcript import to_fit


def drawn(group, width, height):
    lines = draw_group(Console(), group, 0, width, height, CardView()).split()
    assert len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    return "\n".join(line.plain for line in lines)


def test_cards_are_transcripts_side_by_side():
    lines = drawn(played_group(), 160, 20).splitlines()
    assert [cell.strip() for cell in lines[2][1:].split("│")][:3] == [
        *("Sum. » add(a=1, b=2) ← 3", "» add(a=1, b=2)", "<tool_call>{ ✗ not JSON")
    ]
    text = "\n".join(lines)
    assert all(part in text for part in ("✗ no such word", "[turn limit]", "[bold red]markup[/] \\x1b[2J↵", "Odd"))


def test_a_card_runs_its_turns_together_only_when_they_would_not_fit():
    rollout = played_group().rollouts[0]
    assert [to_fit(rollout, 30, height).plain for height in (2, 1)] == [
        *("Sum. » add(a=1, b=2) ← 3\nIt is 3", "Sum. » add(a=1, b=2) ← 3 · It is 3")
    ]


def test_a_small_pane_has_a_line_for_each_episode():
    assert "Sum. » add(a=1, b=2) ← 3 · It is 3" in drawn(played_group(), 78, 5)


def test_an_episode_is_shown_while_it_is_written_and_counts_only_the_models_tokens():
    turns = said("50"), {"role": "user", "content": "lower"}, said("2")
    waiting = episode(said("", ("add", {})), result("add", "3"), said(""), finish=None)
    text = drawn(replace(played_group(), rollouts=[episode(*turns, finish=None), waiting]), 80, 20)
    assert all(part in text for part in ("writing 3", "50 ← lower", "2▌", "» add() ← 3"))
    assert "(empty)" not in text


def test_the_environments_tokens_are_set_apart_and_have_no_probability():
    shown = _shaded(episode(said("50"), {"role": "user", "content": "lower"}, said("2"))).plain.splitlines()
    assert shown[0] == "50⟨lower⟩2"
    assert shown[1].endswith("⟨from the environment, not trained: 1 tokens⟩")
    assert shown[2] == "least likely ‘5’ 36.8%  ‘0’ 36.8%  ‘2’ 36.8%"


def test_curves_of_calls_appear_only_once_there_are_calls():
    history, game = History(), replace(played_group(), rollouts=[episode(said("50"), reward=1.0)])
    assert "turns" not in history.curves(None)
    history.add_step({"step": 1, **rollout_metrics([game])})
    assert {"turns", "tool_calls"} & set(history.curves(None)) == {"turns"}
    history.add_step({"step": 2, **rollout_metrics([played_group()])})
    assert history.curves(None)[1:4] == ["turns", "tool_calls", "tool_errors"]


@pytest.mark.slow
async def test_a_stored_episode_is_inspected_and_searched(tmp_path, chat_model):
    async with using(played_session(tmp_path / "project", chat_model), size=(120, 40)) as user:
        await user.sees("✗ no such word")
        await user.press("enter")
        await user.sees("tools: add, look", "turns: 2, the model's tokens:", "stopped at the turn limit")
        await user.press("end")
        await user.sees("(980,035 more characters)")
        await user.press("escape", "i")
        await user.sees("The episode", "⟨3⟩")
        await user.press("escape", "slash", *"errors:unparsed")
        await user.sees("2 found", "✗ not JSON · » add(a=1, b=2) [turn limit]", "finish:turns")
        assert "It is 3" not in screen_text(user.app).partition("prompt → completion")[2]


def test_the_form_has_an_environment_once_it_has_a_file(tmp_path, chat_model):
    def essentials(draft):
        return View().sections(draft, draft.texts(), set()).get("Environment")

    played = load_settings(write_episodes(tmp_path, chat_model))
    draft = Draft(project_settings(tmp_path, chat_model))
    assert (essentials(draft), draft.sections()["Environment"]) == (None, ["environment.file"])
    draft.type("environment.file", played.environment.file)
    assert essentials(draft) == [f"environment.{key}" for key in ("file", "name", "tools", "max_turns", "timeout")]
    assert "give `name`" in draft.problems()["environment"]
    draft.type("environment.name", "Echo")
    assert draft.settings().environment == played.environment
    draft = Draft(played)
    assert [key for key in draft.sections()["Rewards"] if "Echo" in key] == ["rewards.Echo.weight"]
    draft.type("environment.file", "")
    assert (draft.settings().environment, draft.settings().reward_names) == (None, ["vowels"])
    draft.type("method.name", "sft")
    assert "Environment" not in draft.sections()


@pytest.mark.slow
async def test_an_environment_is_watched_edited_with_a_preview_and_played(tmp_path, chat_model):
    toml = write_episodes(tmp_path, chat_model, changes={"train.steps": 100_000, "train.eval_every": 0})
    session = create_session(load_settings(toml), tmp_path / "run")
    async with using(session, train=True, size=(120, 40)) as user:
        await user.trains_to(1)
        await user.pauses()
        await user.press("g")
        await user.sees("← ab", "turns")
        assert user.app.followed.seconds_by_phase["environment"] > 0
        await user.press("e")
        await user.sees("Environment and rewards", "world.py", "class Echo")
        editor, negated = user.app.screen.query_one(TextArea), ECHO.replace("return sum(", "return -sum(")
        editor.load_text(negated)
        await user.press("ctrl+g")
        await user.sees("groups change their best", "scored again as they were", "← ab")
        await user.press("escape")
        editor.load_text(negated.replace("ab", "zz"))
        await user.press("ctrl+g")
        await user.sees("episodes are left out")
        await user.press("ctrl+s")
        await user.sees("rewards v2")
        await user.press("t", "enter")
        await user.sees("Play an episode", "› say ", "← zz", "Echo ")
        await user.press(*"hi", "enter")
        await user.sees("› hi ")
    assert versions_of(session)[0].restoring().changes["environment.name"] == "Echo"
