"""How episodes end, what their mistakes give the model, and what their rewards see."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from engine.core.control import Control
from engine.core.errors import InputError, RewardError
from engine.core.events import GroupsUpdated, Notice
from engine.core.records import Group, Question
from engine.rewards.scorer import Scorer
from engine.sampling import showing
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from engine.training import step
from tests.builders.episodes import (
    ADD,
    ECHO,
    call,
    episode_trainer,
    in_turn,
    script,
    write_episodes,
    write_model_with_habit,
)
from tests.builders.text import Recorder, write_model

SMALL = {"train.batch_size": 1, "method.num_generations": 2}
COUNTER = '''
class Counter:
    def reset(self, answer, **row):
        self.count = 0

    def bump(self, by: int) -> int:
        """Bumps.

        Args:
            by: How much.
        """
        print("bumping")
        open(__file__ + ".calls", "a").write("x")
        self.count += by
        return self.count

    def get_reward(self):
        return self.count
'''


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model_with_habit(tmp_path_factory.mktemp("model"))


def answering(reply):
    return f"import pathlib, time\nclass Talk:\n    def respond(self, message):\n        {reply}"


def test_the_models_mistakes_are_part_of_the_episode(tmp_path, model, monkeypatch):
    with episode_trainer(
        tmp_path, model, ADD, SMALL | {"environment.tools": ["add"], "method.max_completion_length": 900}
    ) as trainer:
        mixed = "<tool_call>{</tool_call>" + call("subtract") + call("add", a=1, b="2") + call("add", a=1, b=2)
        script(monkeypatch, trainer.policy.chat, in_turn(mixed, "three"))
        result = trainer.step(Control())
    rollout = result.groups[0].rollouts[0]
    assert [(turn["name"], turn["content"][:42]) for turn in rollout.turns[1:-1]] == [
        ("subtract", "{'error': \"There is no tool 'subtract'. Us"),
        ("add", "{'error': \"add: TypeError: unsupported ope"),
        ("add", "3"),
        ("unknown", "{'error': 'The call cannot be read: Expect"),
    ]
    assert [(each["call"], each["kind"]) for each in rollout.episode["errors"]] == [
        (0, "unknown"),
        (1, "raised"),
        (3, "unparsed"),
    ]
    assert (rollout.completion, rollout.finish, rollout.rewards) == ("three", "stop", {"vowels": 2.5})
    assert "world.py, line" in rollout.printed["add"]
    assert [result.metrics[key] for key in ("tools_offered", "tool_calls", "tool_errors")] == [1, 4, 3]


@pytest.mark.parametrize(
    ("reply", "written", "finish", "roles", "is_noticed"),
    [
        ("'on'", "x", "turns", "auaua", False),
        ("None", "x", "stop", "a", False),
        ("'on'", "x" * 70, "length", "aua", False),
        ("'y' * 50", "x", "length", "aua", False),
        ("'y' * 10**6", "x", "length", "a", True),
    ],
)
def test_how_an_episode_ends(tmp_path, model, monkeypatch, reply, written, finish, roles, is_noticed):
    changes = {"environment.name": "Talk", "environment.max_turns": 3, "method.max_completion_length": 120}
    with episode_trainer(tmp_path, model, answering(f"return {reply}"), SMALL | changes) as trainer:
        script(monkeypatch, trainer.policy.chat, in_turn(written))
        rollout = trainer.step(control := Recorder()).groups[0].rollouts[0]
    assert (rollout.finish, "".join(turn["role"][0] for turn in rollout.turns)) == (finish, roles)
    assert len(rollout.token_ids) == len(rollout.mask) == len(rollout.logprobs) <= 120
    assert rollout.mask[-1] == 1
    assert any("'Talk.respond' is longer" in each.text for each in control.of(Notice)) == is_noticed


def test_an_episode_that_waits_holds_up_no_other_and_changes_no_sample(tmp_path, chat_model, monkeypatch):
    """One instance waits until the screen shows that all the others are over."""
    flag = tmp_path / "others-are-over"
    waiting = ECHO.replace("import random", "import itertools, os, random, time\nplaces = itertools.count()").replace(
        "def respond(self, message):",
        f"def respond(self, message):\n        if not next(places):\n"
        f"            while not os.path.exists({str(flag)!r}): time.sleep(0.01)",
    )

    class Watching(Control):
        def emit(self, event):
            if isinstance(event, GroupsUpdated):
                finishes = [each.finish for group in event.groups for each in group.rollouts]
                if finishes.count(None) == 1:
                    flag.touch()

    def played(name, code):
        toml = write_episodes(tmp_path / name, chat_model, changes={"environment.concurrency": 16})
        toml.with_name("world.py").write_text(code)
        with closing(build_trainer(load_settings(toml), Control())) as trainer:
            return [
                (each.token_ids, each.reward) for group in trainer.step(Watching()).groups for each in group.rollouts
            ]

    monkeypatch.setattr(showing, "_SECONDS_BETWEEN_UPDATES", 0)
    assert played("waiting", waiting) == played("prompt", ECHO)


def test_a_group_starts_from_one_state_and_the_next_from_another(tmp_path, chat_model):
    code = "import random\nclass Dice:\n    def reset(self, **row): return str(random.random())"
    with episode_trainer(
        tmp_path, chat_model, code, {"environment.name": "Dice", "method.max_completion_length": 4}
    ) as trainer:
        prompts = [group.prompt.partition("?")[2] for _ in range(2) for group in trainer.step(Control()).groups]
    assert len(set(prompts)) == 4


@pytest.mark.parametrize(
    ("said", "cause"),
    [("str(id(self))", "different things"), ("'x' * 3000", "data.max_prompt_length"), ("{}", "Return text or None")],
)
def test_a_reset_that_cannot_begin_a_group_is_named(tmp_path, chat_model, said, cause):
    code = f"class Dice:\n    def reset(self): return {said}"
    with (
        episode_trainer(tmp_path, chat_model, code, {"environment.name": "Dice"}) as trainer,
        pytest.raises(RewardError, match=f"'Dice.reset' in world.py failed: .*{cause}"),
    ):
        trainer.step(Control())


@pytest.mark.slow
def test_rewards_see_the_turns_and_the_instances_and_stored_episodes_are_replayed_only_for_those(
    tmp_path, model, monkeypatch
):
    rewards = """
