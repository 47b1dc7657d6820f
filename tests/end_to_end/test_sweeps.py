"""Sweeps, and comparing runs."""

import os
import signal
import subprocess
import sys
import time
from statistics import fmean, stdev

import pytest
from PIL import Image

from engine.core.errors import InputError
from engine.settings.keys import parse_assignments
from engine.settings.loading import load_settings
from engine.settings.sweeps import arms_of
from presets import find_toml
from sessions.running.progression import Progression
from tests.builders.text import write_project, write_rows

MODES = ["target-only", "uniform", "learnability"]


def arms(source, *assignments):
    return {
        arm.name: arm.settings for arm in arms_of(load_settings(find_toml(str(source)), parse_assignments(assignments)))
    }


def swept(tmp_path, chat_model, **changes):
    sweep = {"seed": [0, 1], "curriculum": {"mode": MODES[:2]}}
    return write_project(tmp_path / "project", chat_model, {"sweep": sweep, "train.success": "vowels"} | changes)


def test_the_three_arms_differ_in_their_mode_alone():
    made = arms("addition-arms")
    assert {name: each.curriculum.mode for name, each in made.items()} == {mode: mode for mode in MODES}
    rests = [each.to_document() | {"curriculum": None} for each in made.values()]
    assert rests[0] == rests[1] == rests[2]
    assert (made["uniform"].train.steps, made["uniform"].train.eval_every, made["uniform"].sweep) == (200, 50, None)


def test_set_widens_a_sweep_or_pins_one_of_its_settings():
    assert list(arms("addition-arms", "sweep.seed=[3,4]"))[2:4] == ["learnability-seed-3", "target-only-seed-4"]
    assert {each.seed for each in arms("addition-arms", "seed=7").values()} == {7}
    assert list(arms("addition-arms", "curriculum.mode=uniform", "sweep.rewards.exact_match.weight=[1,2]")) == [
        "exact_match.weight-1",
        "exact_match.weight-2",
    ]
    assert arms("addition-arms", "sweep=") == {}


def test_swept_methods_bring_their_defaults_and_swept_paths_start_at_the_toml(tmp_path):
    (tmp_path / "run.toml").write_text("""
        model.name = "a/b"
        rewards = [{ name = "cer" }]
        [sweep]
        "method.name" = ["grpo", "dapo"]
        data.source = ["one/rows.jsonl", "two/rows.jsonl"]
    """)
    made = list(arms(tmp_path / "run.toml").values())
    assert [each.method.epsilon_high for each in made] == [None, None, 0.28, 0.28]
    assert [each.data.source for each in made[:2]] == [str(tmp_path / each / "rows.jsonl") for each in ("one", "two")]


