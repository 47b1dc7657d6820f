import pytest

from sessions.report.forms import gives_answer, unwrapped

RECORD = '{"name": "Mia", "order": 141, "priority": "low"}'
FORMULA = r"x^{2} + \frac{a}{b}"
CAPITAL = "What is the capital of France?"
MOODS = ["negative", "positive"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("The sum is 1,042.", "1042"),
        ("<think>It may be 7.</think>I get **12**", "12"),
        ("She has 3 + 4 = 7 apples.", "She adds them.\n#### 7"),
        ("So it is 0.5", r"We halve it: $\boxed{\frac{1}{2}}$"),
        ("The capital of France is Paris.", "Paris"),
        ("Paris is the capital of France.", "Paris"),
        ("<answer>paris</answer>", ["Paname", "Paris"]),
        ("答案是：巴黎。", "巴黎"),
        ("\\begin{align*}\nx^2+\\frac{a}{b}\n\\end{align*}", FORMULA),
        (r"\documentclass{article}\begin{document}$$x^{2}+\frac{a}{b}$$\end{document}", FORMULA),
        ('Here it is:\n```json\n{"priority": "Low", "order": "141", "name": "Mia"}\n```', RECORD),
        ("{'name': 'Mia', 'order': 141, 'priority': 'low'}", RECORD),
        ("**Name:** Mia\n**Order:** 141\n**Priority:** low", RECORD),
    ],
)
def test_the_right_answer_is_found_in_another_form(reply, answer):
    assert gives_answer(reply, answer, CAPITAL)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("120", "12"),
        ("12 is too few, so it is 13.", "12"),
        ("It is 11 or 12.", "12"),
        ("9 10 11 12", "12"),
        ("<think>It is 12", "12"),
        ("It is Lyon, which is south of Paris.", "Paris"),
        ("Lyon, Nice, Paris", "Paris"),
        ("Paris is not the capital.", "Paris"),
        ("Parisian", "Paris"),
        (CAPITAL, "France"),
        (FORMULA + " + 1", FORMULA),
        (FORMULA.replace("x", "X"), FORMULA),
        (RECORD.replace("low", "high"), RECORD),
        ("Mia's order 141 has a low battery.", RECORD),
        ("name: Mia\norder: 141\npriority: low\npriority: high", RECORD),
        ("", ""),
        ("None", None),
    ],
)
def test_a_reply_that_only_holds_the_answer_does_not_give_it(reply, answer):
    assert not gives_answer(reply, answer, CAPITAL)


def test_a_label_counts_only_where_no_other_is_named():
    question = "Is this positive or negative? I loved it."
    assert gives_answer("That is a positive review.", "positive", question, MOODS)
    assert not gives_answer("It could be positive or negative.", "positive", question, MOODS)
    assert not gives_answer(question, "positive", question, MOODS)
    assert not gives_answer("One positive thing happened and then " + "many more " * 20, "positive", question, MOODS)


def test_code_is_taken_out_of_its_fence_and_left_as_it_is():
    code = "def f():\n    result: int = 1\n    return result"
    assert unwrapped(f"Try this:\n```python\n{code}\n```\nIt returns 1.") == code
