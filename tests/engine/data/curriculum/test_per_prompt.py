import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.records import Group, Rollout
from engine.data.curriculum.feed import Feed
from engine.data.dataset import load_dataset
from engine.settings import CurriculumSettings, DataSettings
from tests.builders.episodes import write_episodes
from tests.builders.text import bare_settings, write_project, write_rows
from tests.builders.vision import write_vision_model, write_vision_project

PER_PROMPT = CurriculumSettings(mode="per-prompt")
TOPICS = ["red", "tan", "sky", "sea", "ash"]


def loaded(path, rows):
    return load_dataset(DataSettings(source=str(write_rows(path, rows)), holdout=0), Control())


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """Every prompt is as long as every other."""
    rows = [{"prompt": f"Name {TOPICS[n % 5]} thing {n:04}"} for n in range(3000)]
    return loaded(tmp_path_factory.mktemp("topics") / "rows.jsonl", rows)


def train(feed, chance, steps, scale=lambda reward: reward, batch=8):
    """The rows that were drawn, for a model that solves each with that chance."""
    drawn = []
    for step in steps:
        random, draws = np.random.default_rng(step), feed.draw(step, range(batch), lambda *_: True)
        rights = [(random.random(8) < chance(draw.row)).tolist() for draw in draws]
        rollouts = [[Rollout("", [0, 0], [], "stop", {"r": each}, scale(each)) for each in own] for own in rights]
        groups = [Group(step, 0, "", None, None, {}, own) for own in rollouts]
        feed.observe(draws, groups, lambda _, rights=rights: list(map(any, rights)))
        drawn += [draw.row for draw in draws]
    return drawn


def only(topic, others=0.0):
    return lambda row: 0.5 if row % 5 == topic else others


@pytest.mark.parametrize("others", [0.0, 1.0])
def test_it_finds_the_rows_that_do_not_tie_among_those_it_has_not_seen(topics, others):
    feed = Feed(topics, 0, PER_PROMPT)
    first, later = train(feed, only(0, others), range(8)), train(feed, only(0, others), range(8, 28))
    assert not {*first} & {*later}
    assert 0.85 < np.mean([row % 5 == 0 for row in later]) < 0.95
    figures = feed.metrics()["curriculum"]
    tied, never = ("solved", "out_of_reach") if others else ("out_of_reach", "solved")
    assert (sum(figures["prompts"].values()), figures["prompts"]["unseen"]) == (3000, 3000 - 28 * 8)
    assert figures["prompts"]["learnable"] > 4 * figures["prompts"][tied] > 0
    assert figures["examples"].keys() >= {"learnable", "unseen", tied}
    assert figures["prompts"][never] <= 3
    assert "red" in figures["examples"]["learnable"]


def test_the_tokens_saved_are_those_that_uniform_sampling_would_have_needed(topics):
    feed = Feed(topics, 0, CurriculumSettings(mode="per-prompt", exploration=0.5))
    assert feed.metrics()["curriculum"]["tokens_saved"] is None
    useful = sum(row % 5 == 0 for row in train(feed, only(0), range(60)))
    figures = feed.metrics()["curriculum"]
    assert figures["tokens"] == 60 * 8 * 16
    assert figures["tokens"] + figures["tokens_saved"] == pytest.approx(5 * useful * 16, rel=0.25)


def test_where_every_row_is_useful_it_draws_them_evenly(topics):
    counts = Counter(row % 5 for row in train(Feed(topics, 0, PER_PROMPT), lambda _: 0.5, range(40)))
    assert 0.12 * 320 < min(counts.values()) <= max(counts.values()) < 0.28 * 320


@pytest.mark.parametrize("scale", [lambda reward: 1e200 * reward - 7, lambda reward: -1e-6 * reward])
def test_the_scale_of_the_rewards_changes_nothing(topics, scale):
    plain, scaled = (Feed(topics, 0, PER_PROMPT) for _ in range(2))
    assert train(scaled, only(0), range(6), scale) == train(plain, only(0), range(6))


