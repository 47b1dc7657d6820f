from types import SimpleNamespace

import pytest

from engine.core.errors import TillerError
from sessions.running import background
from sessions.store.session import RunState, Status
from sessions.store.writer import Writer


def test_an_open_socket_is_not_yet_a_run_that_trains(endless, monkeypatch):
    session = endless()
    with Writer(session) as writer:
        writer.record_status("stopped", 0, Status(RunState.STOPPED))
        session.address_path.touch()
        process = SimpleNamespace(poll=lambda: None, returncode=None)
        monkeypatch.setattr(background.subprocess, "Popen", lambda *_, **__: process)
        starting = SimpleNamespace(
            monotonic=lambda: 0, sleep=lambda _: writer.record_status("started", 0, Status(RunState.TRAINING))
        )
        monkeypatch.setattr(background, "time", starting)
        background.relaunch(session)
        assert session.status().state is RunState.TRAINING


@pytest.mark.slow
def test_an_edit_that_keeps_a_run_from_starting_is_told(endless):
    session = endless()
    (session.working_copy / "rewards.py").write_text("raise ValueError('mistyped')\n")
    with pytest.raises(TillerError, match=r"(?s)could not go on.*mistyped"):
        background.relaunch(session)
