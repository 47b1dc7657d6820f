import json
import subprocess
import sys
import tomllib

import pytest

from sessions.store.reward_code import read_folder
from sessions.store.session import Session
from tests.builders.text import VOWELS, write_project, write_rows


@pytest.fixture
def toml(tmp_path, chat_model):
    return write_project(tmp_path / "project", chat_model)


@pytest.fixture(scope="module")
def trained(train_once, chat_model):
    return train_once(lambda folder: write_project(folder, chat_model))


@pytest.fixture
def run(trained):
    return trained()


def test_metrics_rollouts_and_eval_print_the_promised_fields(tiller, run):
    metrics = tiller.json("metrics", run)
    assert [(row["step"], "eval" in row) for row in metrics] == [(1, False), (2, True), (3, False), (4, True)]
    assert all(row["seconds"] > 0 and isinstance(row["loss"], float) for row in metrics)
    rollouts = tiller.json("rollouts", run, "--step", 3)
    assert [row["id"] for row in rollouts] == [f"3-{group}-{index}" for group in range(2) for index in range(4)]
    for row in rollouts:
        score = sum(map(row["completion"].count, "aeiou")) + len(row["completion"]) / 10
        assert (row["rewards"], row["reward"], row["reward_version"]) == ({"vowels": score}, score, 1)
        assert row["prompt"].endswith(f"{int(row['answer'])}?")
        assert (len(row["answer"]), row["bucket"]) == (3, "xy"[int(row["answer"]) % 2])
        assert row["finish"] == ("stop" if row["token_ids"][-1] in (2, 3) else "length")
        assert row["tokens"] == len(row["token_ids"]) == len(row["logprobs"])
    assert sum(row["advantage"] for row in rollouts) == pytest.approx(0, abs=1e-9)
    assert tiller.json("eval", run, "--step", 2) == [{"step": 2, **metrics[1]["eval"]}]
    assert tiller.json("eval", run, "--step", 0) == list(Session(run).evaluations.at(0))
    assert "step 4/4" in tiller("metrics", run).stdout
    assert "step 3 group 1" in tiller("rollouts", run).stdout


def test_the_session_toml_is_resolved_and_runs_as_it_is(tiller, run, tmp_path):
    stored = tomllib.loads((run / "session.toml").read_text())
    assert (stored["format"], stored["method"]["epsilon"], stored["lora"]["alpha"]) == (1, 0.2, 16)
    tiller("run", run / "session.toml", "--dir", tmp_path / "again")
    assert tiller.history(tmp_path / "again") == tiller.history(run)


def test_sessions_are_listed_and_found_by_name(tiller, toml, run):
    tiller("run", toml, set=["train.steps=1", "train.eval_every=0"])
    assert [(row["name"], row["state"], row["step"]) for row in tiller.json("list")] == [
        ("run-1", "finished", 1),
        ("run", "finished", 4),
    ]
    assert len(tiller.json("metrics", "run-1")) == 1
    assert "nearest is run-1" in tiller("metrics", "run-2", status=2).stderr
    assert "reached train.steps" in tiller("list").stdout


def test_resuming_a_finished_run_changes_nothing(tiller, run):
    before = read_folder(run)
    assert "is finished" in tiller("resume", run).stdout
    tiller("resume", run, set=["train.steps=4"])
    assert read_folder(run) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("seed=1", "tiller fork"),
        ("method.name=gspo", "tiller fork"),
        ("data.holdout=1", "tiller fork"),
        ("lora.rank=8", "new run"),
        ("model.name=other/model", "new run"),
        ("train.steps=3", "4 are already done"),
        ("train.step=9", "nearest is train.steps"),
        ("rewards.vowels.function=other", "no function 'other'"),
        ("rewards.vowels.file=missing.py", "does not exist"),
    ],
)
def test_a_refused_resume_changes_nothing(tiller, run, assignment, message):
    before = read_folder(run)
    assert message in tiller("resume", run, set=[assignment], status=2).stderr
    assert read_folder(run) == before


@pytest.mark.slow
def test_a_changed_original_is_offered_and_taken_only_when_asked(tiller, run):
    toml = run.parent / "project" / "run.toml"
    toml.with_name("helper.py").write_text("SCORE = 7\n")
    toml.with_name("rewards.py").write_text("from helper import SCORE\ndef vowels(a, b): return SCORE\n")
    assert "--reload-rewards" in tiller("resume", run, set=["train.steps=5"]).stdout
    assert "has changed" not in tiller("resume", run, "--reload-rewards", set=["train.steps=6"]).stdout
    metrics = tiller.json("metrics", run)
    assert [(row["reward_version"], row["reward"] == 7) for row in metrics[-2:]] == [(1, False), (2, True)]
    assert read_folder(run / "rewards" / "v1") == {"rewards.py": VOWELS}
    assert set(read_folder(run / "rewards" / "v2")) == {"rewards.py", "helper.py"}


