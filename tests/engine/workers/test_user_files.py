"""Secrets that the user's code loads for itself, which Tiller's own environment does not hold."""

from contextlib import closing

import pytest

from engine.core.errors import RewardError
from engine.core.events import Printed
from engine.host import secrets
from engine.rewards.scorer import Scorer
from tests.builders.text import Recorder, bare_settings, group_of

KEY = "made-up-4c8e1a7f3b9d2065"
READ = "import os, pathlib\nread = pathlib.Path(__file__).with_name('key').read_text\n"


@pytest.fixture
def scored(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_NOTED", set())

    def scoring(code, control):
        (tmp_path / "key").write_text(KEY)
        (file := tmp_path / "own.py").write_text(READ + code)
        with closing(Scorer(bare_settings({"rewards": [{"name": "own", "file": str(file)}]}))) as scorer:
            return scorer.score([group_of(["a"])], control)[0].rollouts[0]

    return scoring


@pytest.mark.parametrize(
    ("loading", "name"),
    [
        ("os.environ['GRADER_KEY'] = read()", "GRADER_KEY"),
        ("os.environ.update(GRADER=read()); dict(api_key=os.environ['GRADER']); del os.environ['GRADER']", "GRADER"),
        ("API_KEY = read()", "API_KEY"),
        ("config = {'GRADER_TOKEN': read()}", "GRADER_TOKEN"),
    ],
)
def test_it_is_hidden_in_what_a_reward_prints_and_logs(scored, loading, name):
    code = f"""{loading}
print(read())
def own(response, truth):
    os.system("echo " + read())
    return {{"score": 1, "used": read(), "cut": "." * 490 + read()}}
"""
    rollout = scored(code, control := Recorder())
    assert [each.text for each in control.of(Printed)] == [f"${name}\n"] * 2
    assert rollout.printed == {"own": f"${name}\n"}
    assert (rollout.logged["used"], rollout.logged["cut"][490:497]) == (f"${name}", f"${name}"[:7])


@pytest.mark.parametrize(
    ("failure", "cause"), [("raise OSError(read())", r"OSError: \$GRADER_KEY"), ("os._exit(3)", "status 3")]
)
def test_it_is_hidden_when_the_call_that_loads_it_fails(scored, failure, cause):
    code = f"def own(response, truth): os.environ['GRADER_KEY'] = read(); print(read()); {failure}"
    with pytest.raises(RewardError, match=cause):
        scored(code, control := Recorder())
    assert [each.text for each in control.of(Printed)] == ["$GRADER_KEY\n"]


def test_what_a_game_may_tell_is_left_alone(scored):
    rollout = scored(
        f"DOOR_KEY = {KEY!r}\nSECRET = read()[::-1]\ndef own(_, truth): print(DOOR_KEY, SECRET)", Recorder()
    )
    assert rollout.printed == {"own": f"{KEY} {KEY[::-1]}\n"}
