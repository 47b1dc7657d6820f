"""What a reward function is given, and what it may give back beside its scores."""

import math
from contextlib import ExitStack, closing
from dataclasses import fields, replace

import pytest
from transformers.trainer_callback import TrainerState

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.core.events import Printed
from engine.rewards.arguments import call_on_one, takes_batch
from engine.rewards.scorer import Scorer
from engine.workers.user_files import Unusable
from tests.builders.text import Recorder, bare_settings, group_of, write_project
from tui.history import History, title_of

ROW = {"question": "Q", "solution": 7, "topic": "sums", "text": "other"}


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda a, b: (a, b), ("said", "7")),
        (lambda answer, expected: (answer, expected), ("said", "7")),
        (lambda text, solution: (text, solution), ("said", "7")),
        (lambda ground_truth, response: (ground_truth, response), ("7", "said")),
        (lambda prompt, completion: (prompt, completion), ("asked", "said")),
        (lambda question, completion: (question, completion), ("Q", "said")),
        (lambda response, topic, /, *, answer: (response, topic, answer), ("said", "sums", "7")),
        (lambda response, scale=2: (response, scale), ("said", 2)),
        (lambda response, **more: (response, more["topic"], more["prompt"]), ("said", "sums", "asked")),
        (lambda environment: (environment,), ("board",)),
        (lambda *values, **more: values, ("said", "7")),
    ],
)
def test_parameters_are_bound_by_name(function, given):
    assert call_on_one(function, "said", "7", ROW, {"prompt": "asked", "environment": "board"}) == given


@pytest.mark.parametrize("function", [lambda prompt, x: 0, lambda topic, x: 0, lambda response, answer, level: 0])
def test_a_parameter_that_could_get_the_wrong_value_is_refused(function):
    with pytest.raises(Unusable):
        call_on_one(function, "said", "7", ROW, {"prompt": "asked"})


@pytest.mark.parametrize(
    ("function", "is_trls"),
    [
        (lambda environments, **kwargs: 0, True),
        (lambda completion_ids, text: 0, True),
        (lambda **kwargs: 0, True),
        (lambda trainer_state, scale=2, **kwargs: 0, True),
        (lambda solution, **kwargs: kwargs["completions"], True),
        (lambda response, environments: 0, False),
        (lambda said, **kwargs: 0, False),
        (lambda *values, **kwargs: 0, False),
    ],
)
def test_a_function_in_trls_style_need_not_name_the_completions(function, is_trls):
    assert takes_batch(function) == is_trls


@pytest.fixture
def scoring(tmp_path):
    with ExitStack() as stack:

        def build(code, rows=0):
            (tmp_path / "mine.py").write_text(code)
            settings = bare_settings({"rewards": [{"name": "mine", "file": str(tmp_path / "mine.py")}]})
            scorer = stack.enter_context(closing(Scorer(settings, rows)))
            return lambda group, control=None: scorer.score([group], control or Control())[0].rollouts

        yield build


def test_verls_signature_gets_its_values(scoring):
    score = scoring(
        "def mine(data_source, solution_str, ground_truth=None, extra_info=None):\n"
        "  return solution_str == ground_truth"
    )
    assert [each.reward for each in score(group_of(["a", "b"]))] == [1, 0]


@pytest.mark.parametrize(
    "code",
    [
        "def mine(solution_str, ground_truth): return verdict(solution_str)",
        "def mine(**kwargs): return list(map(verdict, kwargs['completions']))",
    ],
)
def test_a_dictionary_gives_its_score_and_logs_the_rest(scoring, code):
    score = scoring(f"def verdict(text): return {{'score': len(text) / 2, 'acc': text == 'a', 'pred': text}}\n{code}")
    assert [(each.reward, each.logged) for each in score(group_of(["a", "bb"]))] == [
        (0.5, {"acc": 1, "pred": "a"}),
        (1, {"acc": 0, "pred": "bb"}),
    ]


