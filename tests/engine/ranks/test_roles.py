"""Data-parallel runs, started by MLX's own launcher on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sessions.link.attaching import attach
from sessions.store.revisions import Edit
from sessions.store.session import RunState, Session
from sessions.store.sweep import Sweep
from tests.builders.episodes import write_episodes
from tests.builders.responses import write_teacher
from tests.builders.sessions import numbers_apart
from tests.builders.text import wait_until, write_project, write_rows

pytestmark = pytest.mark.slow


def free_ports(count):
    while True:
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


@contextlib.contextmanager
def launched(ranks, *arguments):
    programs = Path(sys.executable).parent
    launcher = [programs / "mlx.launch", "--backend", "ring", "-n", ranks, "--hosts", "127.0.0.1"]
    command = [*launcher, "--starting-port", free_ports(ranks), sys.executable, programs / "tiller", *arguments]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def to_the_end(ranks, *arguments):
    with launched(ranks, *arguments) as process:
        wait_until(lambda: process.poll() is not None, 180)
        return process.stdout.read()


def rank_of(launcher, rank):
    return next(each for each in psutil.Process(launcher.pid).children() if each.environ()["MLX_RANK"] == str(rank))


def check_same_to_rounding(first, second):
    numbers = [], []
    logs = [[list(log.rows()) for log in session.step_logs] for session in (first, second)]
    assert numbers_apart(logs[0], numbers[0]) == numbers_apart(logs[1], numbers[1])
    assert numbers[0] == pytest.approx(numbers[1], rel=2e-3, abs=2e-4), first.name


def test_two_ranks_give_one_processs_results_under_every_kind_of_method(tmp_path, chat_model, tiller):
    changes = {"train.steps": 2, "train.batch_size": 3, "train.learning_rate": 1e-4, "curriculum": None}
    toml = write_project(tmp_path / "project", chat_model, changes)
    rows = [{"prompt": f"say {n}?", "chosen": "ab" * (1 + n % 3), "rejected": f"x{n}"} for n in range(12)]
    write_rows(toml.with_name("rows.jsonl"), rows)
    teacher = write_teacher(tmp_path / "teacher")
    (gkd := tmp_path / "gkd.toml").write_text(
        f'model.name = "{chat_model}"\ndata = {{ source = "project/rows.jsonl", holdout = 3 }}\n'
        f'method = {{ name = "gkd", teacher_model = "{teacher}", lmbda = 1.0, max_completion_length = 4 }}\n'
        "train = { steps = 1, batch_size = 1 }"
    )
    methods = 'sweep.method.name=["grpo", "ppo", "dpo", "kto"]'
    tiller("run", toml, "--dir", tmp_path / "one", set=[methods])
    assert "is finished" in (output := to_the_end(2, "run", toml, "--dir", tmp_path / "two", "--set", methods)), output
    for one, two in zip(Sweep(tmp_path / "one").sessions, Sweep(tmp_path / "two").sessions, strict=True):
        assert one.steps_done == 2
        check_same_to_rounding(one, two)
    tiller("run", gkd, "--dir", tmp_path / "gkd-one")
    assert "Finished" in (output := to_the_end(2, "run", gkd, "--dir", tmp_path / "gkd-two")), output
    check_same_to_rounding(Session(tmp_path / "gkd-one"), Session(tmp_path / "gkd-two"))


def test_two_ranks_play_and_score_the_episodes_that_one_would(tmp_path, chat_model, tiller):
    changes = {"train.steps": 2, "train.batch_size": 3, "train.learning_rate": 1e-4, "train.eval_every": 0}
    reward = "def vowels(completions, environments, **row):\n    return [len(each.heard) for each in environments]"
    toml = write_episodes(tmp_path / "project", chat_model, changes=changes, reward_code=reward)
    tiller("run", toml, "--dir", tmp_path / "one")
    assert "Finished" in (output := to_the_end(2, "run", toml, "--dir", tmp_path / "two")), output
    check_same_to_rounding(Session(tmp_path / "one"), Session(tmp_path / "two"))


def test_a_lost_rank_leaves_a_checkpoint_that_resumes_on_any_number(tmp_path, chat_model, tiller):
    changes = {"train.steps": 10**6, "train.eval_every": 0, "train.checkpoint_every": 0, "train.learning_rate": 1e-5}
    changes["method.beta"] = 0.04
    toml, session = write_project(tmp_path / "project", chat_model, changes), Session(tmp_path / "run")
    with launched(2, "run", toml, "--dir", session.folder) as process:
        wait_until(lambda: session.steps_done >= 2, 120)
        attach(session).apply(Edit({"rewards.vowels.weight": 2.0}))
        edited_at = session.revision.first_step
        wait_until(lambda: session.steps_done > edited_at)
        rank_of(process, 1).kill()
        wait_until(lambda: process.poll() is not None)
    # The launcher stops the others when one fails, so either may be first to tell.
    assert session.status().reason.startswith(("A rank was lost", "stopped by SIGTERM"))
    lost_at = session.steps_done
    assert session.checkpoints.steps()[-1] == lost_at
    output = to_the_end(3, "resume", session.folder, "--set", f"train.steps={lost_at + 2}")
    assert "Finished" in output, output
    tiller("resume", session.folder, set=[f"train.steps={lost_at + 3}"])

    tiller("run", toml, "--dir", tmp_path / "one", set=[f"train.steps={edited_at - 1}"])
    tiller("resume", tmp_path / "one", set=["rewards.vowels.weight=2.0", f"train.steps={lost_at + 3}"])
    check_same_to_rounding(Session(tmp_path / "one"), session)


def test_a_rank_that_hangs_does_not_keep_the_first_from_saving_and_ending(tmp_path, chat_model):
    toml = write_project(tmp_path / "project", chat_model, {"train.steps": 10**6, "train.eval_every": 0})
    session = Session(tmp_path / "run")
    with launched(2, "run", toml, "--dir", session.folder) as process:
        wait_until(lambda: session.steps_done, 120)
        rank_of(process, 1).suspend()
        rank_of(process, 0).terminate()
        wait_until(lambda: not session.is_locked())
    assert (session.status().state, session.checkpoints.steps()[-1]) == (RunState.STOPPED, session.steps_done)
