"""`tiller new`, from the shell."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest

from engine.core.control import Control
from engine.data.dataset import load_dataset
from engine.settings.loading import load_settings
from sessions.editing.starting import create_runs
from sessions.store.home import find_session


def ticket(n):
    return {"id": n, "ticket": f"Order {n} came to the wrong door", "record": {"order": n, "role": "buyer"}}


@pytest.fixture
def new(tiller, chat_model):
    return lambda *words, **options: tiller("new", *words, "--model", chat_model, **options)


@pytest.mark.parametrize(
    ("name", "to"),
    [("t.jsonl", "a/b/run.toml"), ("~ 'x\n/t.jsonl", "run.toml"), ("~t.jsonl", "run.toml"), ("t.jsonl", "../out.toml")],
)
def test_paths_and_text_come_back_from_the_file_as_they_were(name, to, new, save):
    data, told = save(ticket, name=name), 'Say """it""" \\ # as\nJSON\x7f.'
    new(data, "--to", to, "--instruction", told)
    settings = load_settings(Path(to))
    assert (settings.data.source, settings.data.instruction) == (str(data), told)
    assert Path(tomllib.loads(Path(to).read_text())["data"]["source"]).is_absolute() == name.startswith("~")


def test_no_file_is_replaced_unasked(new, save):
    data = save(ticket)
    Path("sft.toml").write_text("mine")
    Path("my_reward.py").write_text("mine")
    assert "--force" in new(data, "--sft-first", status=2).stderr
    assert not Path("grpo.toml").exists()
    assert ".toml" in new(data, "--to", data, "--force", status=2).stderr
    new(data, "--sft-first", "--force", "--reward", "own")
    assert Path("my_reward.py").read_text() == "mine"
    assert load_settings(Path("sft.toml")).rewards[0].file == str(Path("my_reward_2.py").resolve())


def test_without_a_terminal_it_says_what_it_lacks(tiller, save):
    assert "tiller new FILE" in tiller("new", status=2).stderr
    told = tiller("new", save(ticket), status=2).stderr
    assert "--model" in told
    assert "SmolLM2-135M-Instruct  (text, 270 MB download, fits)" in told
    assert "holds no model" in tiller("new", "rows.jsonl", "--model", "./nowhere", status=2).stderr


def test_in_a_terminal_it_asks_and_asks_again(tiller, save, chat_model, monkeypatch):
    monkeypatch.setattr("tiller.commands.new.has_terminal", lambda: True)
    Path("run.toml").write_text("mine")
    replies = [save(ticket), "", "99", "record", "", "As JSON.", "./nowhere", chat_model, "own", "other"]
    shown = tiller("new", typed="".join(f"{reply}\n" for reply in replies)).stdout
    assert "holds no model" in shown
    assert "As JSON.\n\n            Order 0 came" in shown
    settings = load_settings(Path("other.toml"))
    assert (settings.data.columns.named, settings.reward_names) == (
        {"prompt": "ticket", "answer": "record"},
        ["my_reward"],
    )
    assert Path("run.toml").read_text() == "mine"


@pytest.mark.parametrize("verb", ["check", "run"])
def test_a_data_file_points_to_new(verb, tiller, save):
    save(ticket, name="my rows.csv")
    assert "tiller new 'my rows.csv'" in tiller(verb, "my rows.csv", status=2).stderr


def test_sft_first_holds_out_the_same_rows_and_teaches_records_as_json(new, save):
    new(save(ticket), "--sft-first", "--to", "tickets.toml")
    first, second = (run.settings for run in create_runs([Path("tickets-sft.toml"), Path("tickets.toml")]))
    taught, rewarded = (load_dataset(each.data, Control(), each.method) for each in (first, second))
    assert taught.held_out.indices == rewarded.held_out.indices != []
    assert taught.train.examples[0].responses[0].text == json.dumps(ticket(0)["record"])
    assert first.reward_names == second.reward_names == ["json_match"]


@pytest.mark.slow
def test_the_files_run_by_the_command_that_is_printed(tiller, new, save):
    told = json.loads(new(save(ticket, 3), "--sft-first", "--reward", "own", "--json").stdout)
    tiller(*shlex.split(told["next"][-1])[1:], "--set", "train.steps=1")
    assert [find_session(name).steps_done for name in ("sft-1", "grpo-1")] == [1, 1]
