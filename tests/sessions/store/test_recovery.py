"""Kills, cut logs, full disks and changed inputs."""

import errno
import json
import os
import random
import resource
import shutil
import subprocess

import pytest

from benchmarks import kills
from benchmarks.terminal import TILLER
from engine.core.state import State
from engine.learners.groups import GroupLearner
from engine.settings.loading import load_settings
from sessions.link.messages import EditAnswered, Resume, Stop
from sessions.running.runner import Runner
from sessions.store.revisions import Edit
from sessions.store.reward_code import read_folder
from sessions.store.session import RunState, Session
from sessions.store.writer import create_session
from tests.builders.text import (
    VOWELS,
    new_session,
    project_settings,
    wait_until,
    write_model,
    write_project,
    write_rows,
)
from tests.builders.vision import write_vision_project, writing
from tests.tui.driving import using

TOKEN = "hf_" + "aB3" * 12


@pytest.fixture
def straight(tmp_path, chat_model, tiller):
    tiller("run", write_project(tmp_path / "project", chat_model), "--dir", tmp_path / "straight")
    return tmp_path / "straight"


@pytest.mark.slow
def test_kills_at_seeded_moments_change_no_result(tmp_path, chat_model):
    settings = project_settings(tmp_path / "project", chat_model, {"train.steps": 10**6, "train.eval_every": 0})
    session, chance = create_session(settings, tmp_path / "killed"), random.Random(7)
    for moment in kills.MOMENTS:
        kills.kill_and_resume(session, moment, chance)
        assert session.status().state is RunState.CRASHED
    kills.finish(session, session.steps_done + 2)
    assert session.revision.reward_version == 2
    assert kills.results(session) == kills.results(kills.uninterrupted(session, settings, tmp_path / "straight"))


@pytest.mark.slow
def test_a_log_cut_at_any_byte_is_gone_back_from(straight, tmp_path, tiller):
    chance, expected = random.Random(0), (tiller.history(straight), (straight / "evaluations.jsonl").read_text())
    for trial, name in enumerate(["metrics.jsonl", "rollouts.jsonl", "evaluations.jsonl"] * 3):
        run = shutil.copytree(straight, tmp_path / f"cut-{trial}")
        content = (run / name).read_bytes()
        line_ends = [place + 1 for place, byte in enumerate(content[:-1]) if byte == ord("\n")]
        size = chance.choice(line_ends) if trial < 3 else chance.randrange(1, len(content))
        # A power cut may leave a line's end, and zeros before it.
        (run / name).write_bytes(content[:size] + b"\0\0\0\n" * (trial >= 6))
        output = tiller("resume", run).stdout
        assert (f"last line of {name} was torn" in output) == (size not in line_ends or trial >= 6)
        assert (tiller.history(run), (run / "evaluations.jsonl").read_text()) == expected, (name, size)


@pytest.mark.slow
def test_rollouts_that_were_deleted_to_make_room_cost_no_step(straight, tiller):
    (straight / "rollouts.jsonl").unlink()
    assert "Going back" not in tiller("resume", straight, set=["train.steps=5"]).stdout
    assert {row["step"] for row in tiller.json("rollouts", straight)} == {5}


@pytest.mark.slow
def test_checkpoints_are_taken_by_time_too(tmp_path, chat_model, tiller):
    for minutes, expected in ((0, [0, 4]), (1e-6, [0, 1, 2, 3, 4])):
        changes = {"train.checkpoint_every": 0, "train.eval_every": 0, "train.checkpoint_minutes": minutes}
        session = new_session(tmp_path / str(minutes), chat_model, changes)
        tiller("resume", session.folder)
        assert session.checkpoints.steps() == expected


@pytest.mark.slow
@pytest.mark.parametrize("most_bytes", [20_000, 120_000])
def test_a_write_that_the_system_refuses_pauses_with_the_cause(tmp_path, chat_model, tiller, most_bytes):
    """The first limit is met by a checkpoint, and the second by the log of rollouts."""
    toml = write_project(tmp_path / "project", chat_model, {"train.steps": 60, "train.eval_every": 0})
    limited = f"import os, resource, sys; resource.setrlimit({resource.RLIMIT_FSIZE}, ({most_bytes},) * 2); "
    command = [TILLER[0], "-B", "-c", limited + "from tiller.cli import main; main()", "run", toml]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    [listed] = tiller.json("list")
    assert (listed["state"], listed["step"] > 0) == ("paused", most_bytes > 100_000)
    assert all("The disk is full" in text for text in (listed["reason"], done.stderr))
    tiller("resume")
    tiller("run", toml)
    assert tiller.history("run-1") == tiller.history("run-2")


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def too_large(*_):
    """As Metal refuses. MLX's CPU back end crashes instead, which the kills cover."""
    raise RuntimeError("[metal::malloc] Attempting to allocate 4398046511104 bytes")


@pytest.mark.parametrize(
    ("owner", "name", "failure", "told"),
    [(State, "save", full_disk, "Free some space"), (GroupLearner, "loss", too_large, "train.memory_budget_mb")],
)
@pytest.mark.slow
def test_a_shortage_pauses_and_the_run_goes_on_once_it_is_over(straight, tmp_path, tiller, owner, name, failure, told):
    session, usual = (
        create_session(load_settings(tmp_path / "project" / "run.toml"), tmp_path / "run"),
        getattr(owner, name),
    )
    runner = Runner(session, attended=True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *given: (failure if session.steps_done else usual)(*given))
            runner.start()
            wait_until(lambda: session.status().state is RunState.PAUSED)
            assert told in tiller("list").stdout
            if failure is full_disk:
                runner.send(Edit({"rewards.vowels.weight": 2.0}))
                wait_until(lambda: any(isinstance(each, EditAnswered) for each in runner.events.collect()))
                assert len(session.revisions) == 1
        runner.send(Resume())
        wait_until(lambda: session.status().state is RunState.FINISHED)
    finally:
        runner.send(Stop())
        runner.wait()
    assert tiller.history(session.folder) == tiller.history(straight)


