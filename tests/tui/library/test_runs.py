"""The table of runs, and keeping house in it."""

import pytest

from sessions.link.messages import Stop
from sessions.running.runner import Runner
from sessions.store.home import find_session
from sessions.store.session import RunState
from tests.builders.text import wait_until
from tests.tui.driving import keys_to_open, screen_text, using
from tui.launch import _still_live


def names(user):
    return [option.prompt.plain.split()[0] for option in user.app.workbench.library.runs.list.options]


@pytest.fixture
def live(session):
    (runner := Runner(session, attended=False)).start()
    wait_until(lambda: session.steps_done)
    yield session
    runner.send(Stop())
    runner.wait()


@pytest.mark.slow
async def test_runs_are_sorted_filtered_noted_renamed_and_removed(tiller):
    for name, steps in (("a-run-with-quite-a-long-name", 3), ("second", 5), ("third", 2)):
        tiller("run", "gspo-lab", "--name", name, set=[f"train.steps={steps}"])
    tiller("note", "a-run-with-quite-a-long-name", "[b]wide clip, works")
    async with using() as user:
        await user.sees("Preview · third", "expected reward", "[b]wide clip, works", "a-run-with-quite-a-long-name")
        await user.press("S", "S", "S")
        assert names(user) == ["second", "a-run-with-quite-a-long-name", "third"]
        await user.press("slash", *"CLIP", "enter", "R", *"third", "enter")
        await user.sees("is taken")
        await user.press("2", "enter")
        await user.sees("Renamed to third2")
        await user.press("N", *"kept", "enter", "escape")
        await user.until(lambda: names(user) == ["second", "third2", "third"])
        await user.press("home", "D", "n", "D", "y")
        await user.sees("Removed second")
    assert {row["name"]: row["note"] for row in tiller.json("list")} == {"third2": "kept", "third": ""}


@pytest.mark.slow
async def test_a_live_run_is_on_top_and_enter_attaches_to_it(tiller, live):
    tiller("run", "gspo-lab")
    assert "run is training, and still holds its model" in _still_live([])
    async with using() as user:
        await user.sees("1 live")
        assert names(user) == ["run", "gspo-lab-1"]
        await user.press("D")
        await user.sees("run is live")
        await user.press("P")
        await user.sees("‖ paused")
        await user.press("enter")
        await user.sees(" attached ", "● training", "b detach", "q quit")
        await user.press("q")
        await user.sees("is going in another process")
        await user.press("escape", "p", "X")
        await user.until(lambda: live.status().state is RunState.STOPPED)
    assert len(tiller.json("list")) == 2


@pytest.mark.slow
async def test_another_run_is_looked_at_while_one_trains(tiller, session):
    tiller("run", "gspo-lab", set=["train.steps=2"])
    tiller("fork", "gspo-lab-1", "--step", 1, "--name", "other")
    async with using(session, train=True) as user:
        await user.trains_to(1)
        await user.press("p", "end", "enter")
        await user.sees("other", "Ratios", "[● run ", "run is training here")
        done = session.steps_done
        await user.until(lambda: session.steps_done > done + 2)
        await user.press("p", "home", "R", *"mine", "enter")
        await user.sees("Renamed to mine")
        done = (renamed := find_session("mine")).steps_done
        await user.until(lambda: renamed.steps_done > done + 2)
        await user.quits()
    assert (renamed.status().state, renamed.checkpoints.steps()[-1]) == (RunState.STOPPED, renamed.steps_done)
    assert find_session("other").steps_done == 1


@pytest.mark.slow
async def test_runs_are_kept_for_later_and_queued():
    async with using() as user:
        await user.press(*keys_to_open("gspo-lab"), "ctrl+l")
        await user.sees("gspo-lab-1 is ready")
        await user.press("m", "right", "enter", "ctrl+l")
        await user.sees("gspo-lab-2 is ready")
        await user.press("m", "Q")
        await user.until(lambda: screen_text(user.app).count("✓ finished") == 2)


@pytest.mark.slow
async def test_a_sweep_in_the_app_goes_on_past_a_failed_run(tmp_path):
    (folder := tmp_path / "home/presets").mkdir(parents=True)
    for name, body in (("a", "1 / 0"), ("b", "len(response)")):
        (folder / f"{name}.py").write_text(f"def mine(response, truth): return {body}")
    (folder / "mine.toml").write_text(
        'method.name = "gspo_lab"\nrewards = [{ name = "mine", file = "a.py" }]\n'
        'sweep.rewards.mine.file = ["a.py", "b.py"]'
    )
    async with using() as user:
        await user.press(*keys_to_open("mine"), "enter", "ctrl+s")
        await user.sees("✓ finished", "these failed: a.py")