@pytest.mark.parametrize(
    ("assignment", "said"),
    [
        ("sweep.seed=3", "needs a list"),
        ("sweep.seed=[]", "needs a list"),
        ("sweep.seed=[1,1]", "twice"),
        ("sweep.seed=[0,-1]", "sweep: seed: should be greater"),
        ("sweep.train.step=[1]", "The nearest is train.steps"),
        ("sweep.sweep=[1]", "cannot be varied"),
        ("sweep=3", "sweep"),
        (f"sweep.seed={list(range(400))}", "1200 runs"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(assignment, said):
    with pytest.raises(InputError, match=said):
        arms("addition-arms", assignment)


@pytest.mark.slow
def test_its_runs_are_ordinary_sessions_and_it_resumes_in_the_middle(tiller, tmp_path, chat_model, monkeypatch):
    toml, step, steps = swept(tmp_path, chat_model), Progression._step, []

    def interrupted(*given):
        steps.append(step(*given))
        if len(steps) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            while not given[0]._control.is_stopping:
                time.sleep(0.01)

    monkeypatch.setattr(Progression, "_step", interrupted)
    assert f"tiller resume {tmp_path / 'sweep'}\n" in tiller("run", toml, "--dir", tmp_path / "sweep", status=1).output
    states = {row["name"]: (row["state"], row["step"]) for row in tiller.json("list")}
    assert states == {
        "sweep/target-only-seed-0": ("finished", 4),
        "sweep/uniform-seed-0": ("stopped", 2),
        **{f"sweep/{mode}-seed-1": ("ready", 0) for mode in MODES[:2]},
    }
    tiller("fork", "sweep", "--dir", tmp_path / "fork")
    (toml.parent / "rewards.py").unlink()
    tiller("resume", "sweep")
    assert len(steps) == 16
    tiller("resume")  # The sweep again, which is finished.
    tiller("resume", tmp_path / "fork")
    for mode, seed in [("uniform", 0), ("target-only", 1)]:
        alone = write_project(tmp_path / mode, chat_model, {"seed": seed, "curriculum.mode": mode})
        tiller("run", alone, "--dir", tmp_path / mode / "run")
        histories = [tiller.history(f"{name}/{mode}-seed-{seed}") for name in ("sweep", "fork")]
        assert histories == [tiller.history(tmp_path / mode / "run")] * 2


def test_an_edit_reaches_every_run_or_none(tiller, tmp_path):
    tiller("run", "gspo-lab", set=["sweep.train.steps=[2,4]"])
    assert "is a sweep" in tiller("metrics", "gspo-lab-1", status=2).output
    assert "varies" in tiller("resume", "gspo-lab-1", set=["train.steps=9"], status=2).output
    tiller("run", "gspo-lab", set=["sweep.method.epsilon=[0.1,0.3]", "train.steps=2"])
    tiller("resume", "gspo-lab-2/epsilon-0.3", set=["train.steps=5"])
    assert "5 are already done" in tiller("resume", "gspo-lab-2", set=["train.steps=3"], status=2).output
    assert [row["steps"] for row in tiller.json("list") if row["name"].startswith("gspo-lab-2")] == [5, 2]
    tiller("resume", "gspo-lab-2", set=["train.steps=6"])
    assert [row["step"] for row in tiller.json("list") if row["name"].startswith("gspo-lab-2")] == [6, 6]


def test_a_sweep_that_cannot_load_leaves_nothing(tiller, tmp_path, chat_model):
    toml = swept(tmp_path, chat_model, **{"data.source": "absent.jsonl"})
    tiller("run", toml, "--dir", tmp_path / "sweep", status=2)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_compare_pools_seeds_and_shows_each_bucket(tiller, tmp_path, chat_model):
    toml, bucket = swept(tmp_path, chat_model), "$\\x$[/b]\x1b[2J你"
    rows = [{"prompt": f"say {n}?", "answer": "a", "bucket": [bucket, "y"][n % 2]} for n in range(14)]
    write_rows(toml.parent / "rows.jsonl", rows)
    tiller("run", toml, "--dir", tmp_path / "sweep")
    target, uniform = tiller.json("compare", "sweep")
    assert (target["arm"], target["seeds"], target["settings"]) == (
        "target-only",
        [0, 1],
        {"curriculum.mode": MODES[0]},
    )
    assert target["usage"] == {bucket: 0, "y": 1}
    lasts = [tiller.json("metrics", run)[-1] for run in uniform["runs"]]
    rewards = [row["eval"]["reward"] for row in lasts]
    assert uniform["held_out"]["reward"][-1] == {
        "step": 4,
        "values": rewards,
        "mean": fmean(rewards),
        "deviation": stdev(rewards),
    }
    assert uniform["pass_at_1"]["y"][-1]["values"] == [row["eval"]["pass_at_1"]["y"] for row in lasts]
    assert uniform["usage"]["y"] == fmean(row["buckets"]["y"]["groups"] / 8 for row in lasts)

    table = tiller("compare", "sweep", "--png", tmp_path / "arms.png").stdout
    assert all(text in table for text in ("pass@1 y", "usage y", "100%", f"{fmean(rewards):.2f} ±{stdev(rewards):.2f}"))
    assert "\x1b" not in table
    with Image.open(tmp_path / "arms.png") as picture:
        assert {(31, 119, 180), (255, 127, 14)} < {colour for _, colour in picture.convert("RGB").getcolors(1 << 20)}
    assert "not a .png" in tiller("compare", "sweep", "--png", toml, status=2).output


def test_compare_keeps_a_fork_apart_from_its_parent_and_loads_no_mlx(tiller, tmp_path):
    tiller("run", "gspo-lab")
    tiller("fork", "gspo-lab-1", "--step", 2, "--dir", tmp_path / "same")
    tiller(
        "fork", "gspo-lab-1", "--step", 2, "--dir", tmp_path / "other", set=["rewards.mean_of_bits.weight=2", "seed=1"]
    )
    found = tiller.json("compare", "gspo-lab-1", "same", "other", "same")
    assert [(arm["arm"], arm["settings"]["rewards.mean_of_bits.weight"]) for arm in found] == [
        ("gspo-lab-1", 1),
        ("same", 1),
        ("other", 2),
    ]
    script = "import sys; from tiller.cli import app; app(['compare', 'same'], standalone_mode=False); "
    subprocess.run([sys.executable, "-c", script + "assert 'mlx' not in sys.modules"], check=True)
