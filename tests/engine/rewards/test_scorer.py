import textwrap
from contextlib import ExitStack, closing

import psutil
import pytest

from engine.core.control import Control, Interrupted
from engine.core.errors import RewardError
from engine.core.events import Printed
from engine.rewards.scorer import Scorer
from tests.builders.text import Recorder, bare_settings, group_of, wait_until


def built_in_score(name, response, answer, **options):
    settings = bare_settings({"rewards": [{"name": name, **options}]})
    return Scorer(settings).score([group_of([response], answer)], Control())[0].rollouts[0].rewards[name]


@pytest.mark.parametrize(
    ("name", "response", "answer", "options", "score"),
    [
        ("exact_match", " Paris\n", "paris", {}, 1),
        ("exact_match", "Paris", "paris", {"case_sensitive": True}, 0),
        ("exact_match", "7", "007", {}, 0),
        ("exact_match", "b", ["a", "b"], {}, 1),
        ("exact_match", "b", None, {}, None),
        ("cer", "abxd", "abcd", {}, 0.75),
        ("cer", "a very long miss", "ab", {}, 0),
        ("cer", "", "", {}, 1),
        ("cer", "a", "", {}, 0),
        ("regex", "<a>x\ny</a>", "", {"pattern": "^<a>.*</a>$"}, 1),
        ("regex", "x", "", {"pattern": "^<a>"}, 0),
        ("length", "abcd", "", {"max_length": 4}, 1),
        ("length", "abcdefgh", "", {"max_length": 4}, 0.5),
        ("length", "ab", "", {"min_length": 8}, 0.25),
        ("length", " ", "", {}, 0),
    ],
)
def test_built_ins(name, response, answer, options, score):
    assert built_in_score(name, response, answer, **options) == score


