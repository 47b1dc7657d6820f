"""Real processes on real terminals, which go away."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest

from benchmarks.terminal import TILLER
from sessions.link.attaching import attach
from sessions.link.messages import Resume, Stop
from sessions.store.revisions import Edit
from sessions.store.session import CUT_OFF, RunState, Status
from tests.builders.text import wait_until

pytestmark = pytest.mark.slow


def trains_on(session, steps=5):
    done = session.steps_done
    wait_until(lambda: session.steps_done >= done + steps)


def starts(session):
    return [entry["event"] for entry in session.entries].count("started")


def has_gone_quiet(screen):
    before = screen.bytes_read
    time.sleep(1.2)
    return screen.bytes_read == before


@pytest.fixture
def ssh(tmp_path):
    """The start of a command that logs in to an sshd of the test's own."""
    if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("sshd is not installed")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    (tmp_path / "sshd.conf").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
    )
    with subprocess.Popen(
        [sshd, "-D", "-e", "-f", tmp_path / "sshd.conf"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert "listening" in (said := server.stderr.readline()), said
            options = ["-F", "none", "-o", f"UserKnownHostsFile={tmp_path}/known", "-o", "IdentitiesOnly=yes"]
            yield ["ssh", "-t", *options, "-i", tmp_path / "user", "-p", port, f"{getpass.getuser()}@127.0.0.1"]
        finally:
            server.kill()


def test_over_ssh_a_run_outlives_its_client_and_is_attached_to_and_edited(endless, terminal, ssh):
    session = endless()

    def log_in(command):
        environment = ["env", f"TILLER_HOME={os.environ['TILLER_HOME']}", "LANG=C.UTF-8", "OPENBLAS_NUM_THREADS=1"]
        return terminal(*ssh, shlex.join([*environment, *TILLER, command, str(session.folder)]))

    first = log_in("resume")
    first.sees("adv")
    first.process.kill()
    time.sleep(1)
    trains_on(session, 20)
    watcher = log_in("open")
    watcher.sees("Watching a run in another process")
    watcher.process.kill()

    second = log_in("resume")
    second.sees("b detach")
    second.press("e")
    second.sees("def vowels")
    second.press("#over_ssh\r")
    second.sees("#over_ssh")
    second.press("\x13")
    wait_until(lambda: session.metrics.last()["reward_version"] == 2)
    second.sees("rewards v2")
    second.press("q")
    second.sees("is going in another process")
    second.press("y")
    second.sees("is saved at step")
    assert starts(session) == 1
    assert "#over_ssh" in session.reward_code()["rewards.py"]
    assert [row["step"] for row in session.metrics.rows()] == list(range(1, session.steps_done + 1))
    assert session.status() == Status(RunState.STOPPED, "quit")


def test_a_closed_terminal_that_sends_no_signal_pauses_a_run_that_says_so(endless, terminal):
    session = endless({"train.on_disconnect": "pause"})
    screen = terminal(*TILLER, "resume", session.folder, controlling=False)
    screen.sees("adv")
    screen.hang_up()
    wait_until(lambda: session.status() == Status(RunState.PAUSED, CUT_OFF))
    wait_until(lambda: psutil.Process(screen.process.pid).cpu_percent(1) < 20)
    assert session.checkpoints.steps()[-1] == session.steps_done
    attach(session).send(Resume())
    trains_on(session)
    screen.process.terminate()
    screen.process.wait(60)
    assert (starts(session), session.status()) == (1, Status(RunState.STOPPED, "stopped by SIGTERM"))


def test_an_idle_app_draws_nothing_and_a_detached_run_goes_on(endless, terminal):
    session = endless()
    screen = terminal(*TILLER, "resume", session.folder)
    screen.sees("adv")
    screen.press(" ")
    screen.sees("‖ paused")
    wait_until(lambda: has_gone_quiet(screen))
    screen.press("e")
    screen.sees("def vowels")
    wait_until(lambda: has_gone_quiet(screen))
    screen.press("\x1b")
    screen.sees("Curves")
    screen.press(" ")
    screen.sees("● training")
    screen.press("b")
    screen.sees("goes on in the background")
    assert screen.process.wait(60) == 0
    screen.hang_up()
    trains_on(session)
    (attachment := attach(session)).send(Stop())
    attachment.wait()
    assert [row["step"] for row in session.metrics.rows()] == list(range(1, session.steps_done + 1))


@pytest.mark.parametrize("options", [[], ["--headless"]])
def test_a_client_that_stops_reading_stops_neither_the_run_nor_a_signal(endless, terminal, options):
    session = endless()
    screen = terminal(*TILLER, "resume", session.folder, *options)
    screen.sees("step [1-9]")
    screen.stall()
    trains_on(session, 30)
    screen.process.send_signal(signal.SIGTERM)
    screen.process.wait(60)
    assert session.status() == Status(RunState.STOPPED, "stopped by SIGTERM")
    assert session.checkpoints.steps()[-1] == session.steps_done


def test_a_headless_run_outlives_a_hang_up(endless, terminal):
    session = endless()
    screen = terminal(*TILLER, "resume", session.folder, "--headless")
    screen.sees("step [1-9]")
    screen.hang_up()
    time.sleep(1)
    trains_on(session)
    assert attach(session).apply(Edit({"train.steps": session.steps_done + 100}))
    assert screen.process.wait(60) == 0
