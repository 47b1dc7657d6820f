"""Nothing of the user's is destroyed, and a refused command changes nothing."""

import json
import os
import shutil

import pytest

from engine.core.control import Control
from engine.settings.loading import read_document
from sessions.editing.fork import fork_session
from sessions.link.messages import Stop
from sessions.running.runner import Runner
from sessions.store import checkpoints
from sessions.store.revisions import Edit
from sessions.store.session import Session
from tests.builders.responses import write_method_project
from tests.builders.text import VOWELS, wait_until, write_project, write_rows


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def set_aside(run):
    return b"".join(contents(run / "set-aside").values())


@pytest.fixture
def run(tmp_path, chat_model, tiller):
    toml = write_project(tmp_path / "project", chat_model, {"train.eval_every": 0, "train.save_adapter": True})
    tiller("run", toml, "--dir", tmp_path / "run")
    return tmp_path / "run"


def test_a_run_whose_metrics_and_toml_were_deleted_goes_on_from_its_checkpoint(run, tiller, tmp_path):
    shutil.copytree(run, whole := tmp_path / "whole")
    for name in ("metrics.jsonl", "session.toml"):
        (run / name).unlink()
    before = contents(run)
    tiller("resume", run, set=["train.stepz=6"], status=2)
    assert contents(run) == before
    for each in (run, whole):
        tiller("resume", each, set=["train.steps=6"])
    (metrics, rollouts), (all_metrics, all_rollouts) = tiller.history(run), tiller.history(whole)
    assert (metrics, rollouts) == (all_metrics[4:], all_rollouts)
    assert (run / "session.toml").read_text() == (whole / "session.toml").read_text()


def test_recovery_waits_for_an_accepted_command_and_keeps_what_it_takes_off(run, tiller):
    (run / "checkpoints/step-000004/checksums.json").write_text("{}")
    before, last = contents(run), (run / "rollouts.jsonl").read_bytes().splitlines()[-1]
    tiller("resume", run, set=["seed=5"], status=2)
    assert contents(run) == before
    assert "set-aside" in tiller("resume", run).stdout
    assert last in set_aside(run)


def test_saving_the_adapter_keeps_the_users_files(run, tiller):
    (run / "adapter/notes.txt").write_text("mine")
    (run / "adapter/adapter_config.json").write_text("tuned by hand")
    earlier = (run / "adapter/adapters.safetensors").read_bytes()
    tiller("resume", run, set=["train.steps=5"])
    assert (run / "adapter/notes.txt").read_text() == "mine"
    assert set_aside(run) == b"tuned by hand"
    assert (run / "adapter/adapters.safetensors").read_bytes() != earlier


def test_exports_and_pictures_replace_nothing(run, tiller, tmp_path):
    mine = [tmp_path / name for name in ("curves.png", "a\x1b[2J.csv.partial")]
    for path in mine:
        path.write_text("mine")
    assert "--overwrite" in tiller("compare", run, "--png", mine[0], status=2).stderr
    assert "a\\x1b[2J.csv" in tiller("export", run, "--as", "csv", "--to", mine[1].with_suffix("")).stdout
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_failed_run_leaves_the_users_empty_folder(tmp_path, chat_model, tiller):
    (tmp_path / "mine").mkdir()
    tiller(
        "run",
        write_project(tmp_path / "project", chat_model),
        "--dir",
        tmp_path / "mine",
        set=["data.holdout=99"],
        status=2,
    )
    assert list((tmp_path / "mine").iterdir()) == []


def test_reloading_rewards_keeps_an_edit_that_is_in_no_version(run, tiller, tmp_path):
    (run / "rewards/current/rewards.py").write_text(edit := VOWELS + "# in the session\n")
    (tmp_path / "project/rewards.py").write_text(VOWELS + "# in the original\n")
    assert "is kept as" in tiller("resume", run, "--reload-rewards").stdout
    assert set_aside(run) == edit.encode()


def test_a_hand_edit_outlives_a_live_edit_and_a_moved_folder_is_not_made_again(endless, tiller):
    session = endless()
    (runner := Runner(session, attended=False)).start()
    try:
        wait_until(lambda: session.steps_done)
        session.toml_path.write_text(session.toml_path.read_text().replace("warmup_steps = 0", "warmup_steps = 3"))
        runner.send(Edit({"train.weight_decay": 0.5}))
        wait_until(lambda: len(session.revisions) == 2)
        train = read_document(session.toml_path)["train"]
        assert (train["warmup_steps"], train["weight_decay"], session.settings.train.warmup_steps) == (3, 0.5, 0)
        session.toml_path.write_text("half typed [")
        runner.send(Edit({"train.weight_decay": 0.25}))
        wait_until(lambda: len(session.revisions) == 3)
        assert set_aside(session.folder) == b"half typed ["
        moved = session.folder.rename(session.folder.with_name("moved"))
        assert runner.wait(60)
    finally:
        runner.send(Stop())
        runner.wait()
    assert "was moved" in str(runner.error)
    session.is_locked()
    assert not session.folder.exists()
    tiller("resume", moved, set=[f"train.steps={Session(moved).steps_done + 1}"])


