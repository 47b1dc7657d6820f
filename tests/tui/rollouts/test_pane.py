"""The step, its completions and its curves."""

import pytest
from rich.console import Console

from engine.core.events import HeldOutUpdated, Progress
from engine.core.records import Group, Rollout
from engine.methods.advantages import group_advantages
from sessions.store.writer import Writer
from tests.builders.text import Recorder
from tests.tui.driving import screen_text, using
from tiller.output.printing import describe_step
from tui.curves.plot import axis_range
from tui.rollouts.cards import View, draw_group


def scored(rewards, step=1, number=0):
    rollouts = [
        Rollout(f"text{index}.", [1], [-1.0], "stop", {"vowels": reward, "neat": 1}, reward, advantage)
        for index, (reward, advantage) in enumerate(zip(rewards, group_advantages(rewards), strict=True))
    ]
    return Group(step, number, f"prompt {number}", "a", "x", {}, rollouts, reward_version=1)


@pytest.fixture
def stepped(session):
    with Writer(session) as writer:
        for step in (1, 2, 3):
            groups = [scored([0.0] * 7 + [float(number == 20)], step, number) for number in range(32)]
            counts = {"x": 32, "y": 32 * (step - 1)}
            buckets = {
                name: {"groups": count, "score": 0.5, "probability": 0.5, "success": step / 10}
                for name, count in counts.items()
            }
            figures = {
                "reward": step,
                "rewards": {"vowels": step / 2, "neat": 1},
                "loss": 1e-9 * step,
                "grad_norm": step,
            }
            writer.append_step({"step": step, "seconds": 1.0, "buckets": buckets, **figures}, groups)
    return session


@pytest.mark.parametrize(("size", "overview"), [((80, 24), "31 of 32 groups tied"), ((160, 48), "32 groups · 31 tied")])
async def test_it_shows_the_step_and_follows_the_group_that_did_not_tie(stepped, size, overview):
    async with using(stepped, size=size) as user:
        await user.sees("group 21/32", overview, *(f"text{index}." for index in range(8)), "0.30", "usage")
        assert user.app.workbench.curves._keys[:3] == ["reward", "rewards.vowels", "grad_norm"]
        assert {"loss", "rewards.neat"}.isdisjoint(user.app.workbench.curves._keys)
        await user.press("left_square_bracket", "left_square_bracket", "a")
        await user.sees("Buckets · step 1", "100%", "0.10", "a smoothed")
        assert "0.30" not in screen_text(user.app)


@pytest.mark.parametrize("height", [3, 6, 9, 11, 14, 20])
@pytest.mark.parametrize("count", [4, 8, 16])
def test_the_best_and_the_selected_completion_are_never_hidden(height, count):
    drawn = draw_group(Console(), scored([0.0] * (count - 1) + [1.0]), 1, 78, height, View()).plain
    assert ("text1." in drawn, f"text{count - 1}." in drawn, drawn.count("\n") < height) == (True, True, True)


@pytest.mark.parametrize("value", [0.0, 0.25, 1.0])
def test_a_rates_axis_stays_between_0_and_1(value):
    assert axis_range([value], is_rate=True) == (0, 1)


def test_the_headless_line_has_each_reward_the_share_cut_and_the_time_left():
    metrics = {"step": 10, "reward": 1, "rewards": {"a": 0.25, "b": None}, "loss": 0, "grad_norm": 1, "seconds": 2}
    line = describe_step(metrics | {"cut_fraction": 0.5}, 100, seconds_per_step=2)
    assert all(part in line for part in ("(a 0.25  b n/a)", "cut 50%", "3 min left"))
    assert "5 min left" in describe_step(metrics, 100, seconds_per_step=2, evaluating=120)


def test_an_evaluation_streams_its_groups(build_method, monkeypatch):
    monkeypatch.setattr("engine.sampling.showing._SECONDS_BETWEEN_UPDATES", 0)
    build_method("ppo").evaluate(recorder := Recorder())
    streamed = [event.groups for event in recorder.of(HeldOutUpdated)]
    assert (streamed[0][0].rollouts[0].finish, streamed[-1]) == (None, [])
    assert streamed[-2][-1].rollouts[0].reward is not None
    last = [event for event in recorder.of(Progress) if event.activity == "evaluating"][-1]
    assert (last.done, last.seconds > 0) == (last.total, True)
