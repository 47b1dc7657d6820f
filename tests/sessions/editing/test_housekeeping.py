import json
import subprocess

import pytest

from benchmarks.terminal import TILLER
from sessions.store.home import find_session, parent_of
from sessions.store.writer import Writer
from tests.builders.text import wait_until


def listed(tiller):
    return {row["name"]: row for row in tiller.json("list")}


def test_a_run_is_named_noted_and_renamed_and_its_forks_follow(tiller, tmp_path):
    tiller("run", "gspo-lab", "--name", "first")
    tiller("fork", "first", "--step", 2, "--dir", tmp_path / "far")
    tiller("note", "first", "好\x1b[2J idea")
    with Writer(find_session("far")):
        tiller("rename", "first", "第二")
    tiller("run", "gspo-lab", "--name", "first", set=["seed=1"])
    tiller("rename", "far", "further")
    rows = listed(tiller)
    assert (rows.keys(), rows["further"]["parent"]) == ({"first", "第二", "further"}, rows["第二"]["folder"])
    assert (rows["第二"]["note"], rows["第二"]["size"] > 1000) == ("好\x1b[2J idea", True)
    assert r"好\x1b[2J idea" in tiller("list").stdout
    assert "Finished at step 6" in tiller("resume", "further").stdout


def test_a_bad_name_is_refused_and_changes_nothing(tiller):
    tiller("run", "gspo-lab", "--name", "taken")
    tiller("run", "gspo-lab", "--name", "other")
    for name in ("", "../up", "a/b", ".hidden", "-x", "two words", "x" * 300, "taken"):
        assert "name:" in tiller("run", "gspo-lab", f"--name={name}", status=2).output, name
        assert "name:" in tiller("rename", "other", "--", name, status=2).output, name
        assert listed(tiller).keys() == {"taken", "other"}, name


def test_a_sweep_and_its_runs_are_renamed(tiller):
    tiller("run", "gspo-lab", "--name", "sweep", set=["sweep.seed=[0,1]"])
    tiller("fork", "sweep/seed-1", "--name", "fork")
    tiller("rename", "sweep/seed-1", "best")
    tiller("rename", "sweep", "trial")
    assert tiller.json("compare", "trial")[0]["names"] == ["trial/seed-0", "trial/best"]
    assert parent_of(find_session("fork")).name == "trial/best"


def test_rm_asks_and_refuses_a_live_run(tiller, tmp_path):
    tiller("run", "gspo-lab", "--dir", tmp_path / "run")
    tiller("fork", "run", "--name", "fork")
    for typed in ("", "n\n"):
        assert "Nothing was removed" in tiller("rm", "run", typed=typed, status=1).output
    with Writer(find_session("run")):
        for command in (["rm", "fork", "run", "--yes"], ["rename", "run", "new"]):
            assert "is live" in tiller(*command, status=2).output
    tiller("rm", "run", typed="y\n")
    assert (list(listed(tiller)), (tmp_path / "run").exists()) == (["fork"], False)
    tiller("run", "gspo-lab", "--dir", tmp_path / "run", set=["seed=5"])
    assert parent_of(find_session("fork")) is None


@pytest.mark.parametrize(("most", "kept"), [(1, [12]), (3, [0, 11, 12])])
def test_only_so_many_checkpoints_are_kept(tiller, most, kept):
    tiller("run", "gspo-lab", set=["train.steps=12", f"train.keep_checkpoints={most}"])
    assert find_session(None).checkpoints.steps() == kept
    assert "Finished at step 13" in tiller("resume", set=["train.steps=13"]).stdout


@pytest.mark.parametrize("is_sweep", [False, True])
def test_a_queue_or_a_sweep_goes_on_past_a_failed_run(tiller, tmp_path, is_sweep):
    bodies = {"a": "return 1 / 0", "b": "return len(response)"}
    for name, body in bodies.items():
        (tmp_path / f"{name}.py").write_text(f"def mine(response, truth): {body}")
        (tmp_path / f"{name}.toml").write_text(
            f'method.name = "gspo_lab"\nrewards = [{{ name = "mine", file = "{name}.py" }}]'
        )
    arguments = ["--set", 'sweep.rewards.mine.file=["a.py", "b.py"]'] if is_sweep else [tmp_path / "b.toml"]
    report = tiller("run", tmp_path / "a.toml", *arguments, status=1).stderr
    assert ("1 of 2 runs failed" in report, "ZeroDivisionError" in report) == (True, True)
    assert [row["step"] for _, row in sorted(listed(tiller).items())] == [0, 6]


def test_a_queue_with_a_bad_file_starts_nothing(tiller, tmp_path):
    (tmp_path / "bad.toml").write_text("[train]\nstep = 1")
    tiller("run", "gspo-lab", tmp_path / "bad.toml", status=2)
    assert listed(tiller) == {}


@pytest.mark.slow
def test_a_detached_queue_is_followed_paused_and_stopped(tiller):
    settings = ["train.steps=100000", "train.eval_every=2", "train.batch_size=2", "train.eval_samples=1"]
    tiller("run", "addition", "addition", "--detach", set=settings)
    try:
        with subprocess.Popen(
            [*TILLER, "metrics", "addition-1", "--follow", "--json"], stdout=subprocess.PIPE
        ) as follower:
            rows = [json.loads(follower.stdout.readline()) for _ in range(4)]
            assert [(row["step"], "eval" in row) for row in rows] == [(1, False), (2, True), (3, False), (4, True)]
            assert "addition-1 is paused" in tiller("pause").stdout
            paused_at = (session := find_session("addition-1")).steps_done
            tiller("resume", "addition-1", "--detach")
            wait_until(lambda: session.steps_done > paused_at)
            tiller("stop", "addition-1")
            rows += map(json.loads, follower.stdout)
        assert [row["step"] for row in rows] == list(range(1, session.checkpoints.steps()[-1] + 1))
        wait_until(lambda: "stopped by `tiller stop`" in (session.folder / "headless.log").read_text())
        assert {name: row["state"] for name, row in listed(tiller).items()} == {
            "addition-1": "stopped",
            "addition-2": "ready",
        }
        assert "not running" in tiller("stop", "addition-1", status=2).output
    finally:
        subprocess.run([*TILLER, "stop"], capture_output=True, check=False)