def test_a_fork_survives_the_pruning_of_its_checkpoint(run, tmp_path, monkeypatch):
    def pruning(source, target):
        shutil.rmtree(run / "checkpoints/step-000004", ignore_errors=True)
        os.link(source, target)

    monkeypatch.setattr(checkpoints, "link_or_copy", pruning)
    child = fork_session(Session(run), None, tmp_path / "fork", {}, Control())
    assert (child.steps_done, child.checkpoints.steps(), child.checkpoints.is_whole(2)) == (2, [0, 2], True)


def test_a_damaged_or_read_only_session_is_named_and_hides_no_other(run, tiller, tmp_path, monkeypatch):
    for number, line in enumerate(["[1]", "7", "{}", '{"event": "edit", "settings": 3}']):
        journal = shutil.copytree(run, tmp_path / f"home/sessions/bad-{number}") / "journal.jsonl"
        journal.write_text(f"{line}\n{journal.read_text()}")
    assert sorted("damaged" in json.dumps(row).replace(str(tmp_path), "") for row in tiller.json("list")) == [
        False,
        *[True] * 4,
    ]
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anywhere.
    assert "is read-only" in tiller("resume", run, status=2).stderr


@pytest.mark.slow
def test_a_chosen_value_outlives_a_change_of_method_though_it_was_the_default(tmp_path, chat_model, tiller):
    toml = write_project(
        tmp_path / "project", chat_model, {"method.epsilon": 0.2, "train.steps": 1, "train.eval_every": 0}
    )
    tiller("run", toml, "--dir", tmp_path / "run")
    tiller("fork", tmp_path / "run", "--dir", tmp_path / "fork", set=["method.name=gspo"])
    tiller("run", toml, "--dir", tmp_path / "other", set=["method.name=dr_grpo", "method.scale_rewards="])
    toml = write_project(
        tmp_path / "project", chat_model, {"method.scale_rewards": "group", "train.steps": 1, "train.eval_every": 0}
    )
    tiller("run", toml, "--dir", tmp_path / "chosen", set=["method.name=dr_grpo"])
    tiller("fork", tmp_path / "chosen", "--dir", tmp_path / "back", set=["method.name=grpo"])
    tiller("fork", tmp_path / "back", "--dir", tmp_path / "again", set=["method.name=dr_grpo"])
    methods = {name: Session(tmp_path / name).settings.method for name in ("fork", "other", "chosen", "again")}
    assert methods["fork"].epsilon == 0.2
    assert [methods[name].scale_rewards for name in ("other", "chosen", "again")] == ["none", "group", "group"]


def test_check_refuses_an_adapter_of_another_rank(run, tiller, tmp_path):
    said = tiller("check", tmp_path / "project/run.toml", set=[f"model.adapter={run}/adapter", "lora.rank=8"], status=2)
    assert "lora.rank: the adapter" in said.stderr


def test_rows_exported_after_a_fork_from_kto_are_sampled_ones_with_their_system_prompt(tmp_path, chat_model, tiller):
    toml = write_method_project(
        tmp_path, chat_model, "kto", {"train.steps": 1, "train.eval_every": 0, "data.holdout": 0}
    )
    rows = [
        {"prompt": f"{n}?", "completion": f"given {n}", "label": n % 2 == 0, "System": "be brief"} for n in range(8)
    ]
    tiller("run", toml, "--dir", tmp_path / "kto", set=[f"data.source={write_rows(tmp_path / 'kto.jsonl', rows)}"])
    changes = [
        "method.name=grpo",
        "rewards.length.function=length",
        "rewards.length.min_length=9",
        "train.steps=2",
        "method.max_completion_length=16",
    ]
    tiller("fork", tmp_path / "kto", "--dir", tmp_path / "grpo", set=changes)
    tiller("resume", tmp_path / "grpo")
    tiller("export", tmp_path / "grpo", "--as", "sft", "--min-reward", -9, "--to", tmp_path / "out.jsonl")
    exported = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert {(row["step"], row["system"]) for row in exported} == {(2, "be brief")}