def test_hand_edits_are_taken_up_and_journalled(tiller, run):
    path = run / "session.toml"
    path.write_text(path.read_text().replace("\nsteps = 4", "\nsteps = 5") + '\n[[rewards]]\nname = "cer"\n')
    (run / "rewards" / "current" / "rewards.py").write_text("def vowels(a, b): return 2\n")
    tiller("resume", run)
    assert tiller.json("metrics", run)[-1]["rewards"] == {"vowels": 2, "cer": 0}
    written = {"name": "cer", "weight": 1, "timeout": 30, "retries": 0, "concurrency": 1}
    assert tomllib.loads(path.read_text())["rewards"][1] == written
    [edit] = [entry for entry in Session(run).entries if entry["event"] == "edit"]
    assert (edit["step"], edit["files"], edit["changes"]["train.steps"]) == (5, ["rewards.py"], 5)

    text = path.read_text().replace("\nsteps = 5", "\nsteps = 6")
    path.write_text(text[: text.index("[curriculum]")] + text[text.rindex("[[rewards]]") :])
    tiller("resume", run)
    assert tiller.json("metrics", run)[-1]["rewards"] == {"cer": 0}
    assert Session(run).settings.curriculum is None

    path.write_text(path.read_text().replace("seed = 0", "seed = 1"))
    assert "tiller fork" in tiller("resume", run, status=2).stderr


@pytest.mark.slow
def test_reward_files_of_one_name_from_two_folders_stay_apart(tiller, run, tmp_path):
    (tmp_path / "rewards.py").write_text("def other(a, b): return 9\n")
    tiller("resume", run, set=["train.steps=5", f"rewards.other.file={tmp_path / 'rewards.py'}"])
    scores = tiller.json("metrics", run)[-1]["rewards"]
    assert scores["other"] == 9 != scores["vowels"]


