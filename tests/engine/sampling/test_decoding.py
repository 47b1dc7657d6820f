import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from engine.core.control import Control
from engine.methods.base import Sampling
from engine.models.load import load_policy
from engine.models.memory.budget import Budget
from engine.models.passes.array_trees import floats_in
from engine.sampling import decoding
from engine.sampling.decoding import Sample, decode, draw_tokens
from engine.tokens.prompt import Prompt
from sessions.store.session import Session
from tests.builders.marks import slow_after
from tests.builders.passes import sampled
from tests.builders.text import bare_settings, write_model, write_project
from tests.builders.vision import write_vision_model, writing

LOGITS = np.array([2.0, -1.0, 0.5, 1.7, 0.0, -3.0, 1.0, 0.2])


# What the warpers of transformers, which TRL 1.20 samples with, keep at temperature 0.8.
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "kept"),
    [
        (3, 1, 0, [0, 3, 6]),
        (0, 0.8, 0, [0, 3, 6]),
        (0, 0.3, 0, [0]),
        (0, 1, 0.15, [0, 2, 3, 6]),
        (4, 0.8, 0, [0, 3, 6]),
        (5, 0.95, 0.3, [0, 3]),
        (99, 1, 0, range(8)),
    ],
)
def test_filters_change_what_is_drawn_but_not_its_log_probability(top_k, top_p, min_p, kept):
    draws, weights = mx.array(np.random.default_rng(0).random((20_000, 2), np.float32)), np.exp(LOGITS / 0.8)
    tokens, logprobs, _ = map(
        np.array, draw_tokens(mx.array([LOGITS.tolist()] * 20_000), 0.8, draws, top_k, top_p, min_p)
    )
    assert set(tokens) == set(kept)
    np.testing.assert_allclose(
        np.bincount(tokens)[list(kept)] / 20_000, weights[kept] / weights[kept].sum(), atol=0.012
    )
    np.testing.assert_allclose(logprobs, np.log(weights / weights.sum())[tokens], atol=1e-5)


def test_the_first_ratio_is_1_under_filters(tiller, tmp_path, chat_model):
    """Taken against the filtered distribution, it would be about 3 in 49, and every token would be clipped."""
    changes = {"method.top_k": 3, "method.temperature": 0.7, "method.num_iterations": 2, "train.learning_rate": 1e-9}
    tiller("run", write_project(tmp_path, chat_model, changes | {"train.steps": 1}), "--dir", tmp_path / "run")
    assert tiller.json("metrics", tmp_path / "run")[0]["clipped_fraction"] == 0
    assert max(max(each.logprobs) for group in Session(tmp_path / "run").groups(1) for each in group.rollouts) < -1.5


def test_a_stop_text_ends_a_completion_and_stays_in_it(tiller, tmp_path, chat_model):
    changes = {"train.steps": 1, "method.max_completion_length": 12}
    tiller("run", toml := write_project(tmp_path, chat_model, changes), "--name", "free")
    free = [row["completion"] for row in tiller.json("rollouts", "free")]
    stop = next(text[i : i + 2] for text in free for i in range(2, 6) if text[i : i + 2].isalpha() and len(text) > 8)
    tiller("run", toml, "--name", "stopped", set=[f'method.stop=["{stop}"]'])
    for text, row in zip(free, tiller.json("rollouts", "stopped"), strict=True):
        assert row["completion"] == "".join(text.partition(stop)[:2])
        assert stop not in text or row["finish"] == "stop"


def policy_of(folder, architecture="llama", shared_cache=False):
    policy = load_policy(bare_settings({"model.name": str(write_model(folder, architecture))}), Control(), False)
    policy.budget = replace(policy.budget, least_shared_bytes=0 if shared_cache else math.inf)
    return policy


def written(policy, prompts, copies, limit, stop=(), between_tokens=lambda: None):
    samples = [Sample((number,)) for number in range(len(prompts) * copies)]
    decode(policy, list(map(Prompt, prompts)), samples, Sampling(1.0, limit, stop=stop), between_tokens)
    return samples


def test_each_token_is_one_evaluation_and_one_read_and_the_next_is_submitted_first(tmp_path, monkeypatch):
    policy, events = policy_of(tmp_path, shared_cache=True), []
    policy.chat.end_tokens = set()
    for owner, name in [
        (mx, "eval"),
        (mx, "async_eval"),
        *((mx.array, each) for each in ("tolist", "item", "__bool__")),
    ]:
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, usual=usual: events.append(name) or usual(*given))
    written(policy, [[5] * 20, [6] * 30], 3, 10)
    assert events == ["eval", "async_eval", *["async_eval", "tolist"] * 9, "tolist"]


@pytest.mark.parametrize(
    ("architecture", "shared_cache"), slow_after(1, [("llama", True), ("llama", False), ("qwen3_5", True)])
)
@pytest.mark.parametrize("copies", [2, 12])
def test_a_refilled_batch_writes_the_same_samples_in_fewer_passes(
    tmp_path, monkeypatch, architecture, shared_cache, copies
):
    policy, prompts = (
        policy_of(tmp_path, architecture, shared_cache=shared_cache),
        [[5 + n] * (17 + n) for n in range(48 // copies)],
    )
    whole, widths, draw = written(policy, prompts, copies, 60, ("a", "b")), [], decoding._draw_compiled
    monkeypatch.setattr(Budget, "decoding_rows", lambda *_: 8)
    monkeypatch.setattr(
        decoding, "_draw_compiled", lambda logits, *rest: widths.append(len(logits)) or draw(logits, *rest)
    )
    refilled = written(policy, prompts, copies, 60, ("a", "b"))
    assert [each.token_ids for each in refilled] == [each.token_ids for each in whole]
    np.testing.assert_allclose(
        *(np.concatenate([each.logprobs for each in side]) for side in (refilled, whole)), atol=1e-4
    )
    in_waves = sum(max(len(each.token_ids) for each in whole[start : start + 8]) for start in range(0, 48, 8))
    assert max(widths) <= 8
    assert len(widths) < in_waves


def test_a_decoding_batch_holds_a_prompt_once_however_large_its_group(tmp_path):
    policy = policy_of(tmp_path)

    def held(copies):
        [decoder] = policy.backend.decoders([Prompt([5] * 400)], copies, lambda: None, 1, policy.fast_paths)
        return sum(each.size for each in floats_in(decoder.cache))

    assert held(40) / held(1) == pytest.approx((399 + 40) / 400)


@pytest.mark.parametrize("shared_cache", [False, True])
def test_a_vision_batch_is_refilled_too(tmp_path, monkeypatch, shared_cache):
    settings = bare_settings({"model.name": str(write_vision_model(tmp_path, "qwen2_5_vl"))})
    policy = load_policy(settings, Control(), True)
    policy.budget = replace(policy.budget, least_shared_bytes=0 if shared_cache else math.inf)
    prompts = [policy.chat.encode("read it out." + "a" * n, [writing("1", (64 + 32 * n, 64))]) for n in range(3)]
    whole = sampled(policy, prompts, range(3), 2, 1.0, 12)
    monkeypatch.setattr(Budget, "decoding_rows", lambda *_: 4)
    assert [each.token_ids for each in sampled(policy, prompts, range(3), 2, 1.0, 12)] == [
        each.token_ids for each in whole
    ]