@pytest.mark.slow
def test_changed_data_is_named_and_taken_only_when_asked(straight, tmp_path, tiller):
    data = tmp_path / "project" / "rows.jsonl"
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    data.write_bytes(json.dumps(rows, indent=2).encode("utf-16"))
    tiller("resume", straight, set=["train.steps=5"])
    tiller("fork", straight, "--dir", tmp_path / "fork", set=["train.steps=6"])
    write_rows(data, [rows[0] | {"answer": "other"}, *rows[1:]])
    for run in (straight, tmp_path / "fork"):
        error = tiller("resume", run, set=["train.steps=6"], status=2).stderr
        assert f"data.source: {data} has changed since the run began (in its rows)" in error
    assert "has changed" in tiller("eval", straight).stderr
    assert all("has changed" in row["reason"] and row["step"] == 5 for row in tiller.json("list"))
    tiller("resume", straight, "--accept-changes")
    tiller("resume", straight, set=["train.steps=7"])


def test_a_changed_image_is_noticed(tmp_path, vision_model, tiller):
    tiller("run", write_vision_project(tmp_path, vision_model, {"train.steps": 1, "train.eval_every": 0}))
    writing("other").save(next(path for path in sorted(tmp_path.rglob("*.png")) if "home" not in path.parts))
    assert "(in its images)" in tiller("resume", set=["train.steps=2"], status=2).stderr


@pytest.mark.slow
def test_a_project_that_moved_is_found_again_but_not_with_another_model(tmp_path, tiller):
    (old := tmp_path / "old").mkdir()
    toml = write_project(old, write_model(old / "model"))
    tiller("run", toml, "--dir", tmp_path / "straight")
    tiller("run", toml, "--dir", old / "run", set=["train.steps=2"])
    new = old.rename(tmp_path / "new")
    places = [f"model.name={new / 'model'}", f"data.source={new / 'rows.jsonl'}", "train.steps=4"]
    weights = (path := new / "model" / "model.safetensors").read_bytes()
    path.write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    assert "(in model.safetensors)" in tiller("resume", new / "run", set=places, status=2).stderr
    path.write_bytes(weights)
    tiller("resume", new / "run")
    assert tiller.history(new / "run") == tiller.history(tmp_path / "straight")


def test_no_token_is_written_into_a_session(tmp_path, chat_model, tiller, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789abcdef")
    code = """import os
calls = []
def vowels(response, truth):
    print(os.environ["HF_TOKEN"], os.environ["JUDGE_API_KEY"])
    calls.append(1)
    assert len(calls) < 20, os.environ["HF_TOKEN"] + " " + os.environ["JUDGE_API_KEY"]
    return len(response)
"""
    tiller("run", write_project(tmp_path / "a", chat_model, {}, code), "--dir", tmp_path / "run", status=1)
    stored = read_folder(tmp_path / "run")
    assert all("$JUDGE_API_KEY" in stored[name] for name in ("rewards.log", "rollouts.jsonl", "journal.jsonl"))
    assert not [name for name, text in stored.items() if TOKEN in text or "sk-0123" in text]
    for changes, code in (({}, f"{VOWELS}KEY = '{TOKEN}'"), ({"data.system": TOKEN}, VOWELS)):
        assert (
            "holds a hub token"
            in tiller("run", write_project(tmp_path / "b", chat_model, changes, code), status=2).stderr
        )
    assert len(tiller.json("list")) == 1


@pytest.mark.slow
async def test_looking_at_someone_elses_session_runs_none_of_its_code(straight, tmp_path, tiller):
    for file in [*straight.glob("rewards/*/rewards.py"), tmp_path / "project" / "rewards.py"]:
        file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{VOWELS}")
    for command in ("compare", "diagnose", "rewards", "metrics", "rollouts"):
        tiller(command, straight)
    async with using(Session(straight)) as user:
        for key, text in (("v", "Compare"), ("h", "v1"), ("e", "def vowels")):
            await user.press(key)
            await user.sees(text)
            await user.press("escape", "escape")
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_with_the_setting(tmp_path, tiller):
    model = write_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_file": "own.py"}))
    (model / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom mlx_lm.models.llama import Model, ModelArgs"
    )
    toml = write_project(tmp_path / "project", model, {"train.steps": 1})
    for command in ("check", "run"):
        assert "model.trust_remote_code" in tiller(command, toml, status=2).stderr
    assert not (tmp_path / "ran").exists()
    for command in ("check", "run"):
        tiller(command, toml, set=["model.trust_remote_code=true"])
        assert (tmp_path / "ran").exists()
        (tmp_path / "ran").unlink()


def test_data_text_in_a_table_stays_text(tmp_path, chat_model, tiller):
    toml = write_project(tmp_path / "project", chat_model, {"train.steps": 1, "data.holdout": 0})
    write_rows(toml.with_name("rows.jsonl"), [{"prompt": "a", "bucket": each} for each in ("=1+1", "\x1b[2J\n$x^$")])
    tiller("run", toml)
    header, row = tiller("metrics", "run-1", "--csv").stdout.splitlines()
    assert "\x1b" not in header
    assert not any(cell.startswith("=") for cell in f"{header},{row}".split(","))
    tiller("compare", "run-1", "--png", tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
