import json

from sessions.editing.outside_edits import hand_edits
from sessions.store.session import Session
from tests.builders.judges import KEY, judge_changes
from tests.builders.text import new_session


def test_a_session_that_already_holds_a_secret_opens_unchanged(tmp_path, chat_model, monkeypatch):
    changes = judge_changes(url="http://localhost:1/v1", args={"user": KEY}) | {"rewards.vowels.args": {"a": KEY}}
    session = new_session(tmp_path / "project", chat_model, changes, f"def vowels(response, a): return a == {KEY!r}")
    monkeypatch.setenv("GRADER_KEY", KEY)
    older = Session(session.folder)
    assert KEY not in json.dumps(older.settings.to_document())
    assert not hand_edits(older)
