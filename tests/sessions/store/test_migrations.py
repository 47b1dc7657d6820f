"""Sessions are given an earlier release's layout here. tests/end_to_end/test_stored_sessions.py has real ones."""

import json
import tomllib

import pytest
import tomli_w

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group
from sessions.editing.inputs import accept_changed_inputs
from sessions.editing.outside_edits import hand_edits
from sessions.editing.partitions import with_partition
from sessions.store.session import Session
from sessions.store.writer import Writer
from tests.builders import text
from tests.builders.judges import judge_changes
from tests.builders.text import TEMPLATE, new_session, with_template, write_model, write_project, write_rows

OF_24C6F1B = {"use_validation_file": True, "extra_columns": True, "thinking": "template"}
OF_C087920 = {"encoding": None, "max_characters": None, "conversational": None}
USER = [{"role": "user", "content": "Pick."}]


def as_stored(session, data, *logged):
    """With those `[data]` keys, of which None is absent, and with a step that logged each (prompt, columns, images)."""

    def aged(document):
        document["data"] = {key: value for key, value in (document["data"] | data).items() if value is not None}
        for reward in document["rewards"]:
            reward.pop("show_images", None)
        return document

    entries = [{key: each for key, each in entry.items() if key != "partition"} for entry in session.entries]
    entries = [entry | {"settings": aged(entry["settings"])} if "settings" in entry else entry for entry in entries]
    session.journal.path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    session.toml_path.write_text(tomli_w.dumps(aged(tomllib.loads(session.toml_path.read_text()))))
    groups = [Group(1, 0, prompt, None, None, columns, [], images=images) for prompt, columns, images in logged]
    session.rollouts.append(group.to_json() for group in groups)
    stored = Session(session.folder)
    assert not hand_edits(stored)
    return stored


def misreading(session):
    settings = with_partition(session, session.engine_settings(session.revision))
    return session.migration.describe_misreading(session.settings.data, settings, Control())


@pytest.mark.parametrize(
    ("layout", "columns", "ignored"),
    [
        (OF_24C6F1B, {"question": "?", "answer": "B", "id": 3}, None),
        (OF_24C6F1B, {"question": "?", "choices": ["a"], "hint": "b", "context": "c"}, ["choices", "hint"]),
        (OF_24C6F1B, {"prompt": USER, "context": "c"}, ["context"]),
        (OF_24C6F1B, {"prompt": "?", "input": "a", "text": "b"}, ["input", "text"]),
        (OF_24C6F1B, {"image2": "b.png", "image": "a.png", "text": "the answer"}, ["image2"]),
        (OF_24C6F1B, {"question": "?", "left": None, "right": None, "system": None}, ["right"]),
        (OF_C087920, {"question": "?", "context": "c", "system_prompt": "s"}, ["context", "system_prompt"]),
        (OF_C087920, {"instruction": "?", "input": "a", "history": [["b", "c"]]}, None),
    ],
)
def test_columns_that_a_run_never_read_are_ignored(tmp_path, chat_model, layout, columns, ignored):
    images = ["a.png"] if columns.keys() & {"image", "left"} else []
    session = as_stored(new_session(tmp_path, chat_model), layout, ("?", columns, images))
    assert session.settings.data.columns.ignore == ignored


def test_opening_writes_nothing_and_what_was_inferred_outlasts_the_logs(tmp_path, chat_model):
    session = as_stored(new_session(tmp_path, chat_model), OF_24C6F1B, ("?", {"prompt": "?", "choices": ["a"]}, []))
    assert [entry["event"] for entry in session.entries] == ["created"]
    with Writer(session) as writer:
        accept_changed_inputs(writer)
    session.rollouts.path.unlink()
    reopened = Session(session.folder)
    assert (reopened.settings.data.columns.ignore, reopened.migration.is_pending) == (["choices"], False)


def test_a_new_session_needs_none(tmp_path, chat_model):
    session = new_session(tmp_path, chat_model, judge_changes())
    assert (session.migration.is_needed, session.settings.judges[0].show_images) == (False, True)


def test_a_judge_goes_on_reading_text(tmp_path, chat_model):
    session = as_stored(new_session(tmp_path, chat_model, judge_changes()), OF_24C6F1B)
    assert session.settings.judges[0].show_images is False


@pytest.mark.parametrize(
    ("switch", "tokens", "options"),
    [
        (True, ["<think>", "</think>"], {"enable_thinking": True}),
        (True, [], {"enable_thinking": False}),
        (False, [], None),
    ],
)
def test_a_model_goes_on_thinking_as_mlx_lm_had_decided(tmp_path, monkeypatch, switch, tokens, options):
    monkeypatch.setitem(text.SMALL, "vocab_size", len(text.VOCABULARY) + 2)
    template = "{{ enable_thinking }}" + TEMPLATE if switch else TEMPLATE
    model = with_template(write_model(tmp_path / "model"), template, tokens)
    assert as_stored(new_session(tmp_path / "project", model), OF_C087920).settings.data.template_options == options


@pytest.mark.parametrize(("saved_in", "encoding"), [("cp1252", "cp1252"), ("utf-16", "auto")])
def test_a_csv_that_was_read_as_western_still_is(tmp_path, chat_model, saved_in, encoding):
    (source := tmp_path / "rows.csv").write_bytes("prompt,answer\n10² – ½,99.5\n".encode(saved_in))
    session = new_session(tmp_path / "project", chat_model, {"data.source": str(source)})
    assert as_stored(session, OF_C087920).settings.data.encoding == encoding


def test_a_run_whose_logs_are_gone_says_which_column_it_would_now_show(tmp_path, chat_model):
    session = as_stored(new_session(tmp_path, chat_model, {"curriculum": None, "data.holdout": 0}), OF_24C6F1B)
    assert misreading(session) == ""
    write_rows(tmp_path / "rows.jsonl", [{"question": "Pick.", "choices": ["cat", "dog"], "answer": "B"}])
    assert "the column 'choices'" in misreading(session)


def test_a_run_that_would_read_its_prompts_otherwise_says_so_as_it_resumes(tiller, tmp_path, chat_model):
    toml = write_project(
        tmp_path, chat_model, {"curriculum": None, "data.holdout": 0, "train.steps": 1, "train.batch_size": 1}
    )
    write_rows(tmp_path / "rows.jsonl", [{"prompt": json.dumps(USER), "answer": "a"}])
    tiller("run", toml, "--dir", run := tmp_path / "run")
    Session(run).rollouts.path.unlink()
    as_stored(Session(run), OF_24C6F1B, (json.dumps(USER), {"prompt": json.dumps(USER), "answer": "a"}, []))
    refusal = tiller("resume", run, set=["train.steps=2"], status=2).stderr
    assert "as another prompt" in refusal
    tiller("resume", run, "--accept-changes")
    assert Session(run).groups(2)[0].prompt == USER


def test_a_removed_setting_is_refused_in_the_toml_of_a_new_session(tmp_path, chat_model):
    session = new_session(tmp_path, chat_model)
    session.toml_path.write_text(session.toml_path.read_text().replace("[data]\n", "[data]\nextra_columns = false\n"))
    with pytest.raises(InputError, match="no longer exists"):
        hand_edits(session)