def test_trainer_state_has_every_field_of_transformers(scoring):
    score = scoring(
        "def mine(completions, trainer_state, log_extra):\n"
        "  for name, value in vars(trainer_state).items(): log_extra(name, [value])\n"
        "  return [0]",
        rows=16,
    )
    [rollout] = score(group_of(["a"]))
    train = bare_settings().train
    assert rollout.logged.keys() == {each.name for each in fields(TrainerState)}
    assert rollout.logged["num_train_epochs"] == math.ceil(train.steps * train.batch_size / 16)
    assert rollout.logged["eval_steps"] == train.eval_every


def test_an_unscored_completion_has_no_advantage_and_moves_no_other(scoring):
    score = scoring("def mine(response): return None if response == '?' else float(response)")
    assert [each.advantage for each in score(group_of(["?", "-1", "-1", "-1"]))] == [0, 0, 0, 0]
    assert [each.advantage for each in score(group_of(["?", "1", "3"]))] == pytest.approx([0, -1, 1])


def test_async_rewards_share_one_loop(scoring):
    score = scoring(
        "import asyncio\nSLOT = asyncio.Semaphore(1)\n"
        "async def one(text):\n  async with SLOT: return await asyncio.sleep(0.001, 1)\n"
        "async def mine(completions): return await asyncio.gather(*map(one, completions))"
    )
    assert [each.reward for _ in range(2) for each in score(group_of(["a", "b"]))] == [1] * 4


def test_the_epoch_and_the_types_are_passed(scoring):
    score = scoring("def mine(completions, types, trainer_state): return [trainer_state.epoch + types[0]]", rows=16)
    assert score(replace(group_of(["a"], columns={"type": 10}), step=3))[0].reward == 10.5


def test_a_helper_may_have_the_name_of_one_of_tillers_packages(scoring, tmp_path):
    (tmp_path / "engine.py").write_text("BONUS = 5")
    score = scoring(
        "from tiller import cer_reward\nimport engine\ndef mine(a, b): return engine.BONUS + cer_reward(a, b)"
    )
    assert score(group_of(["a"]))[0].reward == 6


def test_what_is_logged_becomes_a_curve(tmp_path, chat_model, tiller):
    code = (
        "def vowels(completions, log_metric, log_extra):\n"
        "  log_metric('share', 1); log_metric('share', 2)\n"
        "  log_extra('place', range(len(completions))); log_extra('upper', [each.upper() for each in completions])\n"
        "  return [0] * len(completions)"
    )
    tiller("run", write_project(tmp_path / "project", chat_model, {"train.steps": 1}, code), "--dir", tmp_path / "run")
    [metrics], history = tiller.json("metrics", tmp_path / "run"), History()
    assert metrics["logged"] == {"place": 3.5, "share": 1.5}
    history.add_step(metrics)
    assert [title_of(key, str) for key in history.curves(None)[:3]] == ["reward", "place", "share"]
    rollout = tiller.json("rollouts", tmp_path / "run")[0]
    assert rollout["logged"]["upper"] == rollout["completion"].upper()


def test_output_and_error_text_are_capped(scoring):
    score, told = (
        scoring("def mine(a, b):\n  for _ in range(30): print('x' * 10**6)\n  raise ValueError('y' * 10**6)"),
        Recorder(),
    )
    with pytest.raises(RewardError, match=r"ValueError: y+… \(mine\.py, line 3\)") as raised:
        score(group_of(["a"]), told)
    assert len(str(raised.value)) < 2200
    [printed] = told.of(Printed)
    assert len(printed.text) < 70_000
    assert printed.text.endswith("[more was printed]")


@pytest.mark.parametrize("value", ["1e308", "-1e30", "10**400"])
def test_a_score_that_would_overflow_names_its_reward(scoring, value):
    with pytest.raises(RewardError, match="Reward 'mine'"):
        scoring(f"def mine(a, b): return {value}")(group_of(["a", "b"]))
