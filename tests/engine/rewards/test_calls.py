import textwrap
from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.rewards.scorer import Scorer
from tests.builders.text import bare_settings, group_of, write_project


@pytest.fixture
def scores(tmp_path):
    def scoring(code, texts=("a", "bb"), **options):
        (file := tmp_path / "own.py").write_text(textwrap.dedent(code).replace("MARK", repr(str(tmp_path / "mark"))))
        with closing(Scorer(bare_settings({"rewards": [{"name": "own", "file": str(file), **options}]}))) as scorer:
            return [each.reward for each in scorer.score([group_of(texts)], Control())[0].rollouts]

    return scoring


@pytest.mark.parametrize(
    "code",
    [
        "def own(response, truth, scale=1): return scale * len(response)",
        "def own(completions, scale, **_): return [scale * len(each) for each in completions]",
        "def own(completions, **rest): return [rest['scale'] * len(each) for each in completions]",
    ],
)
def test_arguments_come_from_the_settings(scores, code):
    assert scores(code, args={"scale": 3}) == [3, 6]


def test_an_argument_that_the_function_does_not_take_is_refused(scores):
    with pytest.raises(RewardError, match="scael"):
        scores("def own(response, truth, scale=1): return 1", args={"scael": 3})


@pytest.mark.parametrize("failure", ["raise OSError('busy')", "os._exit(3)"])
def test_a_failed_call_is_made_again_as_often_as_allowed(scores, tmp_path, failure):
    code = f"""
        import os
        def own(response, truth):
            with open(MARK, "a") as mark:
                mark.write(".")
            if os.path.getsize(MARK) <= 2:
                {failure}
            return len(response)
    """
    with pytest.raises(RewardError):
        scores(code, retries=1)
    (tmp_path / "mark").unlink()
    assert scores(code, retries=2) == [1, 2]


MEETING = {
    "async": """
        import asyncio
        everyone = asyncio.Barrier(8)
        async def own(response, truth):
            await everyone.wait()
            return len(response)
    """,
    "plain": """
        import threading
        everyone = threading.Barrier(8)
        def own(response, truth):
            everyone.wait()
            return len(response)
    """,
    "of many": """
        import asyncio
        everyone = asyncio.Barrier(8)
        async def own(completions, **_):
            await everyone.wait()
            return [len(each) for each in completions]
    """,
}


@pytest.mark.parametrize("kind", MEETING)
def test_eight_calls_are_under_way_at_once_and_keep_their_order(scores, kind):
    assert scores(MEETING[kind], ["a" * n for n in range(16)], concurrency=8, timeout=10) == list(range(16))


def test_no_more_calls_run_than_allowed(scores):
    code = """
        import asyncio
        running = 0
        async def own(response, truth):
            global running
            seen = running = running + 1
            await asyncio.sleep(0.02)
            running -= 1
            return seen
    """
    assert max(scores(code, "abcdefgh", concurrency=3)) == 3


def test_a_reward_that_reads_messages_is_told_of_the_setting_that_gives_them(tiller, tmp_path, chat_model):
    code = """
def vowels(prompts, completions, **_):
    return [len(reply[0]["content"]) + 100 * len(prompt) for prompt, reply in zip(prompts, completions)]
"""
    toml = write_project(tmp_path, chat_model, {"data.system": "be brief.", "train.steps": 1}, code)
    assert "data.conversational" in tiller("check", toml, status=2).output
    tiller("run", toml, "--name", "run", set=["data.conversational=true"])
    assert all(row["reward"] == 200 + len(row["completion"]) for row in tiller.json("rollouts", "run"))


def test_check_scores_a_given_completion_and_takes_a_format_rewards_tie_calmly(tiller, tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, reward_code="def vowels(text, _): return 0.75 * ('<a>' in text)")
    assert "same score" not in tiller("check", toml).output
    assert "0.75" in tiller("check", toml, "--completion", "<a>1</a>").output
