import json
import math
from pkgutil import resolve_name
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from engine.learners.gkd import GkdLearner
from engine.methods.catalogue import METHODS
from engine.methods.gkd import Gkd
from engine.methods.kto import Kto
from engine.methods.ppo import Ppo
from engine.models.load import Models
from engine.objectives.kto import kto_loss, reference_point
from engine.objectives.likelihood import Likelihood
from engine.objectives.pairs import PairCounts, PairInputs, ranking_loss
from engine.objectives.ppo import generalised_advantages, ppo_loss, token_rewards, whitened
from tests.builders.text import FIXTURES, GROUP_METHODS

REFERENCE = json.loads((FIXTURES / "objectives.json").read_text())
GIVEN = {name: mx.array(values) for name, values in REFERENCE["inputs"].items()}
KNOWN = Likelihood.of(GIVEN["reference_logprobs"], GIVEN["mask"])
PAIRS = len(GIVEN["mask"]) // 2
CHOSEN, REJECTED = slice(PAIRS), slice(PAIRS, None)


def of_pairs(name, settings, logprobs):
    both, counts = Likelihood.of(logprobs, GIVEN["mask"]), PairCounts(PAIRS, int(GIVEN["mask"][CHOSEN].sum()))
    method, inputs = (
        METHODS[name](name=name, **settings),
        PairInputs(both[CHOSEN], both[REJECTED], (KNOWN[CHOSEN], KNOWN[REJECTED])),
    )
    return resolve_name(method.objective)(method, inputs, counts).loss


def of_labels(name, settings, logprobs):
    z = reference_point((GIVEN["mismatched_logprobs"] - GIVEN["mismatched_reference_logprobs"]).tolist())
    delta = Likelihood.of(logprobs, GIVEN["mask"]).sum_B - KNOWN.sum_B
    return kto_loss(Kto(name=name, **settings), delta, GIVEN["labels"], z, len(delta))


def of_logits(name, settings, logits):
    """Through training's own learner, between stand-ins for models whose logits are the reference's."""
    mask, vocabulary = GIVEN["logits_mask"], logits.shape[-1]
    student = SimpleNamespace(
        per_token=lambda _, compute: [
            each.reshape(mask.shape) for each in compute(logits.reshape(-1, vocabulary), slice(None))
        ]
    )
    teacher = SimpleNamespace(
        hidden=lambda _: GIVEN["teacher_logits"].reshape(-1, vocabulary), logits_of=lambda rows: rows
    )
    batch = SimpleNamespace(trained_tokens=int(mask.sum()))
    part = SimpleNamespace(weights_BT=lambda: mask, targets=[[0] * mask.size])
    method = Gkd(name=name, teacher_model="any", **settings)
    return GkdLearner(method, Models(student, None, teacher), batch, None).loss(part).loss


@pytest.mark.parametrize(
    "case",
    [case for case in REFERENCE["cases"] if case["objective"] not in GROUP_METHODS],
    ids=lambda c: c["objective"],
)
def test_loss_and_gradient_match_trl(case):
    name = case["objective"]
    compute = {"kto": of_labels, "gkd": of_logits}.get(name, of_pairs)
    values = GIVEN["student_logits" if name == "gkd" else "logprobs"]
    loss, gradient = mx.value_and_grad(lambda each: compute(name, case["settings"], each))(values)
    assert float(loss) == pytest.approx(case["loss"], abs=1e-5)
    np.testing.assert_allclose(gradient, case["gradient"], atol=1e-5)


def test_ktos_reference_point_is_floored_after_the_mean():
    assert [reference_point(deltas) for deltas in ([3, -1], [1, -3], [])] == [1, 0, 0]


@pytest.mark.parametrize("name", ["dpo", "cpo", "simpo", "orpo"])
@pytest.mark.parametrize("logprob", [0.0, -1e4])
def test_certain_and_hopeless_responses_and_whatever_pads_them_stay_finite(name, logprob):
    logprobs = mx.where(GIVEN["mask"], mx.array([[logprob]] * PAIRS + [[-1.0]] * PAIRS), math.nan)
    loss, gradient = mx.value_and_grad(lambda each: of_pairs(name, {}, each))(logprobs)
    assert math.isfinite(float(loss))
    assert np.isfinite(gradient).all()


def test_a_reward_models_loss():
    loss = ranking_loss(mx.array([math.log(3), 0]), mx.array([0, 0.0]), 2)
    assert float(loss) == pytest.approx(-(math.log(3 / 4) + math.log(1 / 2)) / 2)


def test_gae_by_hand():
    # The log-ratios are 1, 0 and −2, at 0.1 each, and the last token has the score of 1.
    rewards = token_rewards(1.0, np.array([-1.0, -2, -3]), np.array([-2.0, -2, -1]), 0.1)
    np.testing.assert_allclose(rewards, [-0.1, 0, 1.2])
    values = np.array([0.5, 0.2, 1.0])
    # δ = −0.1 + 0.9·0.2 − 0.5 = −0.42,  0.9·1 − 0.2 = 0.7,  1.2 − 1 = 0.2.  With γλ = 0.45, from the end:
    # 0.2,  0.7 + 0.45·0.2 = 0.79,  −0.42 + 0.45·0.79 = −0.0645.
    np.testing.assert_allclose(generalised_advantages(rewards, values, 0.9, 0.5), [-0.0645, 0.79, 0.2])
    np.testing.assert_allclose(generalised_advantages(rewards, values, 1, 1) + values, [1.1, 1.2, 1.2])


def test_advantages_are_whitened_over_the_whole_step():
    first, second = whitened([np.array([1.0, 3.0]), np.array([5.0])])
    np.testing.assert_allclose([*first, *second], [-1, 0, 1], atol=1e-6)
    assert whitened([np.array([7.0])])[0] == [0]


def test_ppos_losses_by_hand():
    fixed = {
        "old_logprobs_BT": mx.zeros((1, 5)),
        "old_values_BT": mx.zeros((1, 5)),
        "advantages_BT": mx.array([[1.0, 1, -1, -1, 9]]),
        "returns_BT": mx.array([[1.0, -1, 1, 0, 9]]),
        "weights_BT": mx.array([[1.0, 1, 1, 1, 0]]),
    }
    logprobs, values = mx.log(mx.array([[1.5, 0.5, 1.5, 0.5, 0]])), mx.array([[0.5, 0.5, 0.1, 0, math.nan]])

    def compute(*given):
        return ppo_loss(Ppo(name="ppo"), *given, **fixed, step_tokens=4)

    result = compute(logprobs, values)
    # The first and fourth ratios have gone far enough, and are held at 1.2 and 0.8.
    assert result.clipped_BT.tolist() == [[True, False, False, True, False]]
    assert float(result.policy_loss) == pytest.approx((-1.2 - 0.5 + 1.5 + 0.8) / 4)
    # The first value is held at 0.2, which is the worse. The second is worse as it is.
    assert float(result.value_loss) == pytest.approx(0.5 * (0.8**2 + 1.5**2 + 0.9**2) / 4)
    assert float(result.loss) == pytest.approx(0.15 + 0.1 * 0.4625)
    by_logprob, by_value = mx.grad(lambda *given: compute(*given).loss, argnums=(0, 1))(logprobs, values)
    np.testing.assert_allclose(by_logprob, [[0, -0.5 / 4, 1.5 / 4, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(by_value, [[0, 0.1 * 1.5 / 4, 0.1 * -0.9 / 4, 0, 0]], atol=1e-6)
