"""Steps whose prompts begin alike: the stem is read once, and a group attends to one copy of its prompt."""

from contextlib import closing
from dataclasses import replace

import pytest

from engine.core.control import Control
from engine.host import cpu_math
from engine.models.passes import common_prefix as stems
from engine.models.passes.shared_cache import OneCopyCache
from engine.settings.loading import load_settings
from engine.trainer import build_trainer
from tests.builders.episodes import ECHO, STOPS, write_episodes
from tests.builders.marks import slow_after
from tests.builders.plain import check_against_a_plain_pass, step_with_gradient
from tests.builders.text import write_model, write_project
from tests.builders.vision import write_vision_model, write_vision_project

LONG = {"data.system": "answer as in these worked examples: 1+1=2. 2+2=4.", "train.batch_size": 3, "method.beta": 0.0}
PLANS = {
    "one pass": {},
    "pieces": {"train.micro_batch_tokens": 64},
    "checkpoints": {"train.gradient_checkpointing": True, "train.micro_batch_tokens": 128},
}


def sharing(toml):
    """Tiny caches would not be worth it otherwise."""
    trainer = build_trainer(load_settings(toml), Control())
    trainer.policy.budget = replace(trainer.policy.budget, least_shared_bytes=0)
    return closing(trainer)


@pytest.fixture(autouse=True)
def _quicker_math_at_any_size(monkeypatch):
    monkeypatch.setattr(cpu_math, "LEAST_NUMBERS", 0)


@pytest.fixture
def uses(monkeypatch):
    """Each reading of a real stem, and whether each use of a single copy after a real prompt had several queries."""
    found, read, fetch = {"stems": [], "one copy": set()}, stems.read_stem, OneCopyCache.update_and_fetch

    def fetching(cache, keys, values):
        if cache.prompts.keys_PKLD.shape[2] > 15:
            found["one copy"].add(keys.shape[2] > 1)
        return fetch(cache, keys, values)

    monkeypatch.setattr(
        stems, "read_stem", lambda network, tokens: found["stems"].append(tokens) or read(network, tokens)
    )
    monkeypatch.setattr(OneCopyCache, "update_and_fetch", fetching)
    return found


@pytest.mark.parametrize(
    ("architecture", "plan"),
    [*(("llama", plan) for plan in PLANS), ("qwen3_5", "pieces"), ("qwen3_5", "one pass"), ("gemma3_text", "pieces")],
)
def test_a_step_equals_a_plain_pass(tmp_path, monkeypatch, uses, architecture, plan):
    changes = LONG | PLANS[plan] | {"method.stop": STOPS}
    with sharing(write_project(tmp_path, write_model(tmp_path / "model", architecture), changes)) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert (list(map(len, uses["stems"])), uses["one copy"]) == ([48], {True, False})


@pytest.mark.parametrize("architecture", slow_after(1, ["llama", "qwen3_5"]))
def test_episodes_equal_a_plain_pass(tmp_path, monkeypatch, uses, architecture):
    with sharing(write_episodes(tmp_path, write_model(tmp_path / "model", architecture), changes=LONG)) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert (len(uses["stems"]), uses["one copy"]) == (1, {True, False})


@pytest.mark.parametrize("architecture", slow_after(1, ["idefics3", "qwen2_5_vl"]))
def test_episodes_about_an_image_keep_one_copy_and_equal_a_plain_pass(tmp_path, monkeypatch, uses, architecture):
    (tmp_path / "world.py").write_text(ECHO)
    changes = LONG | {"environment.file": "world.py", "environment.name": "Echo", "method.stop": STOPS}
    model = write_vision_model(tmp_path / "model", architecture)
    with sharing(write_vision_project(tmp_path, model, changes | {"method.max_completion_length": 60})) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert uses["one copy"] == {True, False}


def test_the_stem_is_read_once_for_each_policy_and_once_in_all_for_the_reference(tmp_path, chat_model, uses):
    with sharing(
        write_project(
            tmp_path,
            chat_model,
            LONG | {"method.beta": 0.04, "data.holdout": 8, "train.batch_size": 2, "train.eval_samples": 4},
        )
    ) as trainer:
        counts = []
        for work in (trainer.step, trainer.step, trainer.evaluate, trainer.step):
            work(Control())
            counts.append(len(uses["stems"]))
    assert counts == [2, 3, 4, 4]


def test_a_resumed_step_is_exact(tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, LONG | {"method.beta": 0.04})
    with sharing(toml) as straight, sharing(toml) as resumed:
        straight.step(Control())
        resumed.restore(straight.state())
        assert [straight.step(Control()) for _ in range(2)] == [resumed.step(Control()) for _ in range(2)]


def test_prompts_with_little_in_common_have_no_stem():
    long = list(range(70))
    assert stems.common_stem([long, [*long[:50], 0, 0, 0], [*long[:60], 0]]) == long[:48]
    assert stems.common_stem([long, long[:34]]) == stems.common_stem([long]) == []
