"""The screens, on a session whose logs are written here so that no device's rounding can change them."""

import math

import pytest

from engine.core.intervals import wilson_interval
from engine.core.records import Group, Rollout
from engine.methods.advantages import group_advantages
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.store.home import unused_folder
from sessions.store.revisions import Edit, propose
from sessions.store.session import RunState, Status
from sessions.store.writer import Writer, create_session
from tests.tui.driving import User, pressing, screen_text, using
from tui.app import TillerApp

COMPLETIONS = [
    ("Lima", 1, 1.0),
    ("The capital of Peru is Lima.", 1, 0.5),
    ("Cusco", 0, 1.0),
    ("Peru is a country in South America, and its largest", 0, 0.1),
    ("", 0, 0.0),
    ("Lima.\nAnything else?", 1, 0.8),
    ("利马 [/b]", 0, 0.9),
    ("It is Lima", 1, 0.8),
]
BUCKETS = {
    "capitals": {"groups": 61, "score": 0.41, "probability": 0.58, "success": 0.55},
    "opposites": {"groups": 24, "score": 0.12, "probability": 0.06, "success": 0.9},
    "plurals": {"groups": 35, "score": 0.36, "probability": 0.36, "success": None},
}


def group_at(step, rollouts):
    return Group(step, 0, "What is the capital of Peru?", "Lima", "capitals", {}, rollouts, reward_version=2)


def evaluation(step, passed):
    figures = {"step": step, "reward": 0.8 + step / 80, "reward_version": 2, "pass_at_1": {"capitals": passed}}
    return figures | {"success": "correct", "overall_pass_at_1": wilson_interval(passed, 100)}


@pytest.fixture
def stored():
    session = create_session(load_settings(find_toml("short-answers")), unused_folder("short-answers"))
    totals = [correct + brief / 2 for _, correct, brief in COMPLETIONS]
    rollouts = [
        Rollout(
            text, [1], [-1.0], "length" if len(text) > 40 else "stop", {"correct": correct, "brief": brief}, *scored
        )
        for (text, correct, brief), *scored in zip(COMPLETIONS, totals, group_advantages(totals), strict=True)
    ]
    with Writer(session) as writer:
        writer.commit(propose(session.revision, session.reward_code(), Edit({"rewards.brief.timeout": 9.0}), 18))
        for step in range(1, 31):
            rising = round(0.7 + step / 60 + math.sin(step) / 20, 3)
            figures = {"reward": rising, "loss": 0.0, "kl": None, "entropy": 2 - rising, "length": 12 - step / 4}
            figures |= {"grad_norm": 0.3, "tied_fraction": 0.25, "unscored_fraction": 0, "buckets": BUCKETS}
            writer.append_step({"step": step, "seconds": 3.1, **figures}, [group_at(step, rollouts)])
        session.evaluations.append(evaluation(step, 0.3 + step / 150) for step in (0, 10, 20, 30))
        writer.record_status("paused", 30, Status(RunState.PAUSED))
    return session


@pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=["80x24", "160x48"])
def test_first_screen(snap_compare, size):
    assert snap_compare(TillerApp(), terminal_size=size, run_before=pressing())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "language", "width"),
    [
        *(("right", "en", 80), ("right", "zh", 160), ("enter", "en", 80)),
        *(("e", "en", 80), ("s", "en", 80), ("question_mark", "zh", 80)),
    ],
)
def test_a_paused_run(snap_compare, stored, key, language, width):
    app, size = TillerApp(stored, language=language), (width, 3 * width // 10)
    assert snap_compare(app, terminal_size=size, run_before=pressing(key, once="opposites"))


def test_completions_being_written(snap_compare, stored):
    async def run_before(pilot):
        await User(pilot).sees("step 30", "opposites")
        writing = [Rollout(text[:14], [1] * 4, [], None if len(text) > 14 else "stop") for text, *_ in COMPLETIONS]
        pilot.app.followed.unfinished = [group_at(31, writing)]
        await User(pilot).sees("step 31")
        await pilot.pause(0.3)

    assert snap_compare(TillerApp(stored), terminal_size=(160, 48), run_before=run_before)


async def test_a_frame_between_two_keys_on_the_curves_loses_neither(stored):
    async with using(stored) as user:
        await user.sees("step 30", "opposites")
        workbench = user.app.workbench
        for _ in range(3):
            workbench.curves.action_nudge(-1)
            workbench.show(user.app.followed, None)
        await user.pilot.pause()
        assert workbench.rollouts.held_step == 27


async def test_pass_at_1_has_its_interval_wherever_it_is_a_number(stored, monkeypatch):
    monkeypatch.setattr("sessions.store.checkpoints.Checkpoints.steps", lambda _: [20, 30])
    async with using(stored, size=(124, 30)) as user:
        await user.sees("s/step  pass@1 (correct) 0.50 [0.40, 0.60]")
        await user.pilot.resize_terminal(80, 24)
        await user.sees("pass@1 (correct) 0.50 [0.40, 0.60]")
        await user.press("f")
        await user.sees("held-out  reward 1.05  pass@1 (correct) 0.43 [0.34, 0.53]")
        await user.press("escape", "p")
        await user.sees("held-out pass@1 (correct) 0.50 [0.40, 0.60]", "best 0.50 [0.40, 0.60] at 30")


async def test_a_run_with_no_pass_at_1_asks_which_reward_means_correct(stored):
    stored.evaluations.append([{"step": 30, "reward": 1.0, "reward_version": 2, "pass_at_1": {}, "success": None}])
    async with using(stored, size=(160, 30)) as user:
        await user.sees("no pass@1: set train.success")
        await user.press("p")
        await user.until(lambda: screen_text(user.app).count("no pass@1: set train.success") == 2)


async def test_the_held_out_figure_leads_and_the_curves_get_the_room_that_cards_leave(stored):
    async with using(stored, size=(100, 30)) as user:
        await user.sees("pass@1 0.50 [0.40, 0.60]", "length 4.5")
        keys = user.app.workbench.curves._keys
        assert keys[:3] == ["pass_at_1", "reward", "entropy"]
        assert "evaluation" not in keys  # It has the shape of pass@1.
