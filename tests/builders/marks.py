import pytest


def slow_after(quick, cases):
    """Every case of a parametrised test, with all but the first `quick` left to the slow suite."""
    cases = list(cases)
    rest = (case if isinstance(case, tuple) else (case,) for case in cases[quick:])
    return [*cases[:quick], *(pytest.param(*case, marks=pytest.mark.slow) for case in rest)]