@pytest.mark.parametrize(
    ("response", "result", "score"),
    [
        ("48 + 24 = 72.", "72", 1),
        ("It costs $1,234.50 in all", "1234.5", 1),
        ("1234", "1,234", 1),
        ("#### 72\nThat took 3 steps.", "72", 1),
        ("#### 72 clips", "72", 1),
        ("#### Step 1\nAdd them to get 72", "72", 1),
        (r"so \boxed{1{,}000} after 2 days", "1000", 1),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("<answer>\n72\n</answer> 5", "72", 1),
        ("it is -5", "-5", 1),
        ("it is -5", "5", 0),
        ("10-5", "5", 1),
        ("sizes 1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("72, or perhaps 73", "72", 0),
        ("no idea", "72", 0),
    ],
)
def test_final_number_reads_gsm8k_answers(response, result, score):
    assert built_in_score("final_number", response, f"She has 48/2 = <<48/2=24>>24.\n#### {result}") == score


def test_an_answer_with_no_number_is_an_error_and_not_a_zero():
    with pytest.raises(RewardError, match="holds no number"):
        built_in_score("final_number", "4", "four")


@pytest.fixture
def scorer(tmp_path):
    with ExitStack() as stack:

        def building(code, *others, **options):
            (tmp_path / "mine.py").write_text(textwrap.dedent(code))
            rewards = [{"name": "mine", "file": str(tmp_path / "mine.py"), **options}, *others]
            return stack.enter_context(closing(Scorer(bare_settings({"rewards": rewards}))))

        yield building


def scores(scorer, group, control=None):
    return [rollout.rewards["mine"] for rollout in scorer.score([group], control or Control())[0].rollouts]


def test_rewards_are_weighted_and_none_is_left_out(scorer):
    code = "def mine(response, truth): return None if response == 'a' else len(response)"
    first, second = (
        scorer(code, {"name": "exact_match"}, weight=-0.5).score([group_of(["a", "bb"])], Control())[0].rollouts
    )
    assert (first.rewards, first.reward) == ({"mine": None, "exact_match": 1}, 1)
    assert (second.rewards, second.reward) == ({"mine": 2, "exact_match": 0}, -1)
    assert (first.advantage, second.advantage) == pytest.approx((1, -1))


def test_trl_functions_get_strings_or_messages_as_the_prompt_is(scorer):
    mine = scorer("""
        def mine(prompts, completions, level, completion_ids, trainer_state, **kwargs):
            assert level == [3, 3] and kwargs["answer"] == ["007"] * 2 and trainer_state.global_step == 0
            if isinstance(prompts[0], str):
                return [len(text) for text in completions]
            return [10 * len(turns[0]["content"]) for turns in completions]
    """)
    messages = [{"role": "user", "content": "q"}]
    assert scores(mine, group_of(["a", "bb"], "007", "q", {"level": 3})) == [1, 2]
    assert scores(mine, group_of(["a", "bb"], "007", messages, {"level": 3})) == [10, 20]
    mixed = [group_of(["a"], "007", prompt, {"level": 3}) for prompt in ("q", messages)]
    assert [group.rollouts[0].reward for group in mine.score(mixed, Control())] == [10, 10]


@pytest.mark.parametrize(
    "code",
    [
        "def mine(completions): return [len(each) for each in completions]",
        "async def mine(completions, **_): return [len(each) for each in completions]",
        "import numpy\ndef mine(completions, **_): return numpy.array([1, 2], 'float32')",
        "def mine(response, ground_truth, scale=1, **_): return scale * len(response)",
        "import multiprocessing\ndef size(text): return len(text)\ndef mine(completions):\n"
        " with multiprocessing.get_context('spawn').Pool(1) as pool: return pool.map(size, completions)",
        "from tiller import cer_reward\ndef mine(response, truth): return 2 - cer_reward(response, truth)",
        "import signal\ndef mine(response, truth):\n signal.signal(signal.SIGALRM, print)\n signal.alarm(9)\n"
        " return len(response)",
    ],
)
def test_functions_run_as_people_write_them(scorer, code):
    assert scores(scorer(code), group_of(["a", "bb"])) == [1, 2]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def mine(a, b):\n    return 1 / 0", r"ZeroDivisionError.*mine\.py, line 2"),
        ("def mine(a, b):\n    while True: pass", "time limit of 0.5 s"),
        ("import sys\ndef mine(a, b): sys.exit(3)", r"exit\(3\)"),
        ("import os\ndef mine(a, b): os._exit(4)", "status 4"),
        ("def mine(a, b): return float('nan')", "returned nan"),
        ("def mine(a, b): return {'acc': 1}", "under 'score'"),
        ("def mine(a, b): return '1'", "returned '1'"),
        ("def mine(a, b): return input()", "EOFError"),
        ("def mine(completions): return [1]", "1 scores for 2 completions"),
        ("def mine(completions): return 1", "one score per completion"),
        ("def mine(completions, level): return []", "asks for 'level'"),
        ("def mine(): return 1", "must take"),
        ("def other(a, b): return 1", "no function 'mine'.*other"),
        ("def mine(a, b)\n", "SyntaxError.*line 1"),
        ("import no_such_package", "no_such_package.*uv pip install"),
    ],
)
def test_a_failure_names_the_reward_and_the_cause(scorer, code, cause):
    with pytest.raises(RewardError, match=rf"Reward 'mine' in mine\.py failed: .*{cause}"):
        scores(scorer(code, timeout=0.5), group_of(["a", "bb"]))


def test_what_a_reward_prints_is_passed_on(scorer):
    mine, control = (
        scorer("import os\ndef mine(a, b):\n print('saw', a)\n os.write(2, b'raw\\n')\n return 1"),
        Recorder(),
    )
    for text in "xy":
        scores(mine, group_of([text]), control)
    assert control.of(Printed) == [Printed("mine", "saw x\nraw\n"), Printed("mine", "saw y\nraw\n")]


def test_a_random_reward_repeats_with_its_step(scorer):
    mine = scorer("import random\ndef mine(a, b): return random.random()")
    first, again = (scores(mine, group_of(["a", "b"])) for _ in range(2))
    assert first == again
    assert first[0] != first[1]


def test_a_hanging_reward_can_be_interrupted_and_leaves_nothing_behind(scorer, tmp_path):
    mine = scorer("""
        import pathlib, subprocess
        def mine(response, truth):
            if response == "hang":
                sleeper = subprocess.Popen(["sleep", "600"])
                pathlib.Path(__file__).with_name("pid").write_text(str(sleeper.pid))
                sleeper.wait()
            return 1
    """)
    pid = tmp_path / "pid"

    class Impatient(Control):
        def poll(self):
            if pid.exists() and pid.read_text():
                raise Interrupted

    def is_gone():
        try:
            return psutil.Process(int(pid.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with pytest.raises(Interrupted):
        scores(mine, group_of(["hang"]), Impatient())
    wait_until(is_gone)
    assert scores(mine, group_of(["fine"])) == [1]
