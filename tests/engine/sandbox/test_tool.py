import socket
from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.rewards.scorer import Scorer
from engine.sandbox import tool
from engine.sandbox.tool import run_python
from tests.builders.text import bare_settings


@pytest.fixture(scope="module", autouse=True)
def with_a_variable():
    with pytest.MonkeyPatch.context() as monkeypatch, closing(tool._hosts):
        monkeypatch.setenv("PLANTED", "planted-value")
        yield


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("kept = 6\nprint('é')\nkept * 7", "é\n42"),
        ("print(1)\nkept", "1\nNameError: name 'kept' is not defined (line 2)"),
        ("import random\nrandom.random()", "0.8444218515250481"),
        ("print('a' * 10**6)", "a" * 2000 + "…"),
        ("print(1); exit()", "1"),
    ],
    ids=range(5),
)
def test_it_gives_what_the_code_prints_and_its_last_value_or_its_error(code, output):
    assert run_python(code) == output


def test_the_code_reaches_no_file_variable_process_or_listener(tmp_path):
    (planted := tmp_path / "planted.txt").write_text("planted-value")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, written = listener.getsockname(), str(tmp_path / "written")
        attempts = [
            *(f"open('{way}{planted}').read()" for way in ("", "/data/..", f"/python-stdlib{'/..' * 20}")),
            f"open({written!r}, 'w')",
            "open('/python-stdlib/planted.py', 'w')",
            "import os; os.environ['PLANTED']",
            f"import subprocess; subprocess.run(['touch', {written!r}])",
            f"import socket; socket.create_connection({address}).sendall(b'a')",
            f"import _socket; _socket.socket().connect({address})",
            f"import _eryx; assert 'not-permitted' not in str(_eryx._eryx_tcp_connect(*{address}, 100))",
        ]
        outputs = [run_python(attempt) for attempt in attempts]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [output for output in outputs if "(line 1)" not in output or "planted-value" in output] == []
    assert not (tmp_path / "written").exists()


@pytest.mark.slow
def test_a_sandbox_that_cannot_start_is_refused(tmp_path, monkeypatch):
    (tmp_path / "eryx.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for changes in ({"rewards": [{"name": "unit_tests"}]}, {"environment.tools": ["python"]}):
        with (
            closing(Scorer(bare_settings(changes))) as scorer,
            pytest.raises(RewardError, match=r"cannot start.*broken"),
        ):
            scorer.load(Control())