def test_a_fork_may_change_the_method_the_seed_and_the_data(tiller, run, tmp_path):
    before, fork = read_folder(run), tmp_path / "fork"
    rows = write_rows(tmp_path / "new.jsonl", [{"prompt": f"new {n}", "bucket": "z"} for n in range(8)])
    assert "It has these: 0, 2, 4" in tiller("fork", run, "--step", 3, "--dir", fork, status=2).stderr
    assert "does not exist" in tiller("fork", run, "--dir", fork, set=["data.source=no.csv"], status=2).stderr
    tiller("fork", run, "--step", 2, "--dir", fork, set=["method.name=dapo", "seed=5", f"data.source={rows}"])
    tiller("resume", fork)
    assert [row["bucket"] for row in tiller.json("rollouts", fork, "--step", 3)] == ["z"] * 8
    assert (Session(fork).settings.method.beta, Session(fork).settings.method.epsilon_high) == (0, 0.28)
    assert read_folder(run) == before


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.source=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("model.name=./nowhere", "nowhere does not exist"),
        ("model.name=not a hub id", "could not be fetched"),
        ("model.adapter=nowhere", "adapter_config.json"),
        ("rewards.vowels.function=nothing", "no function 'nothing'"),
        ("rewards.vowels.include=['*.dat']", "matches '*.dat'"),
        ("curriculum.target=z", "not a bucket"),
        ("lora.vision=true", "text model"),
    ],
)
def test_a_run_that_cannot_start_exits_2_and_leaves_no_session(tiller, toml, tmp_path, assignment, message):
    assert message in tiller("run", toml, "--dir", tmp_path / "run", set=[assignment], status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_folder_with_content_is_never_written_over(tiller, toml, run):
    assert "tiller resume" in tiller("run", toml, "--dir", run, status=2).stderr
    before = read_folder(toml.parent)
    for command in (("run", toml, "--dir"), ("fork", run, "--dir"), ("export", run, "--to")):
        assert "not an empty folder" in tiller(*command, toml.parent, status=2).stderr
    assert read_folder(toml.parent) == before


def test_a_failing_reward_ends_a_headless_run_with_the_cause_and_can_be_mended(tiller, tmp_path, chat_model):
    code = (
        "def vowels(completions, trainer_state):\n"
        "    print('seen')\n"
        "    return [1 / (2 - trainer_state.global_step)] * len(completions)\n"
    )
    toml, run = write_project(tmp_path / "project", chat_model, reward_code=code), tmp_path / "run"
    errors = tiller("run", toml, "--dir", run, status=1).stderr
    assert "ZeroDivisionError" in errors
    assert "--reload-rewards" in errors
    [listed] = tiller.json("list")
    assert (listed["state"], listed["step"], "ZeroDivisionError" in listed["reason"]) == ("paused", 2, True)
    assert "[step 2, vowels] seen" in (run / "rewards.log").read_text()
    toml.with_name("rewards.py").write_text(VOWELS)
    tiller("resume", run, "--reload-rewards")
    assert len(tiller.json("metrics", run)) == 4


def test_ties_and_unscored_completions_are_said(tiller, tmp_path, chat_model):
    for score, remark in (("1", "Every group tied"), ("None", "None from every reward")):
        toml = write_project(tmp_path / score, chat_model, reward_code=f"def vowels(a, b): return {score}")
        assert remark in tiller("run", toml, set=["train.steps=1", "train.eval_every=0"]).stdout


def test_with_no_holdout_every_row_trains_and_eval_says_why_not(tiller, toml):
    tiller("run", toml, set=["data.holdout=0", "curriculum=", "train.steps=2", "train.batch_size=7"])
    assert len({row["prompt"] for row in tiller.json("rollouts", "run-1")}) == 14
    assert "data.holdout" in tiller("eval", "run-1", status=2).stderr


def test_data_text_is_printed_as_text(tiller, toml):
    hostile = "[/bold] \x1b[2J\x07\x9b"
    write_rows(toml.with_name("rows.jsonl"), [{"prompt": hostile, "answer": hostile, "bucket": hostile}] * 6)
    output = tiller("run", toml, set=["train.steps=1"]).stdout + tiller("rollouts", "run-1").stdout
    assert r"[/bold] \x1b[2J\x07\x9b" in output
    assert all(character.isprintable() or character == "\n" for character in output)
    assert tiller.json("rollouts", "run-1")[0]["answer"] == hostile


@pytest.mark.slow
def test_help_and_reading_a_run_load_neither_mlx_nor_its_rewards(run):
    (run / "rewards" / "v1" / "rewards.py").write_text(f"open({str(run / 'ran')!r}, 'w')")
    commands = [["--help"], ["list"], ["presets"], ["metrics", str(run)], ["rollouts", str(run)]]
    program = (
        "import sys, tui.launch; from tiller.cli import app\n"
        f"for command in {commands}: assert not app(command, standalone_mode=False)\n"
        "assert not {'mlx', 'transformers', 'datasets', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert not (run / "ran").exists()


def test_a_newer_format_is_refused_untouched(tiller, run):
    path = run / "session.toml"
    path.write_text(path.read_text().replace("format = 1", "format = 2"))
    before = read_folder(run)
    assert "Upgrade Tiller" in tiller("resume", run, set=["train.steps=9"], status=2).stderr
    assert read_folder(run) == before


def test_the_app_says_that_it_needs_a_terminal(tiller):
    assert "ssh -t" in tiller(status=2).stderr
    assert "no sessions yet" in tiller("resume", status=2).stderr
    assert "nearest preset is addition" in tiller("run", "adition", status=2).stderr


def test_doctor_names_the_device_and_a_missing_blas(tiller, monkeypatch):
    monkeypatch.setattr("engine.host.device.lacks_fast_blas", lambda: True)
    report = json.loads(tiller("doctor", "--json").stdout)
    assert report["device"][:3] in ("CPU", "GPU")
    assert any("libopenblas" in problem for problem in report["problems"])


def test_an_included_data_file_is_stored_with_the_reward(tiller, tmp_path, chat_model):
    code = "import pathlib\ndef vowels(a, b): return int(pathlib.Path(__file__).with_name('n.txt').read_text())"
    toml = write_project(tmp_path / "project", chat_model, {"train.steps": 1, "train.eval_every": 0}, code)
    toml.with_name("n.txt").write_text("5")
    assert "`include`" in tiller("run", toml, status=1).stderr
    tiller("run", toml, set=["rewards.vowels.include=['*.txt']"])
    toml.with_name("n.txt").unlink()
    tiller("resume", set=["train.steps=2"])
    assert [row["reward"] for row in tiller.json("metrics", "run-2")] == [5, 5]
