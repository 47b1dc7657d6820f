"""The user's code, called with no model."""

from contextlib import closing
from dataclasses import replace

import pytest

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.events import Notice
from engine.core.records import Rollout
from engine.environments.calls import Call, reset_call
from engine.environments.pool import EnvironmentPool, Instance, Interface
from engine.rewards.process import PROGRAM
from engine.rewards.scorer import Scorer
from engine.settings.environment import EnvironmentSettings
from tests.builders.episodes import ADD
from tests.builders.marks import slow_after
from tests.builders.text import Recorder, bare_settings, group_of

CODE = """
import asyncio, contextlib, io, os, random, re, signal, sqlite3, sys, threading, time
from random import randint
import numpy as np

LOCK = threading.Lock()
everyone, waiting = threading.Barrier(6), asyncio.Barrier(6)

class Box:
    def reset(self, start):
        self.total, self.database = start, sqlite3.connect(":memory:")

    def count(self):
        self.total += 1
        self.database.execute("select 1")
        return self.total

    def run(self, code):
        exec(code)

    def evaluate(self, code):
        return eval(code)

    async def later(self, code):
        await asyncio.sleep(0)
        return await result if asyncio.iscoroutine(result := eval(code)) else result

    def hear(self, word):
        with contextlib.redirect_stdout(io.StringIO()) as heard:
            time.sleep(0.01)
            print(word, end="")
        return heard.getvalue()

    def respond(self, message):
        return eval(message)
"""


@pytest.fixture
def build(tmp_path):
    pools = []

    def building(code=CODE, described=False, **settings):
        (tmp_path / "world.py").write_text(code)
        pools.append(
            EnvironmentPool(
                EnvironmentSettings(**{"file": str(tmp_path / "world.py"), "name": "Box"} | settings), PROGRAM, 100
            )
        )
        if not described:  # That imports transformers.
            pools[-1]._interface = Interface([], True, False, ["later"])
        return pools[-1]

    yield building
    for pool in pools:
        pool.close()


def results(pool, *episodes, control=None):
    """Each episode is a list of (function, arguments), and is played at once with the others."""
    control, gathered = control or Recorder(), [[] for _ in episodes]

    def playing(number, calls):
        yield reset_call(0, {"start": 10 * number, "unused": 1})
        for place, (function, arguments) in enumerate(calls):
            gathered[number].append((yield Call(function, arguments, 100 * number + place)))

    with pool.calling(control):
        for number, calls in enumerate(episodes):
            pool.run(Instance(), playing(number, calls))
        pool.finish(control)
    return gathered


COUNT = ("count", {})


def test_episodes_run_at_once_and_their_random_numbers_are_their_own(build):
    draws = "[random.random(), randint(0, 99), np.random.rand(), np.random.default_rng().integers(99)]"
    calls = [("evaluate", {"code": f"(everyone.wait(30), {draws})[1]"}), ("later", {"code": draws})]
    together = results(build(concurrency=6), *[calls] * 6)
    alone = results(build(), *[[("evaluate", {"code": draws}), calls[1]]] * 6)
    assert together == alone
    assert len({each.value for episode in together for each in episode}) == 12