def test_it_follows_when_other_rows_become_the_learnable_ones(topics):
    feed = Feed(topics, 0, PER_PROMPT)
    train(feed, only(0), range(40))
    train(feed, only(3), range(40, 60))
    assert np.mean([row % 5 == 3 for row in train(feed, only(3), range(60, 70))]) > 0.8


def test_it_favours_no_label_and_passes_over_a_hopeless_one(tmp_path):
    dataset = loaded(tmp_path / "a.jsonl", [{"prompt": f"ticket {n}", "answer": TOPICS[n % 4]} for n in range(2000)])
    feed, chances = Feed(dataset, 0, PER_PROMPT), [0.5, 0.12, 0.08, 0.0]
    counts = Counter(row % 4 for row in train(feed, lambda row: chances[row % 4], range(60))[80:])
    assert counts[3] < 0.1 * 400 < 0.2 * 400 < min(counts[1], counts[2])


def test_images_with_one_prompt_are_told_apart(tmp_path):
    random = np.random.default_rng(0)
    for n in range(200):
        Image.fromarray(random.integers(256 if n % 5 else 1, size=(24, 24), dtype=np.uint8)).save(tmp_path / f"{n}.png")
    dataset = loaded(tmp_path / "a.jsonl", [{"prompt": "Read it.", "image": f"{n}.png"} for n in range(200)])
    drawn = train(Feed(dataset, 0, PER_PROMPT), only(0), range(10), batch=4)
    assert np.mean([row % 5 == 0 for row in drawn[20:]]) > 0.7


def test_its_state_is_all_that_it_goes_by_and_is_dropped_with_the_data(topics, tmp_path):
    whole, resumed = Feed(topics, 0, PER_PROMPT), Feed(topics, 0, PER_PROMPT)
    train(whole, only(0), range(5))
    values, arrays = whole.state()
    stored = json.loads(json.dumps(values)), {name: each.copy() for name, each in arrays.items()}
    resumed.restore(*stored)
    assert train(resumed, only(0), range(5, 10)) == train(whole, only(0), range(5, 10))
    assert resumed.metrics() == whole.metrics()
    fork = Feed(loaded(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": "b"}]), 0, PER_PROMPT)
    fork.restore(*stored)
    assert fork.metrics()["curriculum"]["prompts"]["unseen"] == 2
    assert len(train(fork, only(0), range(2))) == 16


def test_rows_that_cannot_be_used_are_passed_over(topics):
    feed = Feed(topics, 0, PER_PROMPT)
    assert [draw.row % 100 for draw in feed.draw(1, range(4), lambda _, row: row % 100 == 7 or None)] == [7] * 4
    assert feed.draw(2, range(4), lambda *_: None) == []


@pytest.mark.parametrize("method", ["sft", "dpo", "ppo"])
def test_a_method_without_groups_is_refused(method):
    with pytest.raises(InputError, match="per-prompt needs several scored completions"):
        bare_settings({"method.name": method, "curriculum.mode": "per-prompt"})


def write_text(folder, model, changes):
    return write_project(folder, model, changes | {"method.dynamic_sampling": True})


def write_images(folder, _, changes):
    return write_vision_project(folder, write_vision_model(folder / "model"), changes)


def write_turns(folder, model, changes):
    return write_episodes(folder, model, changes=changes)


@pytest.mark.parametrize(
    "write", [write_text, *(pytest.param(each, marks=pytest.mark.slow) for each in (write_images, write_turns))]
)
def test_a_fork_goes_on_as_its_run_did(tiller, tmp_path, chat_model, write):
    changes = {"curriculum.mode": "per-prompt", "train.steps": 4, "train.checkpoint_every": 2, "train.eval_every": 0}
    tiller("run", write(tmp_path, chat_model, changes), "--name", "whole")
    tiller("fork", "whole", "--step", "2", "--name", "fork")
    tiller("resume", "fork")
    (metrics, rollouts), (whole_metrics, whole_rollouts) = tiller.history("fork"), tiller.history("whole")
    assert metrics == whole_metrics
    assert [(row["answer"], row["logprobs"]) for row in rollouts] == [
        (row["answer"], row["logprobs"]) for row in whole_rollouts
    ]
    assert metrics[-1]["curriculum"]["prompts"]["learnable"] > 0
