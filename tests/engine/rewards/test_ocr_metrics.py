from contextlib import closing

import pytest

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.rewards.scorer import Scorer
from engine.training.evaluation import transcription_metrics
from tests.builders.text import bare_settings, group_of
from tiller import combined_ocr_reward, compute_ocr_metrics


def scores(reward, completions, answer):
    with closing(Scorer(bare_settings({"rewards": [reward]}))) as scorer:
        return [rollout.reward for rollout in scorer.score([group_of(completions, answer)], Control())[0].rollouts]


def test_metrics_are_means_over_samples_and_not_over_characters():
    metrics = compute_ocr_metrics(["the cat sat", "AB ", "x"], ["the hat sat down", "ab", "x"])
    assert metrics == pytest.approx({"cer": (6 / 16 + 3 / 2 + 0) / 3, "wer": (2 / 4 + 1 + 0) / 3, "exact_match": 2 / 3})
    assert compute_ocr_metrics(["AB"], ["ab"], case_sensitive=True)["exact_match"] == 0


def test_with_an_empty_answer_the_error_rates_are_the_responses_length():
    assert compute_ocr_metrics(["ab cd"], [""]) == {"cer": 5, "wer": 2, "exact_match": 0}
    assert compute_ocr_metrics([""], [""]) == {"cer": 0, "wer": 0, "exact_match": 1}


@pytest.mark.parametrize("given", [(["a"], ["a", "b"]), ([], []), ("ab", "ab")])
def test_metrics_refuse_what_is_not_a_list_of_pairs(given):
    with pytest.raises((ValueError, TypeError), match="Give"):
        compute_ocr_metrics(*given)


def test_ocr_combined():
    assert combined_ocr_reward("abxd", "abcd") == pytest.approx(0.7 * 0.75)
    assert scores({"name": "ocr_combined"}, ["abcd", "Abcd"], "abcd") == pytest.approx([1, 0.825])
    assert scores({"name": "ocr_combined", "case_sensitive": True}, ["abcd", "Abcd"], "abcd") == pytest.approx(
        [1, 0.525]
    )


def test_latex_needs_only_its_name():
    completions = [r"\frac{a}{b}", r"\frac{a}{6}", r"\sum{a}{b}", ""]
    expected = [1, 0.8 * 10 / 11 + 0.1, 0.8 * 7 / 11 + 0.05, 0]
    assert scores({"name": "latex"}, completions, r"\frac{a}{b}") == pytest.approx(expected)
    assert scores({"name": "mine", "function": "latex"}, ["x", "y"], "x") == pytest.approx([0.95, 0])
    with pytest.raises(RewardError, match="no text as its answer"):
        scores({"name": "latex"}, ["x", "y"], None)


def test_error_rates_are_for_runs_that_transcribe_and_use_the_closest_answer():
    groups = [group_of(["ab"], ["zzzz", "abcd"]), group_of(["ab"], None)]
    by_characters, by_result = (
        bare_settings({"rewards": [{"name": name}]}).rewards for name in ("cer", "final_number")
    )
    assert transcription_metrics(groups, by_characters, False) == {"cer": 0.5, "wer": 1, "exact_match": 0}
    assert transcription_metrics(groups, by_result, True)["cer"] == 0.5
    assert transcription_metrics(groups, by_result, False) == {}
