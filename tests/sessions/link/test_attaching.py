"""A run in one place, controlled from another through its socket."""

import io
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from engine.core.errors import InputError, Message
from engine.core.events import GroupsUpdated, Progress
from engine.core.records import Question
from sessions.diagnoses.findings import Finding
from sessions.link import serving
from sessions.link.attaching import attach
from sessions.link.messages import (
    Answered,
    Diagnosed,
    Left,
    Pause,
    Resume,
    StatusChanged,
    Step,
    Stop,
    encode,
    read_messages,
)
from sessions.link.sockets import connect
from sessions.running.runner import Runner
from sessions.store.revisions import Edit
from sessions.store.session import CUT_OFF, RunState, Session, Status
from tests.builders.text import group_of, wait_until
from tests.tui.driving import using


@pytest.fixture
def live(endless):
    runners = []

    def starting(changes=None, name="project", attended=False):
        session = endless(changes, name)
        runners.append(Runner(session, attended=attended))
        runners[-1].start()
        wait_until(lambda: session.steps_done)
        return session, runners[-1]

    yield starting
    for runner in runners:
        runner.send(Stop())
        runner.wait()


def trains_on(session):
    done = session.steps_done
    wait_until(lambda: session.steps_done >= done + 2)


def pauses(session):
    wait_until(lambda: session.status().state is RunState.PAUSED and session.steps_done in session.checkpoints.steps())
    return session.steps_done


def test_messages_cross_as_they_are_and_unknown_ones_are_passed_over():
    messages = [
        Edit({"train.steps": 5, "rewards.a.weight": 1.0, "curriculum": None}, {"a.py": "# \udce9\n"}, {"a.py": "00"}),
        GroupsUpdated([group_of(["\x1b[2J", "é"], answer={"n": [1]}, prompt=[{"role": "user", "content": "q"}])]),
        Answered(Question("q"), group_of(["a"]).rollouts),
        StatusChanged(Status(RunState.PAUSED, "why")),
        Diagnosed(3, Finding("ties", {"share": 0.5})),
        Left(was_cut_off=True),
    ]
    stream = io.BytesIO(b'["FromALaterVersion", {}]\nnot json\n' + b"".join(map(encode, messages)))
    assert list(read_messages(stream)) == messages


def test_text_that_can_be_translated_keeps_its_key_and_values():
    [progress] = read_messages(io.BytesIO(encode(Progress(Message("loading {name}", name="{a}.csv")))))
    text = progress.activity
    assert (text, text.key, text.values) == ("loading {a}.csv", "loading {name}", {"name": "{a}.csv"})


@pytest.mark.slow
def test_a_headless_run_is_paused_stepped_edited_and_left_going(live):
    session, runner = live(name="a-folder-whose-name-is-long-" * 6)
    attachment = attach(session)
    attachment.send(Pause())
    paused_at = pauses(session)
    with pytest.raises(InputError, match="NameError"):
        attachment.apply(Edit(code={"rewards.py": "def vowels(a, b): return oops"}))
    assert f"From step {paused_at + 1}" in attachment.apply(Edit({"rewards.vowels.weight": 2.0}))
    attachment.send(Step())
    wait_until(lambda: session.steps_done > paused_at)
    assert pauses(session) == paused_at + 1
    attachment.let_go()
    assert not runner.wait(0.3)

    attachment = attach(session)
    attachment.send(Resume())
    trains_on(session)
    attachment.send(Stop())
    assert attachment.wait(60)
    assert (attachment.error, session.is_locked(), session.status().state) == (None, False, RunState.STOPPED)
    assert [row["reward_version"] for row in session.metrics.rows()][paused_at - 1 : paused_at + 1] == [1, 2]