@pytest.mark.parametrize(
    ("bad", "failure", "concurrency"),
    [
        (("run", {"code": "time.sleep(999)"}), "timeout", None),
        pytest.param(("run", {"code": "time.sleep(999)"}), "timeout", 8, marks=pytest.mark.slow),
        pytest.param(("later", {"code": "asyncio.sleep(999)"}), "timeout", None, marks=pytest.mark.slow),
        pytest.param(("run", {"code": "while True: print('x' * 999)"}), "timeout", 8, marks=pytest.mark.slow),
        pytest.param(("run", {"code": "while True: os.write(1, b'x' * 999)"}), "timeout", 1, marks=pytest.mark.slow),
        pytest.param(("later", {"code": "time.sleep(999)"}), "timeout", 8, marks=pytest.mark.slow),
        pytest.param(("run", {"code": "re.match('(a+)+$', 'a' * 99 + 'b')"}), "timeout", 8, marks=pytest.mark.slow),
        (("run", {"code": "os._exit(3)"}), "crash", 8),
        (("run", {"code": "os.kill(os.getpid(), signal.SIGKILL)"}), "crash", 1),
        (("run", {"code": "sys.exit(3)"}), "raised", 8),
        (("later", {"code": "sys.exit(3)"}), "raised", 8),
        (("count", {"surplus": 1}), "raised", 8),
    ],
)
def test_a_bad_tool_fails_alone_and_every_instance_keeps_its_state(build, bad, failure, concurrency):
    pool, control = build(timeout=1.5, concurrency=concurrency), Recorder()
    read = ("evaluate", {"code": "self.total"})
    hurt, spared = results(pool, [COUNT, bad, read], [COUNT] * 30, control=control)
    assert [(each.value, each.failure) for each in hurt] == [("1", None), (None, failure), ("1", None)]
    assert [each.value for each in spared] == [str(11 + number) for number in range(30)]
    assert len(hurt[1].printed) <= 2000
    assert [f"'Box.{bad[0]}' in world.py" in each.text for each in control.of(Notice)] == [True] * (failure != "raised")


@pytest.mark.parametrize(
    ("function", "code", "cause"),
    [
        ("respond", "1 / 0", r"ZeroDivisionError: division by zero \(world.py, line"),
        ("respond", "3", "it returned 3. Return text or None"),
        ("respond", "time.sleep(999)", "time limit of 1.5 s. Mend it, or raise environment.timeout"),
        ("respond", "os._exit(3)", "ended with status 3"),
        ("evaluate", "__import__('PIL.Image').Image.new('L', (1, 1))", "it returned an image"),
        ("evaluate", "[{'type': 'image', 'image': 'a.png'}]", "it returned an image"),
    ],
)
def test_other_faults_name_their_function(build, function, code, cause):
    with pytest.raises(RewardError, match=f"'Box.{function}' in world.py failed: .*{cause}"):
        results(build(timeout=1.5), [(function, {"code": code})])


def test_a_result_is_cut_and_made_storable(build):
    [[large, broken]] = results(build(), [("evaluate", {"code": code}) for code in ("'x' * 10**7", "chr(0xD800)")])
    assert (large.value, broken.value) == ("x" * 100, "?")


def test_plain_functions_run_alone_in_the_main_thread_and_async_ones_overlap(build):
    chatter = ("later", {"code": "[print('noise') or time.sleep(0.001) for _ in range(5)] and waiting.wait()"})
    alarm = ("run", {"code": "signal.signal(signal.SIGALRM, print)"})
    episodes = results(build(), *([chatter, ("hear", {"word": str(n)}), alarm, chatter] for n in range(6)))
    assert [episode[1].value for episode in episodes] == list("012345")
    assert {each.failure for episode in episodes for each in episode} == {None}


@pytest.mark.slow
def test_a_time_limit_does_not_count_the_wait_for_other_calls(build):
    episodes = results(build(timeout=1), *[[("run", {"code": "with LOCK: time.sleep(0.03)"})]] * 48)
    assert {each.failure for [each] in episodes} == {None}


def test_text_blocks_reach_the_model_as_text(build):
    read = {
        "[{'type': 'text', 'text': 'a '}, {'type': 'text', 'text': 'b'}]": "a b",
        "{'type': 'text', 'text': 'a'}": "a",
        "[__import__('types').SimpleNamespace(type='text', text='a')]": "a",
        "[{'type': 'row', 'text': 'a'}]": "[{'type': 'row', 'text': 'a'}]",
    }
    [episode] = results(build(), [("evaluate", {"code": returned}) for returned in read])
    assert [each.value for each in episode] == list(read.values())


