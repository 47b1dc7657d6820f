"""What the leaner passes spare. `test_fast_paths.py` compares whole steps on them with plain passes."""

import io

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import llama

from engine.core.control import Control
from engine.learners.batch import LossOutput
from engine.learners.planning import plan_passes
from engine.models.load import load_policy
from engine.models.passes import lean_gradients
from engine.models.passes.training_mode import training_mode
from engine.training.gradients import accumulate
from tests.builders.passes import micro_batch, sequences_of
from tests.builders.text import bare_settings

PROMPT, REPLIES = [1, 9, 14, 17, 30, 18], [[25, 26, 27, 2], [21, 22, 23, 2]]


def policy_of(model, changes=None):
    policy = load_policy(bare_settings({"model.name": str(model)} | (changes or {})), Control())
    policy.set_weights({name: w + 0.02 * mx.random.normal(w.shape) for name, w in policy.weights().items()})
    return policy


@pytest.fixture(scope="module")
def policy(chat_model):
    return policy_of(chat_model, {"lora.layers": 1, "train.micro_batch_tokens": 6})


def products_in(*arrays):
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    return graph.getvalue().count('"Matmul"')


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16])
def test_swiglu_has_the_librarys_gradient_even_where_its_gate_is_huge(policy, dtype):
    inputs = [mx.array([-3000, -2, 0, 0.7, 9, 3000], dtype), mx.array([1, -2, 3, 0.3, -1, 1.5], dtype)]

    def results():
        outputs, gradients = mx.vjp(llama.swiglu, inputs, [mx.full(6, 0.5, dtype)])
        return mx.stack([*outputs, *gradients]).astype(mx.float32)

    with training_mode(policy.network, is_lean=True):
        found = results()
    np.testing.assert_allclose(found, results(), rtol=8 * mx.finfo(dtype).eps)


def test_another_function_named_swiglu_is_left_alone(policy, monkeypatch):
    assert lean_gradients.swiglu_callers(policy.network) == [llama]
    monkeypatch.setattr(llama, "swiglu", lambda gate, x: gate * x)
    assert lean_gradients.swiglu_callers(policy.network) == []


def test_a_fault_in_them_costs_only_their_path(chat_model, monkeypatch):
    monkeypatch.setattr(lean_gradients, "UNSEEN", 0.0)
    obstacles = policy_of(chat_model).probe.obstacles
    assert [name for name, cause in obstacles.items() if cause] == ["lean_gradients"]


def test_a_divided_group_takes_no_gradient_through_the_blocks_that_do_not_train(policy, monkeypatch):
    parts, evaluate, counts, gradients = plan_passes(policy.budget, [sequences_of(PROMPT, REPLIES)]), mx.eval, [], []
    assert all(part.is_piece for part in parts)

    def counting(*trees):
        counts[-1] += products_in(*trees[-1]) if isinstance(trees[-1], list) else 0
        evaluate(*trees)

    monkeypatch.setattr(mx, "eval", counting)
    for block in (policy._first_trained_block, None):
        monkeypatch.setattr(policy, "_first_trained_block", block)
        counts.append(0)
        total = accumulate(policy, parts, lambda part: LossOutput(policy.logprobs(part).sum()), Control())
        gradients.append(np.concatenate(list(map(np.ravel, total.by_weight.values()))))
    assert counts[0] < 0.8 * counts[1]
    assert np.array_equal(*gradients)


def test_the_reference_runs_no_new_adapter(policy):
    batch = micro_batch([PROMPT], REPLIES)
    with policy.as_reference():
        bare, zeroed = policy.logprobs(batch), policy.weights()
    trained = policy.weights()
    policy.set_weights(zeroed)
    adapted = policy.logprobs(batch)
    policy.set_weights(trained)
    # Seven layers of two products for the replies. The prompt needs only the last block's keys and values.
    assert products_in(adapted) - products_in(bare) == 2 * (7 + 2)
    assert mx.array_equal(bare, adapted)
