"""Steps on the fast paths, against plain passes and against steps with `train.fast_paths = []`."""

from contextlib import closing
from dataclasses import asdict
from typing import get_args

import mlx.core as mx
import numpy as np
import pytest

from engine.core.control import Control
from engine.host.device import on_cpu
from engine.models.backend import FastPaths
from engine.models.memory.budget import Budget
from engine.models.passes import cpu_math, shared_prompt
from engine.models.passes.cpu_decoding import CpuDecoding
from engine.models.passes.shared_cache import SharedCache
from engine.models.paths import PathChoice
from engine.settings.loading import changed, load_settings
from engine.settings.tables import FastPath
from engine.trainer import build_trainer
from tests.builders.episodes import ECHO, STOPS, write_episodes
from tests.builders.marks import slow_after
from tests.builders.plain import check_against_a_plain_pass, step_with_gradient
from tests.builders.responses import write_method_project
from tests.builders.text import write_model, write_project
from tests.builders.vision import write_vision_model, write_vision_project

LONG = {"data.system": "answer as in these worked examples: 1+1=2. 2+2=4.", "train.batch_size": 3, "method.beta": 0.0}
# From before the fixture that turns it off.
APPLIED = CpuDecoding.applied
PLANS = {
    "one pass": {},
    "pieces": {"train.micro_batch_tokens": 64},
    "checkpoints": {"train.gradient_checkpointing": True, "train.micro_batch_tokens": 128},
}


def sharing(toml):
    """Tiny caches would not be worth it otherwise."""
    trainer = build_trainer(load_settings(toml), Control())
    trainer.policy.choose(PathChoice.of({"shared_cache": True}))
    return closing(trainer)


@pytest.fixture
def uses(monkeypatch):
    """Each reading of a common prefix, and whether each use of a shared cache, but a probe's, had several queries."""
    found, read, fetch = (
        {"prefixes": [], "shared": set()},
        shared_prompt.read_common_prefix,
        SharedCache.update_and_fetch,
    )

    def fetching(cache, keys, values):
        if cache.prompts.keys_PKLD.shape[2] > 30:
            found["shared"].add(keys.shape[2] > 1)
        return fetch(cache, keys, values)

    monkeypatch.setattr(
        shared_prompt,
        "read_common_prefix",
        lambda network, tokens: found["prefixes"].append(tokens) or read(network, tokens),
    )
    monkeypatch.setattr(SharedCache, "update_and_fetch", fetching)
    return found


@pytest.mark.parametrize(
    ("architecture", "plan"),
    slow_after(
        2,
        [
            ("llama", "pieces"),
            ("llama", "checkpoints"),
            ("qwen3_5", "pieces"),
            ("qwen3_5", "one pass"),
            ("gemma3_text", "pieces"),
        ],
    ),
)
def test_a_step_equals_a_plain_pass(tmp_path, monkeypatch, uses, architecture, plan):
    changes = LONG | PLANS[plan] | {"method.stop": STOPS}
    with sharing(write_project(tmp_path, write_model(tmp_path / "model", architecture), changes)) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert (list(map(len, uses["prefixes"])), uses["shared"]) == ([48], {True, False})


@pytest.mark.parametrize("architecture", slow_after(1, ["llama", "qwen3_5"]))
def test_episodes_equal_a_plain_pass(tmp_path, monkeypatch, uses, architecture):
    with sharing(write_episodes(tmp_path, write_model(tmp_path / "model", architecture), changes=LONG)) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert (len(uses["prefixes"]), uses["shared"]) == (1, {True, False})


@pytest.mark.parametrize("architecture", slow_after(1, ["idefics3", "qwen2_5_vl"]))
def test_episodes_about_an_image_share_a_cache_and_equal_a_plain_pass(tmp_path, monkeypatch, uses, architecture):
    (tmp_path / "world.py").write_text(ECHO)
    changes = LONG | {"environment.file": "world.py", "environment.name": "Echo", "method.stop": STOPS}
    model = write_vision_model(tmp_path / "model", architecture)
    with sharing(write_vision_project(tmp_path, model, changes | {"method.max_completion_length": 60})) as trainer:
        check_against_a_plain_pass(trainer.policy, *step_with_gradient(trainer, monkeypatch)[:2])
    assert uses["shared"] == {True, False}


def test_the_common_prefix_is_read_once_for_each_policy_and_once_in_all_for_the_reference(tmp_path, chat_model, uses):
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
            counts.append(len(uses["prefixes"]))
    assert counts == [1, 3, 4, 4]


