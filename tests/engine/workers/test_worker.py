import math
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from engine.core.control import Control, Interrupted
from engine.core.errors import TillerError
from engine.core.events import Notice, Progress
from engine.workers.worker import Worker, WorkerError, WorkerLost, WorkerTimeout, call_in_worker
from tests.builders.text import Recorder, wait_until

PROGRAM = """
import atexit, os, re, subprocess, tempfile, threading, time
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.workers.child import Parent

def halve(number, control):
    control.emit(Progress("halving", 1, 2))
    control.emit(Notice("It may be odd."))
    if number % 2:
        raise InputError("It is odd.")
    return number // 2 or os._exit(3)

def work(control):
    with tempfile.TemporaryDirectory(".box", dir="."):
        control.emit(Progress("working"))
        while True:
            control.poll()

def main():
    global parent
    parent = Parent()
    parent.serve(lambda request: {"value": eval(request["code"], globals())}, lambda error, _: repr(error))
"""
KEY = 'correct "horse" battery'


@pytest.fixture
def worker(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    with closing(Worker("program")) as worker:
        yield worker


def value_of(worker, code, seconds=math.inf, **options):
    return worker.call({"code": code}, seconds, Control(), **options)["value"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_large_messages_pass_whole_and_apart_from_what_is_printed(worker):
    parts, text = [], "é\n" * 10**5
    assert value_of(worker, f"[parent.send({{'n': 1}}), print('said'), {text!r}][2]", on_part=parts.append) == text
    assert (parts, worker.take_output()) == ([{"n": 1}], "said\n")


@pytest.mark.parametrize(
    ("code", "seconds", "kind", "cause"),
    [
        ("os._exit(3)", math.inf, WorkerLost, "status 3"),
        ("os._exit(4) if os.fork() else time.sleep(999)", math.inf, WorkerLost, "status 4"),
        ("time.sleep(999)", 0.1, WorkerTimeout, "0.1 s"),
        ("1 / 0", math.inf, WorkerError, "ZeroDivisionError"),
    ],
)
def test_a_failure_says_why_and_the_next_call_gets_a_new_process(worker, code, seconds, kind, cause):
    first = value_of(worker, "os.getpid()")
    with pytest.raises(kind, match=cause):
        value_of(worker, code, seconds)
    assert is_gone(first)
    assert value_of(worker, "os.getpid()") != first


def test_no_secret_comes_back(worker, monkeypatch):
    monkeypatch.setenv("GRADER_TOKEN", KEY)
    assert value_of(worker, f"print({KEY!r}) or {{{KEY!r}: [{KEY!r}]}}") == {"$GRADER_TOKEN": ["$GRADER_TOKEN"]}
    assert worker.take_output() == "$GRADER_TOKEN\n"
    with pytest.raises(WorkerError, match=r"\$GRADER_TOKEN"):
        value_of(worker, f"int({KEY!r})")


@pytest.mark.usefixtures("worker")
def test_a_named_function_gives_its_events_and_then_its_result_or_its_error():
    control = Recorder()
    assert call_in_worker("program:halve", {"number": 4}, control) == 2
    for number, cause in ((3, r"^It is odd\.$"), (0, r"^Its process ended with status 3\.$")):
        with pytest.raises(TillerError, match=cause):
            call_in_worker("program:halve", {"number": number}, control)
    assert control.events == [Progress("halving", 1, 2), Notice("It may be odd.")] * 3


def test_a_named_function_is_interrupted_and_cleans_up(worker, tmp_path, monkeypatch):
    class Impatient(Recorder):
        def poll(self):
            if self.events:
                raise Interrupted

    monkeypatch.setattr("engine.workers.worker.SECONDS_TO_ABANDON", 60)
    with pytest.raises(Interrupted):
        call_in_worker("program:work", {}, Impatient())
    assert list(tmp_path.glob("*.box")) == []


@pytest.mark.parametrize("left", ["None", "threading.Thread(target=time.sleep, args=[999]).start()"])
def test_a_normal_end_closes_files_and_ends_helpers(worker, tmp_path, left):
    value_of(worker, "globals().update(log=open('log', 'w'), box=tempfile.TemporaryDirectory('.box', dir='.'))")
    value_of(worker, f"[log.write('kept'), {left}]")
    helper = value_of(worker, "subprocess.Popen(['sleep', '999'], start_new_session=True).pid")
    assert worker.close() == 0
    assert ((tmp_path / "log").read_text(), list(tmp_path.glob("*.box"))) == ("kept", [])
    wait_until(lambda: is_gone(helper))


@pytest.mark.usefixtures("worker")
def test_a_stuck_child_and_its_helpers_end_when_the_parent_is_killed():
    helpers = "[subprocess.Popen(['sleep', '999'], start_new_session=own).pid for own in (False, True)]"
    code = f"parent.send({{'pids': [os.getpid(), *{helpers}]}}) or re.match('(a+)+$', 'a' * 99 + 'b')"
    script = (
        "from engine.core.control import Control; from engine.workers.worker import Worker\n"
        f"Worker('program').call({{'code': {code!r}}}, 999, Control(), lambda part: print(*part['pids'], flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        parent.kill()
    assert len(pids) == 3
    wait_until(lambda: all(map(is_gone, pids)))