def test_an_environment_closes_its_files_at_the_end(build, tmp_path):
    pool = build(f"import tempfile\nLOG = open({str(tmp_path / 'log')!r}, 'w')\n{CODE}")
    code = f"LOG.write('kept'); self.box = tempfile.TemporaryDirectory('.box', dir={str(tmp_path)!r})"
    results(pool, [("run", {"code": code})])
    pool.close()
    assert ((tmp_path / "log").read_text(), list(tmp_path.glob("*.box"))) == ("kept", [])


@pytest.mark.parametrize(
    ("signature", "is_tool"),
    slow_after(
        1,
        [
            ("message: str) -> str", True),
            ("message: str) -> str | None", False),
            ("message: str)", False),
            ("message: str, sure: bool = False) -> str | None", True),
        ],
    ),
)
def test_respond_is_a_tool_if_it_is_written_as_one(build, signature, is_tool):
    described = "Says.\n\nArgs:\n    message: What." + ("\n    sure: How." if "sure" in signature else "")
    pool = build(f"class Box:\n    def respond(self, {signature}:\n        {described!r}\n        1 / 0", True)
    interface = pool.interface(Recorder())
    assert (interface.tool_names, interface.responds) == ((["respond"], False) if is_tool else ([], True))
    if is_tool:  # Its failure is then the model's, and does not stop the run.
        assert results(pool, [("respond", {"message": "a"})])[0][0].failure == "raised"


def test_schemas_are_those_of_transformers_with_plain_functions_first(build):
    code = (
        ADD
        + """
class Box:
    def reset(self): ...
    def get_reward(self): ...
    def _hidden(self): ...
    @property
    def late(self): return self.unset
    async def look(self) -> str:
        "Looks."
"""
    )
    interface = build(code, described=True, tools=["add"]).interface(Recorder())
    assert (interface.tool_names, interface.responds, interface.rewards) == (["add", "look"], False, True)
    assert interface.tools[0]["function"]["parameters"]["properties"]["a"] == {"type": "integer", "description": "One."}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("class Box:\n    def look(self): ...", "the tool 'look' has no schema: .*docstring"),
        ("class Crate: ...", r"defines no function 'Box' \(it has: Crate\)"),
        ("class Box(", "SyntaxError"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(build, code, cause):
    with pytest.raises(RewardError, match=f"The environment in world.py failed: .*{cause}"):
        build(code, described=True).interface(Recorder())


def test_a_secret_that_a_tool_loads_is_hidden_in_its_result_its_print_and_its_error(build):
    key = "'5d2f8b1c9e3a7046-pu-edam'[::-1]"
    codes = [f"os.environ.update(SEARCH_KEY={key}) or print({key}) or {key}", f"'.' * 90 + {key}", f"int({key})"]
    [[used, cut, failed]] = results(build(), [("evaluate", {"code": code}) for code in codes])
    assert (used.value, used.printed, cut.value[90:]) == ("$SEARCH_KEY", "$SEARCH_KEY\n", "$SEARCH_KE")
    assert "'$SEARCH_KEY'" in failed.brief
    assert "'$SEARCH_KEY'" in failed.cause


@pytest.mark.parametrize(
    ("secret", "reward", "diverged"), [("0.5", 0.5, None), ("random.Random().random()", None, "Box.get_reward")]
)
def test_an_edited_reward_is_told_from_a_state_that_no_reply_shows(tmp_path, secret, reward, diverged):
    (file := tmp_path / "world.py").write_text(f"import random\nclass Box:\n  def get_reward(self): return {secret}")
    stored = Rollout("8", [], [], "stop", turns=[{"role": "assistant", "content": "8"}], episode={"reward": 1.0})
    group = replace(group_of([]), rollouts=[stored], environment={"seed": 1})
    settings = bare_settings({"environment": {"file": str(file), "name": "Box"}, "rewards": []})
    with closing(Scorer(settings)) as scorer:
        scorer.pool._interface = Interface([], False, True)  # Describing it imports transformers.
        [rollout] = scorer.rescore([group], Control())[0].rollouts
    assert (rollout.counted_reward, rollout.episode.get("diverged")) == (reward, diverged)
