import json
import re
import shlex
import subprocess

import pytest

from benchmarks.terminal import TILLER
from engine.host.home import home
from sessions.editing.housekeeping import remove_run, rename_run
from sessions.running.runner import Runner
from sessions.store.home import all_runs, command_on, find_session, parent_of
from sessions.store.sweep import listed_note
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


def test_a_queue_passes_over_a_removed_run_and_follows_a_renamed_one(tiller, monkeypatch):
    def tidy_then_start(runner, start=Runner.start):
        if "gspo-lab-2" in [run.name for run in all_runs()]:
            remove_run(find_session("gspo-lab-2"))
            rename_run(find_session("gspo-lab-3"), "renamed")
        start(runner)

    monkeypatch.setattr(Runner, "start", tidy_then_start)
    said = tiller("run", *["gspo-lab"] * 4, set=["train.steps=1"]).stdout
    assert ("gspo-lab-2 is gone" in said, "gspo-lab-3 is now renamed" in said) == (True, True)
    states = {name: row["state"] for name, row in listed(tiller).items()}
    assert states == dict.fromkeys(["gspo-lab-1", "renamed", "gspo-lab-4"], "finished")


def test_a_sweep_whose_runs_were_all_removed_can_be_removed(tiller):
    tiller("run", "gspo-lab", "--name", "sweep", set=["sweep.seed=[0,1]", "train.steps=1"])
    tiller("note", "sweep", "two seeds")
    assert listed_note(find_session("sweep/seed-0")) == "two seeds"
    tiller("rm", "-y", "sweep/seed-0", "sweep/seed-1")
    assert "Remove it with: tiller rm sweep" in tiller("resume", "sweep", status=2).output
    (left := home() / "sessions" / ".0123abcd.partial" / "images").mkdir(parents=True)
    tiller("rm", "-y", "sweep")
    assert list(left.parents[1].iterdir()) == []


def test_runs_sweeps_and_forks_are_private_to_their_owner(tiller, tmp_path):
    (tmp_path / "given").mkdir(0o755)
    tiller("run", "gspo-lab", "--dir", tmp_path / "given", set=["train.steps=1"])
    tiller("run", "gspo-lab", "--name", "sweep", set=["sweep.seed=[0,1]", "train.steps=1"])
    tiller("fork", "given")
    tiller("fork", "sweep")
    modes = [run.folder.stat().st_mode & 0o777 for run in all_runs() if "sweep-fork-1/" not in run.name]
    assert modes == [0o700] * 6


def test_printed_commands_can_be_pasted(tiller, tmp_path):
    def pasted(said):
        return tiller(*shlex.split(re.search(r"(?:`|: )tiller ([^`\n]+)", said)[1])).stdout

    first, second = (tmp_path / parent / "it's mine" for parent in ("Application Support", "other"))
    for folder in (first, second):
        tiller("run", "gspo-lab", "--dir", folder, set=["train.steps=1"])
        assert "is finished at step 1" in pasted(tiller("run", "gspo-lab", "--dir", folder, status=2).stderr)
    assert shlex.split(command_on(find_session(str(first)), "stop")) == ["tiller", "stop", str(first)]
    tiller("rm", "-y", second)
    assert shlex.split(command_on(find_session(str(first)), "stop")) == ["tiller", "stop", "it's mine"]
