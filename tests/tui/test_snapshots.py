"""The screens, on a session whose logs are written here so that no device's rounding can change them."""

import math

import pytest

from engine.core.records import Group, Rollout
from engine.methods.advantages import group_advantages
from engine.settings.loading import load_settings
from presets import find_toml
from sessions.store.revisions import Edit, propose
from sessions.store.session import RunState, Status
from sessions.store.writer import Writer, create_session
from tests.tui.driving import User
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


@pytest.fixture
def stored(tmp_path):
    session = create_session(load_settings(find_toml("short-answers")), tmp_path / "short-answers-1")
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
        session.evaluations.append(
            {"step": step, "reward": 0.8 + step / 80, "pass_at_1": {"capitals": 0.5}, "reward_version": 2}
            for step in (0, 10, 20, 30)
        )
        writer.record_status("paused", 30, Status(RunState.PAUSED))
    return session


def pressing(*keys, once="? help"):
    async def run_before(pilot):
        await User(pilot).sees(once)
        await pilot.press(*keys)
        for field in pilot.app.screen.query("Input, TextArea"):
            field.cursor_blink = False
        await pilot.pause(0.3)

    return run_before


sizes = pytest.mark.parametrize("size", [(80, 24), (160, 48)], ids=["80x24", "160x48"])


@sizes
def test_first_screen(snap_compare, size):
    assert snap_compare(TillerApp(), terminal_size=size, run_before=pressing())


@pytest.mark.slow
@sizes
@pytest.mark.parametrize("key", ["right", "enter", "e", "s", "question_mark"])
def test_a_paused_run(snap_compare, stored, size, key):
    assert snap_compare(TillerApp(stored), terminal_size=size, run_before=pressing(key))


@sizes
def test_completions_being_written(snap_compare, stored, size):
    async def run_before(pilot):
        await User(pilot).sees("step 30", "opposites")
        writing = [Rollout(text[:14], [1] * 4, [], None if len(text) > 14 else "stop") for text, *_ in COMPLETIONS]
        pilot.app.followed.unfinished = [group_at(31, writing)]
        await User(pilot).sees("step 31")
        await pilot.pause(0.3)

    assert snap_compare(TillerApp(stored), terminal_size=size, run_before=run_before)