def vowels(completions, environments, **columns):
    return [10 * each.count for each in environments]

def roles(completions, **columns):
    return [len(each) for each in completions]

def last(response, environment):
    return len(response) + environment.count
"""
    changes = SMALL | {
        "environment.name": "Counter",
        "rewards.roles.file": "rewards.py",
        "rewards.last.file": "rewards.py",
    }
    settings = load_settings(write_episodes(tmp_path, model, COUNTER, changes, reward_code=rewards))
    calls = tmp_path / "world.py.calls"
    with closing(build_trainer(settings, Control())) as trainer:
        script(monkeypatch, trainer.policy.chat, lambda sample, turn: [call("bump", by=sample + 1), "done"][turn])
        [group] = trainer.step(Control()).groups
    assert [each.rewards for each in group.rollouts] == [
        {"vowels": 10 * by, "roles": 3, "last": 4 + by, "Counter": by} for by in (1, 2)
    ]
    assert (calls.read_text(), group.rollouts[0].printed) == ("xx", {"Counter.bump": "bumping\n"})

    stored = Group.from_json(json.loads(json.dumps(group.to_json())))
    (tmp_path / "world.py").write_text(COUNTER.replace("+= by", "+= 2 * by"))
    with closing(Scorer(settings)) as scorer:
        assert scorer.scores_by(settings.rewards[1], [stored], Control()) == [3, 3]
        assert calls.read_text() == "xx"
        assert [each.reward for each in scorer.score([stored], Control())[0].rollouts] == [31, 55]
        assert calls.read_text() == "xxxx"
        [again] = scorer.rescore([stored], Control())
    assert [(each.counted_reward, each.episode["diverged"]) for each in again.rollouts] == [(None, "Counter.bump")] * 2


def test_ppo_takes_only_the_models_tokens_for_actions(tmp_path, chat_model, monkeypatch):
    batches, with_sequences = [], step.with_sequences
    monkeypatch.setattr(step, "with_sequences", lambda *given: batches.append(with_sequences(*given)) or batches[-1])
    changes = {"method.name": "ppo", "method.num_generations": None, "method.beta": None, "method.gamma": 0.5}
    with episode_trainer(tmp_path, chat_model, changes=changes | {"method.lam": 1.0}) as trainer:
        assert trainer.step(Control()).metrics["updates"]
    for [sequence] in batches[0].sequences:
        assert 0 in sequence.written
        discounted = sequence.rollout.reward * 0.5 ** np.arange(sequence.rollout.length)[::-1]
        np.testing.assert_allclose(sequence.fixed["returns"], discounted, atol=1e-5)


def test_kl_is_a_mean_over_the_models_tokens(tmp_path, chat_model):
    with episode_trainer(
        tmp_path, chat_model, changes={"method.track_kl": True, "train.learning_rate": 1e-12}
    ) as trainer:
        assert trainer.step(Control()).metrics["updates"]
        assert trainer.step(Control()).metrics["kl"] == pytest.approx(0, abs=1e-6)


def test_trying_plays_a_held_out_task_or_a_typed_one_both_ways(tmp_path, chat_model):
    with episode_trainer(tmp_path, chat_model) as trainer:
        for text, asked in (("", "say "), ("typed", "typed ")):
            now, at_first = trainer.answer(Question(text), Control())
            assert now.episode["prompt"].startswith(asked)
            assert len(now.turns) > 1
            assert replace(now, logprobs=[]) == replace(at_first, logprobs=[])
            assert now.rewards["Echo"] == now.episode["reward"]


def test_a_model_with_no_chat_template_is_refused(tmp_path):
    config = write_model(tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": None}))
    with pytest.raises(InputError, match="no chat template"), episode_trainer(tmp_path, config.parent):
        pass