def test_the_socket_is_short_private_and_removed(live):
    session, runner = live()
    path = Path(session.address_path.read_text())
    assert len(bytes(path)) < 104
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    if os.getuid() == 0:
        program = f"import os, socket; s = socket.socket(socket.AF_UNIX); os.setuid(65534); s.connect({str(path)!r})"
        assert (
            "PermissionError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
        )
    runner.send(Stop())
    runner.wait()
    assert not path.parent.exists()
    assert attach(session) is None


def test_a_socket_that_the_system_cleared_away_comes_back(live, monkeypatch):
    monkeypatch.setattr(serving, "_SECONDS_BETWEEN_LOOKS", 0.05)
    session, _ = live()
    shutil.rmtree(Path(session.address_path.read_text()).parent)
    attach(session, patience=60).send(Pause())
    assert pauses(session)


@pytest.mark.slow
def test_a_client_that_never_reads_holds_nothing_up(live):
    session, runner = live({"method.num_generations": 32})
    with connect(session):
        wait_until(lambda: session.steps_done > 30)
        runner.send(Stop())
        assert runner.wait(60)


@pytest.mark.slow
def test_a_copy_of_a_live_session_is_a_run_of_its_own(live, tmp_path, tiller):
    session, runner = live()
    runner.send(Pause())
    paused_at = pauses(session)
    copy = Session(shutil.copytree(session.folder, tmp_path / "copy"))
    tiller("resume", copy.folder, set=[f"train.steps={paused_at + 2}"])
    assert (copy.steps_done, session.steps_done, len(session.revisions)) == (paused_at + 2, paused_at, 1)
    attach(session).send(Resume())
    trains_on(session)


@pytest.mark.parametrize("choice", ["continue", "pause"])
def test_a_run_that_loses_its_terminal_does_as_its_setting_says(live, choice):
    session, runner = live({"train.on_disconnect": choice}, attended=True)
    runner.go_on_alone()
    if choice == "pause":
        pauses(session)
        assert session.status().reason == CUT_OFF
        attach(session).send(Resume())
    trains_on(session)


def test_resume_edits_a_live_run_and_follows_it_to_its_end(live, tiller):
    session, runner = live(attended=True)
    runner.send(Pause())
    end = pauses(session) + 3
    assert "fork" in tiller("resume", session.folder, set=["seed=1"], status=2).stderr
    output = tiller("resume", session.folder, set=[f"train.steps={end}"]).stdout
    assert all(text in output for text in ("Attached", f"step {end}/{end}", f"Finished at step {end}"))
    assert [entry["event"] for entry in session.entries].count("started") == 1
    assert not runner.wait(0)


@pytest.mark.slow
async def test_the_app_attaches_with_full_control_and_detaches(live):
    session, runner = live()
    async with using(session, train=True) as user:
        await user.sees("● training", "adv")
        paused_at = await user.pauses()
        await user.press("e")
        await user.sees("def vowels")
        await user.press("shift+tab", *"0.5", "ctrl+s")
        await user.sees("rewards v2", f"From step {paused_at + 1}")
        await user.press("space")
        await user.trains_to(paused_at + 2)
        await user.sees("time: ", "gradient")
        await user.press("b")
        await user.until(lambda: user.app.return_code is not None)
    trains_on(session)
    assert [thread.name for thread in threading.enumerate()].count("tiller-runner") == 1
    assert not runner.wait(0)


def test_a_mac_is_kept_awake_only_while_training(live, tmp_path, monkeypatch):
    (program := tmp_path / "bin" / "caffeinate").parent.mkdir()
    program.write_text(f'#!/bin/sh\necho $$ "$@" >> {tmp_path}/calls\nexec sleep 60\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    session, runner = live()
    wait_until(lambda: (tmp_path / "calls").exists() and (tmp_path / "calls").read_text())
    keeper, *arguments = (tmp_path / "calls").read_text().split()
    assert arguments == ["-is", "-w", str(os.getpid())]
    os.kill(int(keeper), 0)
    runner.send(Pause())
    pauses(session)
    with pytest.raises(ProcessLookupError):
        os.kill(int(keeper), 0)
