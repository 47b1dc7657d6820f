import json
import math
from pkgutil import resolve_name

import mlx.core as mx
import numpy as np
import pytest

from engine.methods.advantages import group_advantages
from engine.objectives.group import GroupInputs, TokenCounts
from tests.builders.text import FIXTURES, GROUP_METHODS

REFERENCE = json.loads((FIXTURES / "objectives.json").read_text())
GROUP_CASES = [case for case in REFERENCE["cases"] if case["objective"] in GROUP_METHODS]
GROUP_CASES += json.loads((FIXTURES / "cispo.json").read_text())
INPUTS = [
    mx.array(REFERENCE["inputs"][key])
    for key in ("logprobs", "old_logprobs", "reference_logprobs", "advantages", "mask")
]


def loss_and_gradient(name, settings, logprobs, *fixed, size=None):
    method, mask = GROUP_METHODS[name](name=name, **settings), fixed[-1]
    objective = resolve_name(method.objective)
    size = size or TokenCounts(len(mask), int(mask.sum()))
    loss, gradient = mx.value_and_grad(lambda values: objective(method, GroupInputs(values, *fixed), size).loss)(
        logprobs
    )
    return float(loss), np.array(gradient)


def test_the_reference_covers_every_group_method():
    assert {case["objective"] for case in GROUP_CASES} == set(GROUP_METHODS)


@pytest.mark.parametrize("case", GROUP_CASES, ids=lambda case: case["objective"])
def test_loss_and_gradient_match_trl(case):
    loss, gradient = loss_and_gradient(case["objective"], case["settings"], *INPUTS)
    assert loss == pytest.approx(case["loss"], abs=1e-5)
    np.testing.assert_allclose(gradient, case["gradient"], atol=1e-5)


@pytest.mark.parametrize("case", GROUP_CASES, ids=lambda case: case["objective"])
def test_the_parts_of_a_step_add_up_to_it(case):
    size = TokenCounts(len(INPUTS[-1]), int(INPUTS[-1].sum()))
    parts = [[array[rows] for array in INPUTS] for rows in (slice(1), slice(1, None))]
    losses = [loss_and_gradient(case["objective"], case["settings"], *part, size=size)[0] for part in parts]
    assert sum(losses) == pytest.approx(case["loss"], abs=1e-5)


@pytest.mark.parametrize(("name", "objective", "expected"), [("grpo", 0.85, [0.25, 0]), ("gspo", 1, [0.5, 0.5])])
def test_token_and_sequence_ratios_clip_differently(name, objective, expected):
    inputs = mx.log(mx.array([[0.5, 2.0]])), mx.zeros((1, 2)), None, mx.ones(1), mx.ones((1, 2))
    loss, gradient = loss_and_gradient(name, {"beta": 0}, *inputs)
    assert -loss == pytest.approx(objective)
    np.testing.assert_allclose(-gradient, [expected], atol=1e-6)


@pytest.mark.parametrize("name", GROUP_METHODS)
def test_overflowing_ratios_and_empty_rows_stay_finite(name):
    logprobs = mx.array([[-1.0, -500.0], [math.nan, -math.inf]])
    old, reference = mx.array([[-900.0, -1.0], [0, 0]]), mx.array([[-1.0, 0.0], [math.nan, 0]])
    settings = {"beta": 0.1, "use_bias_correction_kl": True}
    loss, gradient = loss_and_gradient(
        name, settings, logprobs, old, reference, -mx.ones(2), mx.array([[1, 1], [0, 0]])
    )
    assert math.isfinite(loss)
    assert np.isfinite(gradient).all()
    assert not gradient[1].any()


@pytest.mark.parametrize(
    ("scaling", "best"), [("group", math.sqrt(2)), ("trl", 0.5 / (math.sqrt(1 / 6) + 1e-4)), ("none", 0.5)]
)
def test_advantages(scaling, best):
    assert group_advantages([0, 0.5, 0.5, 1], scaling) == pytest.approx([-best, 0, 0, best])


def test_rewards_that_differ_by_rounding_tie():
    assert group_advantages([0.1 + 0.2, 0.3, 0.3]) == [0, 0, 0]
