import pytest

from benchmarks.curriculum import table, to_uniforms_best


def rising(tokens, to):
    return [(0, 0, 0.2, 0), (tokens, tokens / 10, to, 0.5)]


def test_an_arm_is_measured_where_its_mean_over_the_seeds_reaches_uniforms_best():
    uniform = [rising(900, 0.3), rising(900, 0.5)]
    assert to_uniforms_best(uniform, [rising(600, 0.6)] * 2) == pytest.approx((300, 30, 3), rel=0.01)
    rows = table({"uniform": uniform, "quick": [rising(600, 0.6)] * 2, "slow": [rising(600, 0.25)] * 2}).splitlines()
    assert "| 3.0× [2.0, 6.0] |" in rows[-2]
    assert "not reached" in rows[-1]
