from math import comb

import numpy as np
import pytest

from engine.core.intervals import direction, mean_interval, paired_interval, rows_to_show


def outcomes(rows, won, lost):
    """Every table of rows won and lost that is at all likely, with its chance."""
    for wins in range(rows + 1):
        for losses in range(rows + 1 - wins):
            same = rows - wins - losses
            chance = comb(rows, wins) * comb(rows - wins, losses) * won**wins * lost**losses * (1 - won - lost) ** same
            if chance > 1e-5:
                yield [1] * wins + [-1] * losses + [0] * same, chance


@pytest.mark.parametrize(("values", "reach"), [([1, 3], 12.706), ([1, 2, 3, 4], 2.054), ([0, 1] * 15, 0.190)])
def test_a_mean_has_students_interval(values, reach):
    found = mean_interval(values)
    assert (found["value"] - found["low"], found["high"] - found["value"]) == pytest.approx((reach, reach), rel=2e-3)


@pytest.mark.parametrize("rows", [1, 3, 5, 10, 30])
@pytest.mark.parametrize(("won", "lost"), [(0.5, 0.5), (0.2, 0.2), (0.05, 0.05), (0.1, 0), (0.5, 0.1), (0.9, 0)])
def test_a_paired_interval_covers_the_true_change_however_few_the_rows(rows, won, lost):
    intervals = ((paired_interval(table), chance) for table, chance in outcomes(rows, won, lost))
    assert sum(chance for each, chance in intervals if each["low"] <= won - lost <= each["high"]) > 0.93


@pytest.mark.parametrize("unchanged", [0, 200])
def test_it_takes_six_rows_that_agree_to_show_a_change(unchanged):
    assert [direction(paired_interval([1] * won + [0] * unchanged)) for won in (1, 5, 6)] == [0, 0, 1]
    assert direction(paired_interval([-1] * 6 + [0] * unchanged)) == -1


def test_rows_that_did_not_change_leave_a_doubt_that_shrinks_with_their_number():
    few, many = paired_interval([0] * 10), paired_interval([0] * 1000)
    assert few["low"] < -0.2 < many["low"] < many["value"] == 0 < many["high"] < 0.01
    assert rows_to_show([0] * 10) is None


def test_the_rows_that_are_asked_for_show_the_change_four_times_in_five():
    seen = [1] * 6 + [-1] * 2 + [0] * 12
    draws = np.random.default_rng(0).choice(seen, (200, rows_to_show(seen))).tolist()
    assert direction(paired_interval(seen)) == 0
    assert np.mean([direction(paired_interval(each)) == 1 for each in draws]) == pytest.approx(0.8, abs=0.08)
