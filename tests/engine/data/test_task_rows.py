import re
from collections import Counter
from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group, Rollout
from engine.data.curriculum.feed import Feed
from engine.data.dataset import load_dataset
from engine.data.task_rows import ANSWER_FORMAT
from engine.library import catalogue, problems
from engine.rewards.scorer import Scorer
from engine.rewards.success import success_candidates
from engine.settings import CurriculumSettings
from engine.settings.loading import changed, load_settings
from sessions.report.division import sort_replies
from tests.builders.text import write_rows

SUMS, GCD = "reasoning-gym:chain_sum", "reasoning-gym:gcd"


@pytest.fixture
def settings(tmp_path, chat_model, monkeypatch):
    """Problems are made in this process, which has imported reasoning-gym already."""
    monkeypatch.setattr(
        catalogue, "_call", lambda _, name, request, control: getattr(problems, name)(**request, control=control)
    )
    toml = tmp_path / "run.toml"
    toml.write_text(
        f'model.name = "{chat_model}"\nmethod.name = "grpo"\ndata = {{ source = "{SUMS}", problems = 6, holdout = 4 }}'
    )
    return lambda changes=None: load_settings(toml, changes)


def loaded(settings):
    return load_dataset(settings.data, Control(), settings.method)


def group_of(example, *replies):
    rollouts = [Rollout(reply, [], [], "stop") for reply in replies]
    return Group(1, 0, example.prompt, example.answer, example.bucket, example.columns, rollouts)


def test_the_reward_comes_by_itself_and_stays_the_measure_beside_others(settings):
    assert settings().reward_weights == [("task", 1)]
    both = settings({"rewards.exact.function": "exact_match", "rewards.task.weight": 2})
    assert both.reward_weights == [("exact", 1), ("task", 2)]
    assert both.bandit_success.reward == "task"
    assert [each.reward for each in success_candidates(both).likeliest] == ["task"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.source": "reasoning-gym:count_down"}, "no task 'count_down' (nearest: 'countdown')"),
        ({"data.source": "reasoning_gym:gcd"}, "write a task of the library as reasoning-gym:gcd"),
        ({"data.levels": "0,40"}, "chain_sum has no level 40"),
        ({"data.source": "addition", "data.shots": 2}, "`shots` is for a source that is a task"),
        ({"data.source": [SUMS, {"source": "addition", "levels": [0]}]}, "`levels` is for a source that is a task"),
        ({"data.source": [SUMS, SUMS]}, "two sources are both named 'chain_sum'"),
    ],
)
def test_a_wrong_setting_is_named(settings, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        settings(changes)


def test_another_source_does_not_inherit_a_tasks_options(settings):
    own = settings({"data.options.max_terms": 2, "data.shots": 1})
    assert (changed(own, {"data.source": GCD}).data.options, changed(own, {"data.source": GCD}).data.shots) == (None, 1)
    tested = loaded(changed(own, {"data.eval_source": GCD, "data.eval_limit": 1})).held_out
    assert tested.examples[tested.indices[0]].columns["task"] == "gcd"


@pytest.mark.parametrize(("system", "shown"), [(None, [ANSWER_FORMAT]), ("Be brief.", ["Be brief."]), ("", [])])
def test_every_row_begins_with_the_same_system_prompt_and_examples(settings, system, shown):
    dataset = loaded(settings({"data.shots": 2, "data.system": system}))
    sides = dataset.train, dataset.held_out
    inputs = [side.examples.model_input(side.examples[index]) for side in sides for index in side.indices]
    assert len(inputs) == 64
    assert all(turns[:-1] == inputs[0][:-1] and turns[-1] not in turns[:-1] for turns in inputs)
    assert [turn["content"] for turn in inputs[0][:-5]] == shown
    assert [turn["role"] for turn in inputs[0][-5:]] == ["user", "assistant", "user", "assistant", "user"]


def test_a_run_starts_at_the_lowest_level_and_moves_up_as_each_is_solved(settings):
    bandit = Feed(loaded(settings()), 0, None).bandit
    for level in ("level-0", "level-1", "level-2"):
        chances = bandit.probabilities()
        assert max(chances, key=chances.get) == level
        for _ in range(10):
            bandit.observe(level, 1.0)


def test_with_no_curriculum_each_task_climbs_and_keeps_its_weight(settings, tmp_path):
    write_rows(tmp_path / "own.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(20)])
    sources = [{"source": SUMS, "levels": [0, 1, 2], "weight": 2}, {"source": GCD, "levels": [0, 1]}, "own.jsonl"]
    dataset = loaded(settings({"data.source": sources, "data.problems": 6}))
    feed = Feed(dataset, 0, None)
    for bucket in feed.buckets * 20:
        feed.bandit.observe(bucket, {"chain_sum/level-0": 1.0, "chain_sum/level-1": 0.3}.get(bucket, 0.0))
    chances, shares = feed.bandit.probabilities(), Counter()
    for bucket, chance in chances.items():
        shares[dataset.sources[bucket]] += chance
    assert shares == pytest.approx({"chain_sum": 0.5, "gcd": 0.25, "own": 0.25})
    assert chances["chain_sum/level-1"] > 0.45
    feed.configure(CurriculumSettings())
    assert feed.bandit.probabilities()["chain_sum/level-1"] > 0.8


def test_a_reply_counts_bare_or_in_tags_and_the_report_tells_format_from_skill(settings):
    run = settings({"data.source": [SUMS, "reasoning-gym:fraction_simplification"], "data.options": None})
    examples = loaded(run).train.examples
    first, last = examples[0], examples[examples.size - 1]
    right, (top, bottom) = first.answer, re.findall(r"\d+", last.answer)
    replies = {
        right: "right",
        f"It is not <answer>99</answer>, but <answer> {right} </answer>.": "right",
        f"<think>Perhaps 99.</think>\n{right}": "right",
        f"The answer is {right}.": "refused",
        rf"\boxed{{{right}}}": "refused",
        f"<answer>{right}</answer> No: <answer>99</answer>": "wrong",
        f"<think>{right}": "wrong",
    }
    with closing(Scorer(run)) as scorer:
        groups = scorer.score([group_of(first, *replies), group_of(last, f"{top}0/{bottom}0")], Control())
    assert [each.reward for each in groups[0].rollouts] == [1, 1, 1, 0, 0, 0, 0]
    rows = sort_replies(run, success_candidates(run).among(groups), groups, Control())
    assert [row.kinds for row in rows] == [list(replies.values()), ["wrong"]]


@pytest.mark.slow
def test_a_warm_start_on_a_task_leads_to_a_run_that_resumes_exactly(tiller, tmp_path, settings):
    toml, common = tmp_path / "run.toml", ["data.levels=[0,1]", "data.shots=1", "train.batch_size=2", "train.steps=2"]
    tiller("run", toml, "--name", "warm", set=[*common, "method.name=sft"])
    assert tiller.json("metrics", "warm")[-1]["eval"]["success"] == "task"
    common += ["model.adapter=warm", "method.num_generations=2", "method.max_completion_length=3"]
    tiller("run", toml, "--name", "whole", set=[*common, "train.steps=4"])
    tiller("run", toml, "--name", "parts", set=common)
    tiller("resume", "parts", set=["train.steps=4"])
    assert tiller.history("parts") == tiller.history("whole")
    assert set(tiller.json("metrics", "whole")[-1]["eval"]["pass_at_1"]) == {"level-0", "level-1"}
