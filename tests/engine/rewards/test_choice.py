import pytest

from engine.rewards.choice import choice_reward

QUESTION = "Which is in France?\n\nA. Rome\nB. Paris\nC. New York\nD. York"
LABELS = ["positive", "negative", "very_positive"]


@pytest.mark.parametrize("question", [QUESTION, ""])
def test_a_letter_is_read_as_models_write_it(question):
    right = [
        *("B", " b\n", "(B)", "B.", "B) Paris", "**B**", r"$\boxed{\text{B}}$", "<answer>B</answer>", "答案是B。"),
        *("Answer: b", "**Answer:**\nB", "The correct answer is (B) Paris.", "I think it's B", "B, not A"),
        *("A good guess is B.", "B. A is wrong.", "<think>A or C?</think>B", '{"answer": "B"}'),
        "A. Rome\nB. Paris\nThe answer is B, because A and C lie elsewhere.",
        "Answer: B\n\nA. Rome is not in France.",
    ]
    wrong = [
        *("", "A", "A, B", "B or C", "b or c", "A B C D", "B\nC", "B. C. D.", "B/C", "Not B", "Because", "<think>B"),
        *("The answer is B or C.", "Answer: B\nAnswer: C", "Answer: B. Or maybe C.", "B. Paris\nC. New York"),
        *("B is wrong", "The answer is A, since B is too small."),
    ]
    assert [reply for reply in right if not choice_reward(reply, "B", question=question)] == []
    assert [reply for reply in wrong if choice_reward(reply, "B", question=question)] == []


def test_an_option_goes_by_its_letter_or_its_text():
    cases = [("Paris", "B"), ("B", "Paris"), ("It is New York.", "C"), ("New York", "D"), ("B. Rome", "B")]
    assert [choice_reward(*case, question=QUESTION) for case in cases] == [1, 1, 1, 0, 0]
    assert choice_reward("B", "(B) Paris", question=QUESTION) == 1
    assert choice_reward("0 or 1", "1", ["0", "1"], "1. Read it.\n2. Label it.") == 0
    assert choice_reward("1. Paris", "1", question="Which?\n0. Rome\n1. Paris") == 1


@pytest.mark.parametrize("labels", [LABELS, None])
def test_a_label_is_read_as_models_write_it(labels):
    right = [
        *("positive", "Positive.", '"positive"', "**Sentiment:** POSITIVE", "The sentiment is positive."),
        *("Positive, because nothing negative is said.", "Positive. The writer liked the film a lot."),
    ]
    wrong = [
        *("", "negative", "positive or negative", "negative, positive", "positive\nnegative", "very positive"),
        *("It is not positive.", "It is positive. It is negative.", "- negative\n- positive", "positively bad"),
        *("1. positive\n2. negative", "non-positive"),
    ]
    assert [reply for reply in right if not choice_reward(reply, "positive", labels)] == []
    assert [reply for reply in wrong if choice_reward(reply, "positive", labels)] == []


def test_known_labels_are_found_anywhere_in_a_sentence():
    assert choice_reward("A very positive review, I think.", "very_positive", LABELS) == 1
    assert choice_reward("No, it is not.", "no", ["yes", "no"]) == 1
    assert choice_reward("It is C++", "C", ["C", "C++"]) == 0
