from contextlib import closing

import pytest

from engine.core.control import Control
from engine.rewards.scorer import Scorer
from tests.builders.text import bare_settings, group_of
from tiller import final_number_reward


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (r"\boxed{2\sqrt{3}}", r"2\sqrt{3}", 1),
        (r"so $\boxed{2 \sqrt3}$.", r"It is $\boxed{2\sqrt{3}}$", 1),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{3\pi}", "3", 0),
        (r"The area is $3\pi$.", "3", 0),
        (r"The area is $3\pi$.", "3π", 1),
        (r"\boxed{2^3}", "2", 0),
        (r"\boxed{3x}", "3", 0),
        (r"\boxed{x+1}", "1", 0),
        (r"\boxed{(1, 2)}", r"\left(1,2\right)", 1),
        (r"\boxed{2}", "(1, 2)", 0),
        (r"\boxed{10000}", r"10,\!000", 1),
        (r"\boxed{\frac{-1}{2}}", "-1/2", 1),
        (r"\boxed{-\dfrac12}", "-0.5", 1),
        (r"\boxed{1\frac{1}{2}}", "1.5", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{5 \text{ cm}^2}", "5", 1),
        (r"\boxed{\$18}", "18", 1),
        (r"\boxed{x = 4}", "4", 1),
        ("<answer>48 + 24 = 72</answer>", "72", 1),
        ("5", "1e-05", 0),
        ("0.00001", "1e-05", 1),
        (r"\boxed{3 \times 10^{4}}", "30000", 1),
        ("答案是-5", "-5", 1),
        (r"We get $2^3=8$", "8", 1),
    ],
)
def test_final_number_reads_maths_as_it_is_written(response, answer, score):
    assert final_number_reward(response, answer) == score


@pytest.mark.slow
def test_math_verify_compares_formulas_by_their_value():
    cases = [
        (r"So it is $\boxed{\sqrt{12}}$.", r"2\sqrt{3}", 1),
        (r"\boxed{3\pi}", "3", 0),
        (r"3\pi", "3", 0),
        (r"\boxed{1+x}", "x + 1", 1),
        ("She sold 72 clips.", "48 + 24 = 72\n#### 72", 1),
        ("", "4", 0),
    ]
    with closing(Scorer(bare_settings({"rewards": [{"name": "math_verify"}]}))) as scorer:
        scored = scorer.score([group_of([response], answer) for response, answer, _ in cases], Control())
    assert [group.rollouts[0].reward for group in scored] == [score for *_, score in cases]