def test_a_resumed_step_is_exact(tmp_path, chat_model):
    toml = write_project(tmp_path, chat_model, LONG | {"method.beta": 0.04})
    with sharing(toml) as straight, sharing(toml) as resumed:
        straight.step(Control())
        resumed.restore(straight.state())
        assert [straight.step(Control()) for _ in range(2)] == [resumed.step(Control()) for _ in range(2)]


def test_prompts_with_little_in_common_have_no_common_prefix():
    long = list(range(70))
    assert shared_prompt.common_tokens([long, [*long[:50], 0, 0, 0], [*long[:60], 0]]) == long[:48]
    assert shared_prompt.common_tokens([long, long[:34]]) == shared_prompt.common_tokens([long]) == []


def text_project(folder, model, changes):
    return write_project(folder, model, LONG | {"method.stop": STOPS, "method.beta": 0.04} | changes)


def vision_project(folder, model, changes):
    return write_vision_project(folder, model, {"lora.vision": True, "method.stop": STOPS} | changes)


def episode_project(folder, model, changes):
    return write_episodes(folder, model, changes=LONG | {"train.batch_size": 2, "environment.max_turns": 2} | changes)


def pair_project(folder, model, changes):
    return write_method_project(folder, model, "dpo", changes)


def assert_same_step(project, model, folder, monkeypatch, first, second):
    """Under two choices of fast paths, which it gives back as they were taken."""
    taken, tokens, gradients = [], [], []
    for name, paths in {"first": first, "second": second}.items():
        with (
            sharing(project(folder / name, model, {"train.fast_paths": paths})) as trainer,
            monkeypatch.context() as patches,
        ):
            batch, gradient, _ = step_with_gradient(trainer, patches)
            taken.append({path for path, is_on in asdict(trainer.policy.fast_paths).items() if is_on})
            tokens.append([each.token_ids for group in batch.groups for each in group.rollouts])
            gradients.append(np.concatenate([np.ravel(gradient[name]) for name in sorted(gradient)]))
    assert tokens[0] == tokens[1]
    assert 0 < np.abs(gradients[0] - gradients[1]).max() < 1e-4 * np.abs(gradients[1]).max()
    return taken


@pytest.mark.parametrize(
    ("project", "paths"),
    [
        (text_project, {"common_prefix", "shared_cache", "refilling"}),
        (episode_project, {"common_prefix", "shared_cache", "refilling"}),
        (vision_project, {"shared_cache", "refilling"}),
        (pair_project, {"packing"}),
    ],
)
def test_with_every_path_off_a_step_has_the_same_samples_and_gradient(tmp_path, monkeypatch, request, project, paths):
    monkeypatch.setattr(Budget, "decoding_rows", lambda *_: 5)  # Fewer than a step's rows, so that it is refilled.
    model = request.getfixturevalue("vision_model" if project is vision_project else "chat_model")
    fast, plain = assert_same_step(project, model, tmp_path, monkeypatch, None, [])
    assert (fast - {"cpu_math"}, plain) == ({"prompt_sharing", "fused_projections", "lean_gradients", *paths}, set())


@pytest.mark.skipif(not on_cpu(), reason="A GPU keeps MLX's own kernels.")
def test_the_cpus_arithmetic_changes_a_step_only_by_rounding(tmp_path, monkeypatch, vision_model):
    monkeypatch.setattr(CpuDecoding, "applied", APPLIED)
    monkeypatch.setattr(cpu_math, "LEAST_NUMBERS", 0)
    usual, paths = mx.exp, ["prompt_sharing", "shared_cache"]
    quick, plain = assert_same_step(vision_project, vision_model, tmp_path, monkeypatch, [*paths, "cpu_math"], paths)
    assert quick - plain == {"cpu_math"}
    assert mx.exp is usual


def test_an_edit_of_the_paths_takes_hold_at_the_next_step_in_the_reference_too(tmp_path, chat_model, uses):
    method = {"name": "ppo", "ref_model": str(chat_model), "num_generations": 2, "max_completion_length": 3}
    changes = {"data.system": LONG["data.system"], "method": method | {"num_ppo_epochs": 1}, "train.fast_paths": []}
    toml = write_project(tmp_path, chat_model, changes)
    with sharing(toml) as trainer:
        seen = []
        for paths in ([], ["prompt_sharing", "common_prefix"], ["common_prefix", "shared_cache"], None):
            trainer.configure(changed(load_settings(toml), {"train.fast_paths": paths}))
            trainer.step(Control())
            seen.append((len(uses["prefixes"]), bool(uses["shared"])))
    # The policy and the reference each read the common prefix, and read it again under other paths.
    assert seen == [(0, False), (2, False), (2, False), (4, True)]


def test_the_setting_names_every_path():
    assert set(get_args(FastPath)) == set(asdict(FastPaths()))
